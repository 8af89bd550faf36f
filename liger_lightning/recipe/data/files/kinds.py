"""Decides which reader a file gets."""

import zlib
from pathlib import Path

from ...config.data import Source
from ...errors import RecipeError, first_line
from ..notes import RowNotes
from .arrow import parquet_rows
from .json_rows import json_rows
from .tables import table_rows
from .text import LocatedRows, text_rows, without_compression

KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".txt": "text",
}


def kind_of(path: Path) -> str | None:
    return KINDS.get(without_compression(path).suffix.lower())


def read_as(path: Path, source: Source) -> str:
    kind = source.hf_name if source.hf_name in KINDS.values() else kind_of(path)
    if kind is None:
        raise RecipeError(f"{path}: this kind of file is not supported. Save it as {', '.join(KINDS)}.")
    if kind == "parquet" and without_compression(path) != path:
        raise RecipeError(f"{path}: Parquet cannot be read through compression. Decompress it first.")
    return kind


def read_rows(path: Path, source: Source, notes: RowNotes) -> LocatedRows:
    try:
        kind = read_as(path, source)
        if kind in ("csv", "json"):
            yield from (table_rows if kind == "csv" else json_rows)(path, source, notes)
        else:
            yield from (parquet_rows if kind == "parquet" else text_rows)(path, source)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        fix = "Save the file again"
        if "too much memory for decoding" in str(error):  # pyarrow reads windows of up to 128 MiB.
            fix = "Its window is too long, so decompress it first: zstd -d --long=31"
        raise RecipeError(f"{path}: cannot be read ({first_line(error)}). {fix}.") from None
