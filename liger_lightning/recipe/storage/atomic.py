"""Writes that either happen whole or not at all."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def discard(path: Path) -> None:
    """Deletes `path`. A folder loses its name first, so that a kill never leaves half of one under it."""
    doomed = path.with_name(f"{path.name}.old{PARTIAL}")
    remove(doomed)
    if os.path.lexists(path):
        remove(path.rename(doomed))


def set_aside(path: Path) -> Path:
    """Renames `path` to the first free one of `NAME.kept`, `NAME.kept2` and so on, and returns that."""
    names = (f"{path.name}.kept{number if number > 1 else ''}" for number in itertools.count(1))
    return path.rename(next(x for x in map(path.with_name, names) if not os.path.lexists(x)))


def commit(partial: Path, path: Path) -> None:
    """Renames `partial` to `path` once it is on the disk."""
    for written in [*partial.rglob("*"), partial]:
        sync(written)
    if partial.is_dir():
        discard(path)
    partial.replace(path)
    sync(path.parent)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to make a file or folder at, which is then committed."""
    partial = path.with_name(path.name + PARTIAL)
    remove(partial)
    try:
        yield partial
        commit(partial, path)
    finally:
        remove(partial)
