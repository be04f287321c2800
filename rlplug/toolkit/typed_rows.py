"""Turns typed data (Arrow tables, data sets and data frames) into the plain values that a JSON file would give."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from rlplug.interfaces.errors import RlplugError

BATCH_ROWS = 4096
MAX_DIGITS = 4300
"""Python refuses to convert longer whole numbers from or to text, so they stay text."""
_TOO_LARGE = 10**MAX_DIGITS
_NEEDS_CARE = re.compile(r"\b(?:half)?float\b|binary")  # Arrow calls float64 "double".


def arrow_records(table: Any, verbatim: bool) -> Iterator[dict[str, Any]]:
    batches = (batch.to_pydict() for batch in table.to_batches(BATCH_ROWS))
    return _records(batches, () if verbatim else table.schema)


def dataset_records(dataset: Any, verbatim: bool) -> Iterator[dict[str, Any]]:
    """Of a `datasets.Dataset`, after any transform that is set on it."""
    if dataset.format["type"] not in (None, "custom"):
        dataset = dataset.with_format(None)
    return _records(dataset.iter(BATCH_ROWS), () if verbatim else dataset.data.schema)


def object_records(data: Any, name: str) -> Iterator[Any]:
    """The class is known by its methods, so that none of these libraries is imported for a list."""
    kind = type(data)
    records: Iterable[Any]
    if isinstance(data, Mapping):
        raise RlplugError(
            f"{name} is a dictionary of {', '.join(map(str, data)):.100}. "
            "Give one split of a data set, such as data['train'], or a list that has a dictionary for each row."
        )
    if hasattr(kind, "with_format") and hasattr(kind, "__len__"):
        records = dataset_records(data, verbatim=False)
    elif hasattr(kind, "iloc") and hasattr(kind, "columns"):
        check_distinct(list(map(str, data.columns)), name)
        records = _records([{column: _with_nulls(values) for column, values in data.items()}], ())
    elif hasattr(kind, "to_batches") or (hasattr(kind, "to_arrow") and hasattr(kind, "columns")):
        records = arrow_records(data if hasattr(kind, "to_batches") else data.to_arrow(), verbatim=False)
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes):
        records = data
    else:
        raise RlplugError(
            f"{name} cannot be a {kind.__name__}. Give a datasets.Dataset, a data frame or a list of dictionaries. "
            "From a stream, take as many rows as you need into a list."
        )
    return map(_plain, records)


def check_distinct(columns: Sequence[str], place: str) -> None:
    if twice := [column for column in columns if column and columns.count(column) > 1]:
        raise RlplugError(f"{place}: the column '{twice[0]}' appears twice. Rename one.")


def _records(batches: Iterable[Mapping[Any, Any]], schema: Iterable[Any]) -> Iterator[dict[str, Any]]:
    kinds = {field.name: field.type for field in schema if _NEEDS_CARE.search(str(field.type))}
    for batch in batches:
        columns = (
            [_as_written(value, kinds[name]) for value in values] if name in kinds else values
            for name, values in batch.items()
        )
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True))


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow widens a float32 0.1 to 0.10000000149011612, and only the column's type tells that it did."""
    if isinstance(value, float) and (narrow := {"float": np.float32, "halffloat": np.float16}.get(str(kind))):
        return _plain(narrow(value))
    if isinstance(value, dict) and hasattr(kind, "get_field_index"):
        kinds = {field.name: field.type for field in kind}
        return {name: _as_written(item, kinds.get(name)) for name, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return _plain(value) if isinstance(value, bytes) else value


def _with_nulls(series: Any) -> list[Any]:
    """pandas marks a missing value as NaN, NA or NaT."""
    return [None if missing else value for value, missing in zip(series.array, series.isna(), strict=True)]


def _plain(value: Any) -> Any:
    if type(value) is str or value is None:
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_plain(item) for item in value]
    if isinstance(value, np.floating):
        return float(str(value))  # NumPy prints the shortest digits that identify the value at its own precision.
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Other bytes, such as an image's, stay bytes.
            return value.decode()
        return value
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        return f"{Decimal(value):f}"
    return value.tolist() if hasattr(value, "tolist") else value
