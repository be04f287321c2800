"""Reads JSON and JSON Lines with Python's `json`. pandas and pyarrow would force a type on each column."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.toolkit.decoding import decoded, is_utf16
from rlplug.toolkit.shards import choose_split
from rlplug.toolkit.tables import count_expected
from rlplug.toolkit.typed_rows import MAX_DIGITS, Record, check_distinct, numbered_records

_WHITESPACE = re.compile(r"[\s\ufeff]*")
"""Byte-order marks count as white space, since files that were joined have one for each part."""
_UNESCAPED_LATEX = re.compile(
    r"\\(?<!\\\\)(?=(?:t?frac|times|theta|rightarrow|forall|nabla|notin|triangle|rho)(?![a-z])"
    r"|b[a-z]{2}|(?:fbox|text|textbf|textit)\{|right[)\].|\\]|neq ?\d)"
)
"""The backslash of a LaTeX command that was typed singly. JSON would read `\\frac` as a form feed and "rac"."""
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def json_records(
    chunks: Iterable[bytes], name: str, lines: bool, header_names: Collection[str], split: str | None
) -> Iterator[Record]:
    """Yields the rows of objects or arrays that follow one another, or of one object that holds a whole table.

    `lines` says that the file is named as JSON Lines, where an object is always a row. Such a file is read a part at a
    time, since with images in it, it may be larger than memory.
    """
    first_line = 1
    for part in _whole_rows(chunks) if lines else [b"".join(chunks)]:
        yield from _records(decoded(part, name, first_line), first_line, name, lines, header_names, split)
        first_line += part.count(b"\n")


def _whole_rows(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts the bytes anew where one object ends a line and another begins the next. That is never within a value."""
    pending = bytearray()
    for chunk in chunks:
        start = max(len(pending) - len(chunk), 0)
        end = max(pending.rfind(b"}\n{", start), pending.rfind(b"}\r\n{", start)) + 1
        if end and not is_utf16(bytes(pending[:2])):
            yield bytes(pending[:end])
            del pending[:end]
        pending += chunk
    yield bytes(pending)


def _records(
    text: str, first_line: int, name: str, lines: bool, header_names: Collection[str], split: str | None
) -> Iterator[Record]:
    values = _values(_UNESCAPED_LATEX.sub(r"\\\\", text), first_line, name)
    first_values = list(islice(values, 2))
    document = first_values[0][1] if len(first_values) == 1 and not lines else None
    tables = _tables_in(document, name, header_names) if isinstance(document, dict) else {}
    chosen = choose_split(list(tables) or ["train"], split, name)
    if tables:
        first_values = [(1, tables[chosen])]

    may_have_surrogates = _SURROGATE_ESCAPE.search(text) is not None
    for line, value in chain(first_values, values):
        if isinstance(value, list):
            records = numbered_records(_with_header_applied(value, name, header_names), f"{name}, row")
        else:
            records = numbered_records([value], f"{name}, line", start=line)
        for place, columns in records:
            # JSON can spell half of a UTF-16 surrogate pair, which no tokenizer can encode.
            if may_have_surrogates and re.search(r"[\ud800-\udfff]", json.dumps(columns, ensure_ascii=False)):
                raise RlplugError(f"{place}: a text holds half a character, such as \\ud83d. Remove or complete it.")
            yield place, columns


