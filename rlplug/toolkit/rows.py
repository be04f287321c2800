"""Reads rows from files and from the hub. Text stays text: nothing is guessed to be a number or missing."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError

MAX_ROW_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Row:
    place: str
    """The file and line, for messages."""
    columns: dict[str, Any]


def file_rows(path: Path) -> list[Row]:
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table, ".parquet": _parquet}
    if path.suffix.lower() not in readers or path.is_dir():
        raise RlplugError(f"Cannot read {path}. Give a file that ends in one of: {', '.join(readers)}.")
    try:
        rows = list(readers[path.suffix.lower()](path))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RlplugError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    except OSError as error:
        raise RlplugError(f"Cannot read {path}: {error}") from error
    if not rows:
        raise RlplugError(f"{path} has no rows.")
    return _within_limit(rows)


def _within_limit(rows: list[Row]) -> list[Row]:
    """A runaway row, such as a file within an unclosed quote, would take minutes to tokenise."""
    for row in rows:
        if (size := len(repr(row.columns))) > MAX_ROW_CHARACTERS:
            raise RlplugError(f"{row.place} has {size:,} characters, over {MAX_ROW_CHARACTERS:,}. Shorten or drop it.")
    return rows


def hub_rows(name: str, subset: str | None, split: str) -> list[Row]:
    import datasets

    try:
        data = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The hub's clients raise many unrelated classes.
        raise RlplugError(
            f"Cannot load the split '{split}' of the data set {name} ({type(error).__name__}: {error!s:.160}). "
            "Check its name and the network, or give a local file as task.path."
        ) from error
    return _within_limit([Row(f"{name}, {split} row {number}", row) for number, row in enumerate(data, 1)])


def _json(path: Path) -> Iterator[Row]:
    """Objects, or arrays of them, one after another. That covers JSON and JSON Lines."""
    text, decoder, blank = path.read_text(encoding="utf-8-sig"), json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    end, line, counted, halves = 0, 1, 0, re.search(r"\\u[dD]", text)
    while (start := next(blank.finditer(text, end)).end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = error.lineno if text[start] == "[" else line
            raise RlplugError(f"{path}, line {where}: not valid JSON ({error.msg}).") from error
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{path}, row {number}" if isinstance(value, list) else f"{path}, line {line}"
            if not isinstance(item, dict):
                raise RlplugError(f'{place}: a row must be an object such as {{"prompt": "...", "answer": "..."}}.')
            if halves and re.search(r"[\ud800-\udfff]", json.dumps(item, ensure_ascii=False)):
                raise RlplugError(f"{place}: a text holds half a character, such as \\ud83d. Remove or complete it.")
            yield Row(place, item)


def _table(path: Path) -> Iterator[Row]:
    text = path.read_text(encoding="utf-8-sig")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    text = re.sub(r"\Asep=.$", "", text, flags=re.MULTILINE)  # Excel's hint.
    first = text.lstrip().partition("\n")[0]
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=first.count)
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True), 1
    header: list[str] = []
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip() for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise RlplugError(f"{place}: the column '{twice[0]}' appears twice. Rename one.")
                continue
            width = max(index for index, name in enumerate(header) if name) + 1
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise RlplugError(
                    f"{place}: {len(cells)} cells, but the header has {width} ({first[:60]!r}). "
                    f"Put the header first. Quote cells that hold {delimiter!r}, with no space before the quote."
                )
            yield Row(place, {name: cell for name, cell in zip(header, cells, strict=False) if name})
    except csv.Error as error:
        raise RlplugError(
            f"{path}, line {line}: {error}. Close each quoted cell, and double a quote inside one."
        ) from error


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise RlplugError(f"{path} is not a whole Parquet file. Export it again.") from error
    return (Row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
