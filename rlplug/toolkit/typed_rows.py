"""Converts Arrow tables, data sets and data frames for `rows.py`, into the values that a JSON file would give."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from rlplug.interfaces.errors import RlplugError

Record: TypeAlias = tuple[str, dict[str, Any]]
"""A row's place, such as "rows.csv, line 3", and its values by column name."""
BATCH_ROWS = 4096
BATCH_BYTES = 8_000_000
LARGE_BATCH_ROWS = 64
"""For rows whose size is unknown until they are read: those with files in them, or that a transform makes."""
MAX_DIGITS = 4300
"""Python refuses to convert longer integers from or to text, so rows hold those as text."""
_TOO_LARGE = 10**MAX_DIGITS
_NARROW_FLOATS = {"float": np.float32, "halffloat": np.float16}
"""The floats narrower than float64, by Arrow's name for the type. Arrow's "float" is float32."""
_NARROW_FLOAT_OR_BINARY = re.compile(r"\b(?:half)?float\b|binary")


def arrow_records(table: Any) -> Iterator[dict[str, Any]]:
    """Yields a dictionary for each row of a `pyarrow.Table`."""
    batches = table.to_batches(_batch_rows(table.schema, table.nbytes, len(table)))
    return _records((batch.to_pydict() for batch in batches), table.schema)


def parquet_records(file: Any) -> Iterator[dict[str, Any]]:
    """Yields a dictionary for each row of a `pyarrow.parquet.ParquetFile`, of which it holds little at a time."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    size = _batch_rows(file.schema_arrow, sum(group.total_byte_size for group in groups), file.metadata.num_rows)
    batches = file.iter_batches(size, use_threads=False)
    return _records((batch.to_pydict() for batch in batches), file.schema_arrow)


def dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yields a dictionary for each row of a `datasets.Dataset`, after any transform that is set on it.

    An image is left as it is stored, `{"bytes": ..., "path": ...}`, unless a transform needs it decoded.
    """
    schema = dataset.data.schema
    if dataset.format["type"] == "custom":
        return _records(dataset.iter(LARGE_BATCH_ROWS), schema)
    # Both make a copy with its own features, which the next line changes. Neither copies the data.
    dataset = copy.deepcopy(dataset) if dataset.format["type"] is None else dataset.with_format(None)
    _leave_images_encoded(dataset.info.features)
    return _records(dataset.iter(_batch_rows(schema, dataset.data.nbytes, len(dataset.data))), schema)


def _leave_images_encoded(feature: Any) -> None:
    """`Dataset.cast_column` would write a copy of all the images, if they are in lists."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, Mapping):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):  # A list.
        _leave_images_encoded(feature.feature)


def _batch_rows(schema: Iterable[Any], total_bytes: int, total_rows: int) -> int:
    most = LARGE_BATCH_ROWS if any("binary" in str(field.type) for field in schema) else BATCH_ROWS
    return min(max(BATCH_BYTES * total_rows // max(total_bytes, 1), 1), most)


def object_records(data: Any, name: str) -> Iterator[Any]:
    """Yields the rows of any supported container. `name` is for error messages.

    A container is recognised by its methods, so that reading a list imports none of the data libraries.
    """
    cls = type(data)
    records: Iterable[Any]
    if isinstance(data, Mapping):
        raise RlplugError(
            f"{name} is a dictionary of {', '.join(map(str, data)):.100}. "
            "Give one split of a data set, such as data['train'], or a list that has a dictionary for each row."
        )
    if hasattr(cls, "with_format") and hasattr(cls, "__len__"):  # datasets
        records = dataset_records(data)
    elif hasattr(cls, "iloc") and hasattr(cls, "columns"):  # pandas
        check_distinct(list(map(str, data.columns)), name)
        columns = {column: _with_nulls(values) for column, values in data.items()}
        records = _records([columns], schema=())
    elif hasattr(cls, "to_batches"):  # pyarrow
        records = arrow_records(data)
    elif hasattr(cls, "to_arrow") and hasattr(cls, "columns"):  # polars
        records = arrow_records(data.to_arrow())
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes):
        records = data
    else:
        raise RlplugError(
            f"{name} cannot be a {cls.__name__}. Give a datasets.Dataset, a data frame or a list of dictionaries. "
            "From a stream, take as many rows as you need into a list."
        )
    return map(_json_value, records)


def numbered_records(rows: Iterable[Any], prefix: str, start: int = 1) -> Iterator[Record]:
    """Gives each row its place: `prefix` and its number."""
    for number, row in enumerate(rows, start):
        place = f"{prefix} {number}"
        if not isinstance(row, dict):
            raise RlplugError(f'{place}: a row must be an object such as {{"prompt": "...", "answer": "..."}}.')
        yield place, row


def check_distinct(columns: Sequence[str], place: str) -> None:
    for column in columns:
        if column and columns.count(column) > 1:
            raise RlplugError(f"{place}: the column '{column}' appears twice. Rename one.")


def _records(batches: Iterable[Mapping[Any, Any]], schema: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Turns batches of columns into rows. `schema` has the Arrow fields of the columns."""
    types_to_convert = {field.name: field.type for field in schema if _NARROW_FLOAT_OR_BINARY.search(str(field.type))}
    for batch in batches:
        columns = []
        for name, values in batch.items():
            if name in types_to_convert:
                values = [_from_arrow(value, types_to_convert[name]) for value in values]
            columns.append(values)
        for row in zip(*columns, strict=True):
            yield dict(zip(batch, row, strict=True))


def _from_arrow(value: Any, arrow_type: Any) -> Any:
    """Decodes bytes, and undoes Arrow's widening of a float32 0.1 to 0.10000000149011612."""
    if isinstance(value, float):
        narrow_float = _NARROW_FLOATS.get(str(arrow_type))
        return _json_value(narrow_float(value)) if narrow_float else value
    if isinstance(value, dict) and hasattr(arrow_type, "get_field_index"):  # A struct.
        field_types = {field.name: field.type for field in arrow_type}
        return {name: _from_arrow(item, field_types.get(name)) for name, item in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_from_arrow(item, arrow_type.value_type) for item in value]
    return _json_value(value) if isinstance(value, bytes) else value


def _with_nulls(series: Any) -> list[Any]:
    """The values of a pandas column, with None for NaN, NA and NaT."""
    return [None if missing else value for value, missing in zip(series.array, series.isna(), strict=True)]


def _json_value(value: Any) -> Any:
    """Converts NumPy values, tuples and bytes to Python's plain types, at any depth."""
    if type(value) is str or value is None:
        return value
    if isinstance(value, Mapping):
        return {str(name): _json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_json_value(item) for item in value]
    if isinstance(value, np.floating):
        return float(str(value))  # NumPy prints the shortest digits that identify the value at its own precision.
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:  # Bytes that are not text, such as an image's, stay bytes.
            return value
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        return f"{Decimal(value):f}"
    return value.tolist() if hasattr(value, "tolist") else value
