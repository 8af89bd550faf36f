"""Checks, before anything slow, that all ranks see the same run folder and token cache."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..config.parse import Notices
from ..data.tokens.cache import cache_root
from ..errors import RecipeError
from ..ranks import Ranks
from ..storage.run_folder import RunFolder

_SECONDS_TO_APPEAR = 5.0  # A network file system may show a new file late.


class _Marker(NamedTuple):
    """This is a file of rank 0's in the nearest folder that exists, with the steps from there to `folder`."""

    folder: Path
    name: str
    steps: tuple[str, ...]

    def leads_to(self, own: Path) -> bool:
        depth = len(own.parts) - len(self.steps)
        with contextlib.suppress(OSError):
            # A listing, since NFS remembers for a while that a name was not found.
            return own.parts[depth:] == self.steps and self.name in os.listdir(Path(*own.parts[:depth]))
        return False


def check_shared_folders(folder: RunFolder, ranks: Ranks, notices: Notices) -> None:
    """Refuses a run folder that some rank does not see. A token cache of its own only costs a rank time."""
    if not ranks.is_grouped:
        return
    folders = {
        "run_dir": folder.path,
        "save_folder": folder.checkpoints.folder,
        "HF_DATASETS_CACHE": cache_root(),
    }
    folders = {key: path.resolve() for key, path in folders.items()}
    with contextlib.ExitStack() as stack:
        markers = ranks.on_main(
            lambda: {key: stack.enter_context(_marking(path, key)) for key, path in folders.items()}
        )
        unseen = ranks.on_all(lambda: _unseen(folders, markers))
    for key, marker in markers.items():
        if not (apart := [rank for rank, own in enumerate(unseen) if key in own]):
            continue
        who = f"rank {apart[0]}" + (f" (and {len(apart) - 1} more)" if len(apart) > 1 else "")
        problem = f"{unseen[apart[0]][key]} on {who} is not the folder that rank 0 sees as {marker.folder}"
        fix = "to an absolute path on a file system that every node mounts"
        if key != "HF_DATASETS_CACHE":
            raise RecipeError(f"{problem}, so the run could not be resumed or exported. Set `{key}` {fix}.")
        notices.add(
            key, f"{problem}, so each token cache is filled apart. To fill one, set this variable {fix}"
        )


@contextlib.contextmanager
def _marking(folder: Path, key: str) -> Iterator[_Marker]:
    """Makes no folder, so that a run that is refused leaves nothing behind."""
    place = next(path for path in (folder, *folder.parents) if os.path.isdir(path))
    file = place / f".seen-by-all-{secrets.token_hex(8)}"
    try:
        file.touch()
    except OSError as error:
        raise RecipeError(f"{folder} cannot be written ({error.strerror}). Set `{key}` to another.") from None
    try:
        yield _Marker(folder, file.name, folder.relative_to(place).parts)
    finally:
        file.unlink(missing_ok=True)


def _unseen(folders: dict[str, Path], markers: dict[str, _Marker]) -> dict[str, Path]:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while True:
        folders = {key: path for key, path in folders.items() if not markers[key].leads_to(path)}
        if not folders or time.monotonic() > deadline:
            return folders
        time.sleep(0.1)
