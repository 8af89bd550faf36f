"""Tells the files that an export wrote from those that its user has added or changed since."""

import contextlib
import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MANIFEST = ".liger-files.json"
FORMAT_VERSION = 1
_BLOCK_BYTES = 1 << 22
# Exports from before there were manifests are known by their card, and their files by name.
_CARD_MARK = b"Trained with liger-lightning."
_USUAL_NAME = re.compile(
    r"(base/)?(README\.md|(adapter_|generation_|tokenizer_|processor_|(video_)?preprocessor_)?config\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|tokenizer\.(json|model)|merges\.txt"
    r"|(vocab|added_tokens|special_tokens_map|audio_tokenizer_config)\.json|chat_template\.(jinja|json))"
    r"|medusa/(config\.json|medusa_lm_head\.safetensors)"
)


def record_files(folder: Path, run_id: str | None = None) -> None:
    """Notes that every file now in `folder` was written by the run `run_id`."""
    files = _stamps({name: path for name, path in _files(folder).items() if name != MANIFEST})
    manifest = {"format_version": FORMAT_VERSION, "run_id": run_id, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def is_export(folder: Path) -> bool:
    """Returns whether an export was written to `folder`, without reading its weights."""
    files = _files(folder)
    return MANIFEST in files or ("README.md" in files and _CARD_MARK in files["README.md"].read_bytes())


def listed_files(folder: Path) -> dict[str, Path]:
    """Returns the files in `folder` that its manifest names, changed or not."""
    listed = _manifest(folder).get("files", {})
    return {name: path for name, path in _files(folder).items() if name in listed}


def own_files(folder: Path) -> set[Path]:
    """Returns the files in `folder` that an export wrote, and that are still as it left them."""
    if not is_export(folder):
        return set()
    if MANIFEST not in (files := _files(folder)):
        return {path for name, path in files.items() if _USUAL_NAME.fullmatch(name)}
    written, found = _manifest(folder).get("files", {}), _stamps(listed_files(folder))
    return {files[name] for name in found if found[name] == written[name]} | {folder / MANIFEST}


def writer_of(folder: Path) -> str | None:
    """Returns the id of the run that wrote an export, if the export says."""
    return _manifest(folder).get("run_id")


def remove_own(folder: Path) -> None:
    """Deletes an export's own files, and the folders that this leaves empty. All else stays in place."""
    own = own_files(folder)
    # The files that vouch for the others go last, so that a removal that is killed can be finished.
    for path in sorted(own, key=lambda path: (path.name == MANIFEST, path.name == "README.md")):
        path.unlink()
    parents = {parent for path in own for parent in path.parents if parent.is_relative_to(folder)}
    for parent in sorted(parents, reverse=True):
        with contextlib.suppress(OSError):  # It still holds something.
            parent.rmdir()


def _files(folder: Path) -> dict[str, Path]:
    """Returns the regular files under `folder`, by relative name.

    An export holds no link, so none is followed.
    """
    found = folder.rglob("*") if folder.is_dir() and not folder.is_symlink() else ()
    return {x.relative_to(folder).as_posix(): x for x in found if x.is_file() and not x.is_symlink()}


def _stamps(files: dict[str, Path]) -> dict[str, list[int]]:
    with ThreadPoolExecutor() as pool:
        return dict(sorted(zip(files, pool.map(_stamp, files.values()), strict=True)))


def _stamp(path: Path) -> list[int]:
    """Returns a file's size and checksum, which a copy keeps and an edit changes."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def _manifest(folder: Path) -> dict:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}
