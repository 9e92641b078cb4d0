"""Finds the ids in pasted or uploaded text. What can be read in two ways is refused, never guessed."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

Entry = tuple[str, str]  # where it stands, such as "line 3", and its text

_HEADER_WITHIN_LINES = 30
_BIGINT_DIGITS = 19
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u202a-\u202e\u2060]")
# Blank lines, and what psql, mysql and Markdown put around a table.
_DECORATION = re.compile(r"[-+|: ]*|\(\d+ rows?\)|\d+ rows? in set.*|```\w*")
_TOKEN = re.compile(
    r"""(?:=?"([^"]*)"|'([^']*)'|[\u201c\u2018]([^\u2018-\u201d]*)[\u201d\u2019])(?![^\s,;])|([^\s,;]+)"""
)
_THOUSANDS = re.compile(r"(?<![^\s;\"'])-?[1-9]\d{0,2}(?:[,\xa0\u202f\u2009]\d{3}){1,6}(?=,?(?:[\s;\"']|$))")
_SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?: \d{3}){1,5}")
_ID_LIKE = re.compile(r"(?=.*\d)(?:[\W\d]++|\S++)|[\da-fA-F\W]{32,}")
_HEADER_WORDS = {"id", "uuid", "key", "code", "name", "username", "number", "email", "ref", "slug", "sku"}
_ONE_COLUMN = "keep only the column of ids, or head it 'id'"


class _Header(NamedTuple):
    row: int
    delimiter: str | None  # None where the header is the whole line


def problem(place: str, text: str, cause: str) -> ValueError:
    """An error that quotes the start of the offending text, with control characters escaped."""
    return ValueError(f"{place}: {text[:40] + '...' * (len(text) > 40)!r} {cause}")


def entries(text: str, field: str, *, textual: bool) -> Iterator[Entry]:
    """Yield each id's text. `textual` says that any word may be an id, so none is surely a heading."""
    if "\0" in text:
        raise ValueError("this is not plain text; save it as CSV UTF-8")
    text = _INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    if (body := text.strip())[:1] + body[-1:] in ("[]", "()"):
        if (items := _json_list(body)) is not None:
            return ((f"entry {number}", item) for number, item in enumerate(items, 1))
        text = text.replace(body, body[1:-1], 1)
    lines = text.split("\n")
    top = list(islice(_filled(lines, 0), _HEADER_WITHIN_LINES))
    header = _named_header(top, field)
    if header is None:
        if textual:
            _refuse_possible_header(top)
            return _list(lines, 0, field, textual)
        return _list_under_any_heading(lines, top, field)
    for row, line in top:
        if row < header.row and not _names(line, field):
            _require_title(row, line, any_word_is_id=textual and not header.delimiter)
    if header.delimiter:
        return _column(lines, header.row, header.delimiter, field)
    return _list(lines, header.row + 1, field, textual)


def _json_list(text: str) -> list[str] | None:
    try:
        items = json.loads(text, parse_int=str, parse_float=str)
    except ValueError, RecursionError:
        return None
    if not all(isinstance(item, str) for item in items):
        raise ValueError("the JSON list holds something other than numbers and text; keep only the ids")
    return list(items)


def _filled(lines: list[str], start: int) -> Iterator[tuple[int, str]]:
    for row in range(start, len(lines)):
        if not _DECORATION.fullmatch(lines[row].strip(',;"\t \xa0')):
            yield row, lines[row]


def _words(name: str) -> list[str]:
    """'Order IDs', 'orderId' and 'order_ids' are all ['order', 'id']."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold()
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced)]


def _names(cell: str, field: str) -> bool:
    stem = "".join(_words(field))
    return "".join(_words(cell)) in ("id", stem, stem + "id")


def _named_header(top: list[tuple[int, str]], field: str) -> _Header | None:
    found = None
    for row, line in top:
        splits = {mark: next(csv.reader([line[:20_000]], delimiter=mark)) for mark in ",;\t|"}
        marks = [mark for mark, cells in splits.items() if any(_names(cell, field) for cell in cells)]
        if marks:
            mark = max(marks, key=lambda mark: len(splits[mark]))
            found = _Header(row, mark if len(splits[mark]) > 1 else None)
            if sum(bool(cell.strip()) for cell in splits[mark]) > 1:
                break
        elif found and re.search(r"\d", line):
            break  # until the data starts, a lone "Order IDs" may be the title of a table below it
    return found


def _require_title(row: int, line: str, *, any_word_is_id: bool) -> None:
    cells = [cell for part in re.split("[,;\t]", line) if (cell := part.strip("\"' "))]
    if all(_ID_LIKE.fullmatch(cell) or (any_word_is_id and " " not in cell) for cell in cells):
        raise problem(
            f"line {row + 1}", line, "is above the header and may be a title or an id; delete or move it"
        )


def _refuse_possible_header(top: list[tuple[int, str]]) -> None:
    """Refuse a first line of text ids that reads like a column's name, or lacks what all the others have."""
    if len(top) < 2:
        return
    (row, first), rest = top[0], [line for _, line in top[1:]]
    odd = any(
        not re.search(mark, first) and all(re.search(mark, line) for line in rest) for mark in (r"\d", "@")
    )
    if odd or (not re.search(r"[\d@]", first) and _HEADER_WORDS.intersection(_words(first)[-1:])):
        advice = "if it is a header, name the column of ids 'id'; if it is an id, put a line 'id' above it"
        raise problem(f"line {row + 1}", first, f"may be a header or an id; {advice}")


