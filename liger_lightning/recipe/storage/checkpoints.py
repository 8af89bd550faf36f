"""Manages a folder of checkpoints, each a file or a folder of shards, the same under both trainers."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..config.values import SHARDS_INDEX
from ..errors import RecipeError, first_line
from ..ranks import Ranks
from . import shards
from .atomic import PARTIAL, atomically, commit, discard, remove, set_aside
from .pieces import Piece
from .reading import FILE_FORMAT_VERSION, checksum, find_damage, read_checkpoint

_NAME = re.compile(r"ba(\d+)\.(pt|shards)")
_ABANDONED = re.compile(rf"{_NAME.pattern}(\.old)?{re.escape(PARTIAL)}")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def by_step(self) -> dict[int, Path]:
        """Returns the checkpoints by step, oldest first."""
        matches = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("ba*")}
        return dict(sorted((int(match[1]), path) for path, match in matches.items() if match))

    def latest(self) -> Path | None:
        return next(reversed(self.by_step().values()), None)

    def best(self, losses: dict[int, float]) -> int | None:
        """Returns the step of the checkpoint with the lowest of these losses."""
        return min((step for step in self.by_step() if step in losses), key=losses.__getitem__, default=None)

    def save(self, step: int, state: dict[str, object]) -> Path:
        path = self.folder / f"ba{step}.pt"
        with self._writing(path):
            self._prepare()
            with atomically(path) as partial:
                _write(partial, {"format_version": FILE_FORMAT_VERSION, "step": step, **state})
        return path

    def save_shards(
        self, step: int, state: dict[str, object], pieces: dict[str, Piece], ranks: Ranks
    ) -> Path:
        """Saves a sharded checkpoint.

        Every rank gives its own pieces, and rank 0 writes the shared `state`.
        """
        path = self.folder / f"ba{step}.shards"
        partial, writing = path.with_name(path.name + PARTIAL), self._writing(path)

        @writing
        def finish(sums: list[dict[str, int]]) -> None:
            checksums = {name: value for own in sums for name, value in own.items()}
            index: dict[str, object] = {
                "format_version": shards.FORMAT_VERSION,
                "step": step,
                "checksums": checksums,
            }
            _write(partial / SHARDS_INDEX, index | state)
            commit(partial, path)

        ranks.on_main(writing(self._prepare))
        writing(shards.write)(partial, pieces, ranks)
        names = ranks.on_main(lambda: sorted(file.name for file in partial.iterdir()))[
            ranks.rank :: ranks.count
        ]
        sums = ranks.on_all(writing(lambda: {name: checksum(partial / name) for name in names}))
        ranks.on_main(lambda: finish(sums))
        return path

    def _prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for abandoned in self.folder.glob(f"ba*{PARTIAL}"):
            if _ABANDONED.fullmatch(abandoned.name):
                remove(abandoned)

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch's writer turns a full disk into the second.
            if "gloo" in str(error) or isinstance(error, torch.distributed.DistError):
                raise
            cause = first_line(error if isinstance(error, OSError) else error.__context__ or error)
            kept = (
                f"The last good checkpoint is {self.latest()}" if self.latest() else "There is no earlier one"
            )
            raise RecipeError(
                f"{path} could not be written ({cause}). {kept}. "
                "Free some space, then rerun with autoresume=true."
            ) from None


def read_header(path: Path) -> dict[str, Any] | None:
    """Returns what a checkpoint says of its run, or None if no recipe wrote it or it cannot be read."""
    try:
        state = read_checkpoint(path / SHARDS_INDEX if path.is_dir() else path, trusted=False)
    except RecipeError:
        return None
    tensors = ("weights", "optimizer")
    return {key: x for key, x in state.items() if key not in tensors} if "signature" in state else None


def delete_checkpoint(path: Path) -> None:
    """Deletes a checkpoint. Files that were put among its shards stay, in a folder named `NAME.kept`."""
    if not path.is_dir() or path.is_symlink():
        discard(path)
        return
    index = read_header(path) or {}
    own = {SHARDS_INDEX, *index.get("checksums", ()), *(f"rank{n}.pt" for n in range(index.get("shards", 0)))}
    if {file.name for file in path.iterdir()} <= own:
        discard(path)
        return
    for file in list(set_aside(path).iterdir()):
        if file.name in own:
            file.unlink()


def _write(path: Path, state: dict[str, object]) -> None:
    with path.open("wb") as file:
        torch.save(state, file)


def refuse_damaged(path: Path, ranks: Ranks) -> None:
    """Refuses a damaged checkpoint, and offers the sound one before it. Every rank reads a share."""

    def damage(path: Path) -> str | None:
        if not path.is_dir():
            return ranks.on_main(lambda: find_damage(path))
        found = ranks.on_all(lambda: find_damage(path, slice(ranks.rank, None, ranks.count)))
        return next(filter(None, found), None)

    if not (problem := damage(path)):
        return
    siblings = ranks.on_main(lambda: list(Checkpoints(path.parent).by_step().values()))
    before = siblings[: siblings.index(path)] if path in siblings else []
    sound = next((earlier for earlier in reversed(before) if not damage(earlier)), None)
    mend = (
        f"The latest sound checkpoint before it is {sound}. Name that one, or for `autoresume` move the "
        "later ones out of the folder."
        if sound
        else "There is no sound checkpoint before it. Restore it from a copy, or start the run afresh."
    )
    raise RecipeError(f"{path} is damaged, or is not a checkpoint ({problem}). {mend}")