def _tables_in(document: dict[str, Any], name: str, header_names: Collection[str]) -> dict[str, list[Any]]:
    """The lists of rows in a file's only object, by name. There are none if the object is itself a row."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and _are_all(document.get("data"), list):  # pandas' orient="split".
        return {"data": _under_header(document["columns"], document["data"], name)}

    lists = {key: value for key, value in document.items() if _are_all(value, dict) and not _are_messages(value)}
    tables = {key: rows for key, rows in lists.items() if count_expected(rows[0], header_names)}
    # Where no column is expected, a list beside other values may just as well be one row's.
    is_wrapper = bool(tables) or "data" in lists or 0 < len(lists) == len(document)
    if is_wrapper and not count_expected(document.keys() - tables.keys(), header_names):
        return tables or lists
    for key, rows in tables.items():
        if len(rows) > 1 and not count_expected([key], header_names):
            raise RlplugError(f"{name} has columns both in '{key}' and beside it. Put them all in each row.")

    # pandas' default is {column: {index: value}}, and its orient="index" is {index: {column: value}}.
    if _are_all(values, dict) and not _are_messages(values):
        outer = count_expected(document, header_names)
        inner = count_expected(values[0], header_names)
        has_columns_outside = outer > inner or (outer == inner and all(key.isdigit() for key in values[0]))
        if not has_columns_outside:
            return {"data": values}
        indices = dict.fromkeys(index for column in values for index in column)
        return {"data": [{key: column.get(index) for key, column in document.items()} for index in indices]}

    # {column: [values]}
    if _are_all(values, list) and len(lists) < len(values) and not any(map(_are_messages, values)):
        if len(set(map(len, values))) > 1:
            raise RlplugError(f"{name} has a list for each column, but their lengths differ. Give each a value a row.")
        return {"data": [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]}
    return {}


def _with_header_applied(rows: list[Any], name: str, header_names: Collection[str]) -> list[Any]:
    """Rows that are lists need a first one that names the columns, which pandas' orient="values" leaves out."""
    if not _are_all(rows, list) or not all(isinstance(cell, str | int | float) for cell in rows[0]):
        return rows
    if not count_expected(rows[0], header_names):
        raise RlplugError(f'{name} has rows, but no names for their columns. In pandas, use to_json(orient="records").')
    return _under_header(rows[0], rows[1:], name)


def _under_header(header: list[Any], rows: list[Any], name: str) -> list[Any]:
    names = list(map(str, header))
    check_distinct(names, name)
    for number, row in enumerate(rows, 1):
        if len(row) != len(names):
            raise RlplugError(f"{name}, row {number}: {len(row)} values for {len(names)} columns. Give one for each.")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _are_all(items: Any, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(item, kind) for item in items)


def _are_messages(items: Any) -> bool:
    return _are_all(items, dict) and (items[0].keys() >= {"role", "content"} or items[0].keys() >= {"from", "value"})


def _values(text: str, first_line: int, name: str) -> Iterator[tuple[int, Any]]:
    """Yields each top-level value, with the number of its first line."""
    line = first_line

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if value != result[key]:
                    raise RlplugError(f"{name}, from line {line}: an object has the key {key!r} twice. Keep one.")
        return result

    decoder = json.JSONDecoder(object_pairs_hook=as_object, parse_int=_parse_int)
    previous_start = 0
    start = _skip_whitespace(text, 0)
    while start < len(text):
        line += text.count("\n", previous_start, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, the decoder notices an unclosed object only on the next line.
            is_own_line = text.startswith('{"', start)
            excerpt = text[max(start, error.pos - 20) : error.pos + 20]
            bad_line = line if is_own_line else first_line + error.lineno - 1
            raise RlplugError(
                f"{name}, line {bad_line}: not valid JSON ({error.msg}) near {excerpt!r}. "
                "JSON has double quotes, doubled backslashes, no comments, and no comma after a last item."
            ) from error
        except RecursionError as error:
            raise RlplugError(f"{name}, line {line}: its lists or objects are nested too deeply to read.") from error
        yield line, value
        previous_start = start
        start = _skip_whitespace(text, end)


def _skip_whitespace(text: str, start: int) -> int:
    whitespace = _WHITESPACE.match(text, start)
    assert whitespace, "the pattern matches empty text"
    return whitespace.end()


def _parse_int(digits: str) -> int | str:
    return int(digits) if len(digits.lstrip("-")) <= MAX_DIGITS else digits
