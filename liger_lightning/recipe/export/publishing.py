"""Puts a finished export in its place, and keeps every file there that an earlier export did not write."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ..storage.atomic import PARTIAL, commit, remove
from ..storage.ownership import MANIFEST, own_files, record_files, remove_own

_KEPT = ".kept"
# transformers would load a file of one of these names in place of the new export's weights.
_SHADOWING = ("adapter_config.json", "model.safetensors")


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields a new folder to write `folder`'s files in, which is removed unless it is published."""
    draft = folder.with_name(folder.name + PARTIAL)
    remove(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        remove(draft)


def publish(draft: Path, folder: Path, run_id: str | None) -> None:
    """Renames `draft` to `folder`, unless that already holds the same export."""
    record_files(draft, run_id)
    if _holds_the_same(folder, draft):
        return
    earlier = folder.with_name(f".{folder.name}.replaced")
    for link in filter(Path.is_symlink, (folder, earlier)):
        link.unlink()
    _carry_over(earlier, folder)  # A kill may have left it.
    if folder.exists():
        folder.rename(earlier)
    commit(draft, folder)
    _carry_over(earlier, folder)


def _holds_the_same(folder: Path, draft: Path) -> bool:
    """Returns whether `folder` holds this export. Edits to its card or settings do not count, and so stay."""
    earlier, manifest = folder / MANIFEST, (draft / MANIFEST).read_bytes()
    if not earlier.is_file() or earlier.read_bytes() != manifest:
        return False
    own, paths = own_files(folder), [folder / name for name in json.loads(manifest)["files"]]
    return all(path in own if path.suffix == ".safetensors" else path.exists() for path in paths)


def _carry_over(earlier: Path, folder: Path) -> None:
    remove_own(earlier)
    if earlier.exists():
        _move_into(earlier, folder)


def _move_into(source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in sorted(source.iterdir()):
        target = wanted = folder / path.name
        if all(x.is_dir() and not x.is_symlink() for x in (path, target)):
            _move_into(path, target)
            continue
        while os.path.lexists(target) or target.name in _SHADOWING:
            target = target.with_name(target.name + _KEPT)
        path.rename(target)
        if target != wanted:
            print(f"Notice: your {wanted} is now {target.name}, to make way for the new export", flush=True)
    source.rmdir()
