"""Reads Parquet files and `datasets` sets, without what Arrow's single type for a column adds to rows."""

import datetime
import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...config.data import Source
from ...errors import RecipeError, first_line
from ..cells import SpelledNumber
from .text import LocatedRows

if TYPE_CHECKING:
    import pyarrow

BATCH_ROWS = 256
Restore = Callable[[Any], object]


def parquet_rows(path: Path, source: Source) -> LocatedRows:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=BATCH_ROWS)
        yield from arrow_rows(batches, str(path), as_stored=bool(source.preprocessing_fn))
    except pyarrow.ArrowException as error:
        raise RecipeError(f"{path}: not a Parquet file ({first_line(error)}). Save it again.") from None


def arrow_rows(
    batches: Iterable["pyarrow.RecordBatch | pyarrow.Table"], name: str, as_stored: bool = False
) -> LocatedRows:
    number = 0
    for batch in batches:
        changed = {} if as_stored else {field.name: _restorer(field.type) for field in batch.schema}
        for row in batch.to_pylist():
            for column, restore in changed.items():
                row[column] = _apply(restore, row[column])
            number += 1
            yield f"{name}, row {number}", row


def arrow_digest(tables: Iterable["pyarrow.Table"]) -> str:
    """Returns a hash of the tables' types and values."""
    import pyarrow

    digest = hashlib.sha256()
    for table in tables:
        stream = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        digest.update(stream.getvalue())
    return digest.hexdigest()


def _apply(restore: Restore | None, value: object) -> object:
    return value if restore is None or value is None else restore(value)


def _restorer(kind: "pyarrow.DataType", in_object: bool = False) -> Restore | None:
    """Returns a function that turns a value of this type back into its JSON, or None if none is needed."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: json.loads(text, parse_float=SpelledNumber)
    if types.is_struct(kind):
        # Every object of a column has the keys of all, with null where it had none.
        fields = {field.name: _restorer(field.type, True) for field in kind}
        return lambda value: {key: _apply(fields[key], x) for key, x in value.items() if x is not None}
    if types.is_map(kind):
        item = _restorer(kind.item_type, True)
        return lambda pairs: {key: _apply(item, x) for key, x in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        if not in_object and types.is_floating(kind.value_type):
            return None  # A teacher's logits, which are many.
        item = _restorer(kind.value_type, in_object)
        return None if item is None else lambda values: [_apply(item, x) for x in values]
    if types.is_floating(kind):
        return (lambda x: _number(float(str(np.float32(x))))) if types.is_float32(kind) else _number
    if types.is_decimal(kind):
        return lambda value: SpelledNumber(str(value))
    return _spelled_time if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind) else None


def _number(value: float) -> float:
    """Returns a whole number as an int, since one decimal in a column makes decimals of them all."""
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _spelled_time(value: datetime.date | datetime.time) -> str:
    """Returns a time as text, since Arrow's JSON reader makes a timestamp of text such as 2024-01-15."""
    if isinstance(value, datetime.datetime) and value.timetz() == datetime.time():
        return value.date().isoformat()
    return value.isoformat()
