"""Tell from its text whether a statement is certain to change nothing. Doubt means no."""

import re

_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`""")
# With any of these, servers disagree on where a quoted text ends, so nothing is taken to be quoted.
_UNCLEAR_QUOTING = re.compile(r"\\|--|/\*|#|\$\w*\$|\[[^\]]*['\"`]")
_READ = re.compile(r"[\s(]*(select|with|values|show|describe|explain)\b")
_WRITING_WORD = re.compile(
    r";|/\*|--|#|\b(insert|update|delete|merge|into|create|execute|refresh|analy[sz]e|next\s+value)\b"
)
_CALL = re.compile(r"([\w$.?]+)\s*\(")
_HOUSEKEEPING = re.compile(
    r"(begin|start\s+transaction|commit|rollback)(\s+(deferred|transaction|read\s+only))*"
    r"|(savepoint|release|rollback\s+to)[\w\s?]+"
    r"|set\s+((session|local)\s+)?"
    r"(names|autocommit|transaction|characteristics|search_path|time[\s_]zone|\w+_timeout)\b[\w\s=?]*"
    r"|set\s+((session|local)\s+)?search_path\s+to[\w\s,?]*"
    r"|pragma\s+(foreign_keys|busy_timeout|read_uncommitted|synchronous)[\w\s=]*"
    r"|pragma\s+(\w+\.)?(table_x?info|index_list|index_x?info|foreign_key_list)\s*\([\w?]+\)"
)
# Any other function might write. The first line is syntax that can stand before a bracket.
_HARMLESS_BEFORE_BRACKET = """
    all and any array as between by case distinct else except exists filter from group having in intersect
    join lateral like limit not offset on or over row select then union using values when where
    abs array_agg avg cast ceil char char_length coalesce concat convert count current_database
    current_schema current_setting database date date_trunc datetime decimal extract floor format_type
    greatest group_concat ifnull json_extract least length lower max min now nullif numeric rank replace
    round row_number strftime string_agg substr substring sum to_char to_regtype trim unnest upper
    varchar version pg_postmaster_start_time
"""
_HARMLESS_NAMES = frozenset(_HARMLESS_BEFORE_BRACKET.split())


def is_harmless(statement: str) -> bool:
    text = statement.lower().strip().removesuffix(";")
    text = re.sub(r"%\(\w+\)s", "?", text)
    if not _UNCLEAR_QUOTING.search(text):
        text = _QUOTED.sub("?", text)
    elif re.search(r"[\"`]\s*\(", text):
        return False
    if _HOUSEKEEPING.fullmatch(text):
        return True
    return (
        _READ.match(text) is not None
        and not _WRITING_WORD.search(text)
        and all(name.removeprefix("pg_catalog.") in _HARMLESS_NAMES for name in _CALL.findall(text))
    )


def verb(statement: str) -> str:
    match = re.match(r"[\s(]*([A-Za-z]+)", statement)
    return match[1].upper() if match else "SQL"