def _list_under_any_heading(lines: list[str], top: list[tuple[int, str]], field: str) -> Iterator[Entry]:
    """Above numbers or UUIDs a line without digits is a heading, whatever it says."""
    start, heading = 0, ""
    for row, line in top:
        if re.search(r"\d", line) or _ID_LIKE.fullmatch(line):
            break
        start, heading = row + 1, line
    theirs, ours = _words(heading), _words(field)
    if len(theirs) == len(ours) == 2 and theirs[1] == ours[1] == "id" and theirs != ours:
        raise problem(f"line {start}", heading, f"names other ids than {field}; if they are right, delete it")
    return _list(lines, start, field, textual=False, heading=heading)


def _list(lines: list[str], start: int, field: str, textual: bool, heading: str = "") -> Iterator[Entry]:
    several_lines = len(list(islice(_filled(lines, start), 2))) > 1
    wide: list[tuple[int, str]] = []  # the lines that hold several ids
    line = ""
    for row, line in _filled(lines, start):
        place = f"line {row + 1}"
        _refuse_thousands(place, line, several_lines)
        count = 0
        for match in _TOKEN.finditer(line):
            token = match[match.lastindex or 0].strip()
            if textual:
                _check_text_id(place, token, field, quoted=match[4] is None)
            if token:
                count += 1
                yield place, token
        if count > 1:
            wide.append((row, line))
            if textual:
                _refuse_inner_spaces(place, line, several_lines)
    wrapped = not line.rstrip().endswith(",") and all(text.rstrip().endswith(",") for _, text in wide[:-1])
    shapes = [_shape(text) for _, text in wide]
    if shapes and (shapes[0] == _shape(heading) or (len(shapes) > 1 and len({*shapes}) == 1 and not wrapped)):
        row, line = wide[0]
        raise problem(
            f"line {row + 1}", line, f"may be a row of a table; {_ONE_COLUMN}, or put one id on each line"
        )


def _shape(line: str) -> str:
    bare = re.sub(r'"[^"]*"', "x", line)
    return re.sub("[^,;\t]", "", bare) or " " * (len(bare.split()) - 1)


def _refuse_thousands(place: str, line: str, several_lines: bool) -> None:
    grouped = _THOUSANDS.search(line)
    spaced = _SPACED_THOUSANDS.fullmatch(line.strip())
    if spaced and (several_lines or spaced[0].index(" ") < 3):  # a lone "101 102 103" is a list
        grouped = spaced
    if grouped and sum(map(str.isdigit, grouped[0])) <= _BIGINT_DIGITS:
        advice = "remove the separators, or put a comma and a space between ids"
        raise problem(place, grouped[0], f"may be one id with thousands separators, or several; {advice}")


def _check_text_id(place: str, token: str, field: str, *, quoted: bool) -> None:
    if not quoted and (token[0] in "\"'\u201c\u2018" or token[-1] in '"\u201d'):
        raise problem(place, token, "has a quote without its partner; remove it or add the other")
    if _names(token, field):
        raise problem(place, token, "may be a header or an id; delete it, or give the ids as a JSON list")


def _refuse_inner_spaces(place: str, line: str, several_lines: bool) -> None:
    """Spaces separate text ids only where nothing else does."""
    bare = _TOKEN.sub(lambda match: "x" if match[4] else "q", line)
    if re.search(r"x[^\S\t]+x", bare) and (several_lines or re.search("[,;\t]", bare.strip())):
        advice = "put quotes around an id that has spaces, and commas between ids"
        raise problem(place, line, f"may be one id with spaces, several ids or a title; {advice}")


def _records(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    unpadded = (re.sub(r'" +(?=[,;\t|]|$)', '"', line) + "\n" for line in islice(lines, start, None))
    reader = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=True)
    row = start
    try:
        for cells in reader:
            if not _DECORATION.fullmatch("".join(cells).strip()):
                yield f"line {row + 1}", [cell.strip() for cell in cells]
            row = start + reader.line_num
    except csv.Error as error:
        cause = f"is not valid CSV ({error}); check its quotes, or keep only the column of ids"
        raise problem(f"line {row + 1}", lines[row], cause) from None


def _column(lines: list[str], start: int, delimiter: str, field: str) -> Iterator[Entry]:
    records = _records(lines, start, delimiter)
    place, header = next(records)
    candidates = [index for index, cell in enumerate(header) if _names(cell, field)]
    if len(candidates) != 1:
        names = ", ".join(header[index] for index in candidates)
        raise problem(place, names, "could each be the column of ids; delete or rename all but one")
    column = candidates[0]
    width = max(index for index, cell in enumerate(header) if cell) + 1
    for place, cells in records:
        if cells == header:  # The header repeats where two exports were joined.
            continue
        if any(cells[width:]):
            raise problem(place, delimiter.join(cells), f"has more columns than the header; {_ONE_COLUMN}")
        if column >= len(cells) or not cells[column]:
            raise problem(place, delimiter.join(cells), "has no id; fill it in or delete the line")
        if cells[column].casefold().rstrip(":") in ("total", "subtotal", "grand total"):
            raise problem(place, cells[column], "looks like a sum, not an id; delete the line")
        quoted = _TOKEN.fullmatch(cells[column])
        yield place, quoted[quoted.lastindex or 0] if quoted else cells[column]
