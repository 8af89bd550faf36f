"""Walks folders and expands globs through symbolic links, entering each folder once."""

import collections
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from ...errors import RecipeError


def folders_in(root: Path) -> Iterator[Path]:
    """Yields `root` and the folders below it, apart from hidden ones. Links come last, so real names win."""
    entered, above = set[Path](), root.resolve().parents
    waiting = collections.deque([root])
    while waiting:
        folder = waiting.popleft()
        # A link to a folder above the root is a loop too.
        if (real := folder.resolve()) in entered or real in above:
            continue
        entered.add(real)
        yield folder
        inner = [path for path in entries(folder) if path.is_dir()]
        waiting.extendleft(path for path in inner if not path.is_symlink())
        waiting.extend(path for path in inner if path.is_symlink())


def entries(folder: Path) -> list[Path]:
    """Returns what a folder holds, apart from what is hidden."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise RecipeError(f"{folder}: cannot be read ({error.strerror}).") from None


def expand(pattern: str) -> set[str]:
    """Returns a glob's matches. Python's own `**` follows a loop of links until the path is too long."""
    parts = pattern.split(os.sep)
    if "**" not in parts:
        return set(glob.glob(pattern))
    place = parts.index("**")
    head, rest = os.sep.join([*parts[:place], ""]), parts[place + 1 :] or ["*"]
    roots = glob.glob(head) if head else [os.curdir]
    folders = [folder for root in roots for folder in folders_in(Path(root))]
    return {path for folder in folders for path in expand(os.path.join(glob.escape(str(folder)), *rest))}
