"""Reads rows from files, the Hugging Face Hub and Python objects, for `RowSource`.

Text stays text: no cell is guessed to be a number or a missing value. The `stream_` functions yield rows as they are
read, so that a source can take the images out of each before the next comes.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.toolkit.csv_rows import csv_records
from rlplug.toolkit.decoding import decoded
from rlplug.toolkit.json_rows import json_records
from rlplug.toolkit.progress import tracked
from rlplug.toolkit.shards import (
    COMPRESSIONS,
    FORMATS,
    choose_split,
    file_format,
    is_saved_dataset,
    partition_columns,
    shards_of_split,
)
from rlplug.toolkit.typed_rows import (
    Record,
    check_distinct,
    dataset_records,
    numbered_records,
    object_records,
    parquet_records,
)
from rlplug.toolkit.xlsx_rows import xlsx_records

MAX_ROW_CHARACTERS = 4_000_000
"""A longer row, such as the rest of a file after an unclosed quote, is refused: it takes minutes to tokenise."""
CHUNK_BYTES = 4_000_000


@dataclass(frozen=True)
class Row:
    """One row of a data set."""

    place: str
    """Where it is, for error messages: "rows.csv, line 3"."""
    columns: dict[str, Any]
    """Its values, by column name."""
    textual: bool = field(default=False, compare=False)
    """Whether it is from CSV, TSV or a workbook, where a list or an object can only be written as text."""
    delimiter: str | None = field(default=None, compare=False)
    """What separated its cells, in CSV and TSV. A semicolon hints that numbers have a decimal comma."""
    folder: Path | None = field(default=None, compare=False)
    """That of its file, where the paths in it start. None if it is not from a file."""


def file_rows(path: Path, header_names: Collection[str] = (), split: str | None = None) -> list[Row]:
    """The rows of a file, of a folder or glob of shards, or of a data set that `save_to_disk` wrote.

    `header_names` are the columns to expect. They tell a header from a title, and a sheet of data from one of notes.
    `split` chooses among the splits or sheets, if there are several.
    """
    return collect(stream_file(path, header_names, split))


def hub_rows(name: str, subset: str | None, split: str) -> list[Row]:
    """The rows of one split of a data set, which `datasets.load_dataset` loads."""
    return collect(stream_hub(name, subset, split))


def collect(rows: Iterable[Row]) -> list[Row]:
    """The rows as a list. Refuses one that is too long."""
    collected = []
    for row in rows:
        if _characters(row.columns) > MAX_ROW_CHARACTERS:
            size = len(repr(row.columns))
            raise RlplugError(f"{row.place} has {size:,} characters, over {MAX_ROW_CHARACTERS:,}. Shorten or drop it.")
        collected.append(row)
    return collected


def stream_file(path: Path, header_names: Collection[str], split: str | None) -> Iterator[Row]:
    path = Path(path)
    if path.is_file() or is_saved_dataset(path):
        return _not_empty(_rows_of_file(path, header_names, split), str(path))
    return _not_empty(_rows_of_shards(path, header_names, split), str(path))


def stream_hub(name: str, subset: str | None, split: str) -> Iterator[Row]:
    import datasets

    try:
        data = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The hub's clients raise many unrelated classes.
        fix = "Check its name and the network, or give a local file as task.path."
        if re.search(r"\bgated (?:dataset|repo)", str(error)):
            fix = "It is gated: log in and accept its licence on the hub. To log in, run: hf auth login"
        raise RlplugError(
            f"Cannot load the split '{split}' of the data set {name} ({type(error).__name__}: {error!s:.160}). {fix}"
        ) from error
    return _rows(numbered_records(dataset_records(data), f"{name}, {split} row"), name, len(data))


def stream_object(data: Any, name: str) -> Iterator[Row]:
    """The rows of a `datasets.Dataset`, a pandas or polars data frame, an Arrow table, or a list of dictionaries."""
    return _not_empty(_rows(numbered_records(object_records(data, name), f"{name}, row"), name, len(data)), name)


def _not_empty(rows: Iterator[Row], name: str) -> Iterator[Row]:
    first = next(rows, None)
    if first is None:
        raise RlplugError(f"{name} has no rows.")
    yield first
    yield from rows


def _rows_of_shards(path: Path, header_names: Collection[str], split: str | None) -> Iterator[Row]:
    for file in shards_of_split(path, split):
        shared = partition_columns(file.relative_to(path)) if path.is_dir() else {}
        for row in _rows_of_file(file, header_names, split=None):
            yield replace(row, columns=shared | row.columns) if shared else row


def _rows_of_file(path: Path, header_names: Collection[str], split: str | None) -> Iterator[Row]:
    if is_saved_dataset(path):
        return _saved_rows(path, split)
    name = str(path)
    suffix = file_format(path)
    if suffix not in FORMATS or path.is_dir():
        raise RlplugError(
            f"Cannot read {path}. Give a file that ends in one of: {', '.join(FORMATS)}. "
            f"It may be compressed as {', '.join(COMPRESSIONS)}."
        )
    folder = path.parent
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _rows(json_records(_chunks(path), name, suffix != ".json", header_names, split), name, folder=folder)
    if suffix in (".xlsx", ".xlsm"):
        records = xlsx_records(b"".join(_chunks(path)), name, header_names, split)
        return _rows(records, name, textual=True, folder=folder)
    choose_split(["train"], split, name)
    if suffix == ".parquet":
        return _parquet_rows(path)
    text = decoded(b"".join(_chunks(path)), name)
    records, delimiter = csv_records(text, name, suffix != ".csv", header_names)
    return _rows(records, name, textual=True, delimiter=delimiter, folder=folder)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def _open(path: Path) -> Any:
    if not _is_compressed(path):
        return path.open("rb")
    import pyarrow

    return pyarrow.input_stream(path, compression=pyarrow.Codec.detect(path.name.lower()).name)


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with _open(path) as stream:
            yield from iter(partial(stream.read, CHUNK_BYTES), b"")
    except OSError as error:
        raise RlplugError(f"Cannot read {path}: {error}") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    name = str(path)
    try:
        # Parquet is read from its end, and a compressed stream cannot be.
        source = pyarrow.BufferReader(b"".join(_chunks(path))) if _is_compressed(path) else path.open("rb")
        # With a buffer, it reads a page at a time, and not all of a row group.
        with source, parquet.ParquetFile(source, buffer_size=CHUNK_BYTES, pre_buffer=False) as file:
            check_distinct(file.schema_arrow.names, name)
            records = numbered_records(parquet_records(file), f"{name}, row")
            yield from _rows(records, name, file.metadata.num_rows, folder=path.parent)
    except PermissionError as error:
        raise RlplugError(f"Cannot read {path}: {error}") from error
    except (pyarrow.ArrowException, OSError) as error:
        raise RlplugError(f"{name} is not a whole Parquet file. Export it again.") from error
    pyarrow.default_memory_pool().release_unused()


def _saved_rows(path: Path, split: str | None) -> Iterator[Row]:
    import datasets

    try:
        data = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise RlplugError(f"{path} is not a whole saved data set ({error!s:.160}). Save it again.") from error
    splits = data if isinstance(data, datasets.DatasetDict) else {"train": data}
    chosen = choose_split(list(splits), split, str(path))
    records = numbered_records(dataset_records(splits[chosen]), f"{path}, {chosen} row")
    return _rows(records, str(path), len(splits[chosen]), folder=path)


def _rows(
    records: Iterable[Record],
    name: str,
    total: int | None = None,
    textual: bool = False,
    delimiter: str | None = None,
    folder: Path | None = None,
) -> Iterator[Row]:
    for place, columns in tracked(records, f"Reading {name}", total):
        yield Row(place, columns, textual, delimiter, folder)


def _characters(columns: dict[str, Any]) -> int:
    """About the length of a row as text."""
    size = 0
    for name, value in columns.items():
        size += len(name) + len(value if isinstance(value, str) else repr(value))
    return size
