"""Opens a text file, and reads it line by line."""

import gzip
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from ...config.data import Source
from ...errors import RecipeError
from ..cells import MAX_ROW_CHARACTERS, TOO_LONG

_UNDECODED = re.compile("[\udc80-\udcff\x00]")

LocatedRows = Iterator[tuple[str, object]]


def _open_zstandard(path: Path) -> IO[bytes]:
    import pyarrow

    return pyarrow.input_stream(path.open("rb"), compression="zstd")


DECOMPRESSORS: dict[str, Callable] = {".gz": gzip.open, ".zst": _open_zstandard, ".zstd": _open_zstandard}


def without_compression(path: Path) -> Path:
    """Returns the name that a file has once it is decompressed."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def open_text(path: Path, source: Source) -> IO[str]:
    opener = DECOMPRESSORS.get(path.suffix.lower(), partial(open, mode="rb"))
    with opener(path) as file:
        encoding = source.hf_kwargs.get("encoding") or json.detect_encoding(file.read(4))
    try:
        # Bad bytes are let through as far as `checked`, which knows their line.
        return io.TextIOWrapper(opener(path), encoding=encoding, errors="surrogateescape")
    except (LookupError, TypeError):
        raise RecipeError(f"`hf_kwargs.encoding: {encoding}` is unknown. Try utf-8 or cp1252.") from None


def checked(text: str, path: Path, line: int) -> str:
    if bad := _UNDECODED.search(text):
        line += text.count("\n", 0, bad.start())
        problem = "holds a NUL byte" if bad[0] == "\x00" else "is not UTF-8"
        raise RecipeError(
            f"{path}, line {line}: the text {problem}. Save the file as UTF-8, "
            "or name its encoding in `hf_kwargs.encoding` (cp1252 for Western Windows)."
        )
    return text


def read_lines(path: Path, source: Source) -> Iterator[str]:
    with open_text(path, source) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise RecipeError(f"{path}, line {number}: {TOO_LONG}")
            # Files joined with `cat` have a byte-order mark at each seam.
            yield checked(line, path, number).removeprefix("\ufeff")


def text_rows(path: Path, source: Source) -> LocatedRows:
    for number, line in enumerate(read_lines(path, source), 1):
        if line.strip():
            yield f"{path}, line {number}", {"text": line.removesuffix("\n")}
