"""What the text of a statement shows, without parsing it.

A statement can reach a table only by naming it, or a view or function that does. So its words are an
upper bound on what it touches, provided that every quote in it was understood.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

Kind = Literal["read", "write", "savepoint", "end", "ddl", "call"]

_NOISE = re.compile(r"'(?:[^']|'')*'|/\*.*?\*/|--[^\n]*|\$(\w*)\$.*?\$\1\$", re.DOTALL)
_ENDS = r"commit|rollback|end|abort|begin|start|xa|set\s+\S*\s*\S*autocommit"
_DDL = r"create|alter|drop|truncate|rename|grant|revoke|analyze|optimize|repair|flush|(un)?lock\s+tables?"
_KINDS: list[tuple[Kind, str]] = [
    ("savepoint", r"\s*(savepoint|release|rollback\s+to)\b[^;]*$"),
    ("end", rf"(.*;)?\s*({_ENDS})\b"),
    ("ddl", rf"(.*;)?\s*({_DDL})\b(?!\s+temp)"),
    ("call", r"\s*(call|execute)\b"),
    ("read", r"[\s(]*(select|show|explain|values)\b[^;]*;?\s*$"),
    ("read", r"\s*with\b(?!.*\b(insert|update|delete|merge|replace)\b)"),
]
_NAME = r'(?:"(?:[^"]|"")*"|`(?:[^`]|``)*`|[^\W\d]\w*)'
_TOKENS = re.compile(
    r"'(?:[^'\\]|'')*'|%\(\w+\)s|%s|--\s[^\n]*|/\*(?![!m])(?:(?!/\*).)*?\*/|\bis\s+(?:not\s+)?distinct\s+from\b"
    rf"|\bfor (?:no key )?update\b(?: of {_NAME}(?:(?:, |\.){_NAME})*)?"
    rf"|(?P<dot>\.\s*)?(?P<word>{_NAME})(?=\s*(?P<then>[.(])?)"
    r"""|(?P<unclear>['"`\\$]|--|/\*|#(?![>-])|@\w)""",
    re.DOTALL,
)
_WRITING = {"insert", "update", "delete", "merge", "into", "perform", "execute", "call"}


_EXACT_NAME = r'"[^"%]+"|`[^`%]+`|[a-z_][a-z0-9_]*'  # Servers fold an unquoted capital in different ways.
_TARGET = re.compile(
    rf"\s*(?i:(insert)\s+into|(update)|(delete)\s+from)\s+(?:({_EXACT_NAME})\.)?({_EXACT_NAME})"
    r"(?:\s*\(|\s+(?i:set|where|values|select|default)\b|$)[^;]*"
)


@dataclass(frozen=True)
class Target:
    event: str  # INSERT, UPDATE or DELETE.
    schema: str | None
    name: str


@dataclass(frozen=True)
class Words:
    names: Counter[str]  # Whatever could be a table, with how often it stands there.
    namesakes: Counter[str]  # Those of them that follow their own name and a dot.
    calls: set[str]  # Whatever could be a function.
    keywords: set[str]
    clear: bool

    @property
    def may_write(self) -> bool:
        return not self.clear or not _WRITING.isdisjoint(self.keywords) or "replace" in self.names


class Statement:
    def __init__(self, sql: str) -> None:
        self.sql = sql

    @cached_property
    def _bare(self) -> str:
        return re.sub(r"[`\"]", "", _NOISE.sub(" ", self.sql)).lower()

    @cached_property
    def kind(self) -> Kind:
        """What it looks like. A "read" can still write, through a function."""
        return next((kind for kind, pattern in _KINDS if re.match(pattern, self._bare, re.DOTALL)), "write")

    @cached_property
    def assigned(self) -> tuple[str, set[str]]:
        """The table of an UPDATE, and the columns that it sets."""
        text, removed = self._bare, self.kind == "write"
        while removed:
            text, count = re.subn(r"\([^()]*\)", " ", text)
            removed = count > 0
        if found := re.match(r"(?s)\s*update\s+(?:\w+\.)?(\w+)\b.*?\bset\b(.*?)(\bwhere\b|\bfrom\b|$)", text):
            return found[1], set(re.findall(rf"(?:^|,)\s*(?:{found[1]}\.)?(\w+)\s*=", found[2]))
        return "", set()

    @cached_property
    def target(self) -> Target | None:
        """Of a statement that is plainly one kind of write to one table."""
        if not (found := _TARGET.fullmatch(self.sql)) or not self.words.clear:
            return None
        verb, schema, name = (found[1] or found[2] or found[3]).lower(), found[4], found[5]
        if _WRITING.intersection(self.words.keywords) - {verb, "into"}:
            return None
        return Target(verb.upper(), schema and schema.strip('"`'), name.strip('"`'))

    @cached_property
    def words(self) -> Words:
        names, namesakes, calls, keywords = Counter[str](), Counter[str](), set(), set()
        clear, previous = True, ""
        for dot, written, then, unclear in _TOKENS.findall(self.sql.lower()):
            clear &= not unclear
            quoted = written.startswith(('"', "`"))
            word = written[1:-1].replace(written[0] * 2, written[0]) if quoted else written
            if word and then != ".":
                keywords.update([] if quoted or dot else [word])
                if then:
                    calls.add(word)
                else:
                    names[word] += 1
                    namesakes[word] += bool(dot) and re.sub(r"_\d+$", "", previous) == word
            previous = word
        return Words(names, namesakes, calls, keywords, clear)


_remembered = lru_cache(maxsize=512)(Statement)


def statement(sql: str) -> Statement:
    return _remembered(sql) if len(sql) < 10_000 else Statement(sql)
