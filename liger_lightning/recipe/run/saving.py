"""Writes a run's checkpoints, keeps the latest and the best, and restores the optimizer from one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..config.schedule import Interval
from ..errors import RecipeError
from ..model.placed import PlacedModel
from ..storage.checkpoints import delete_checkpoint, read_header
from ..storage.pieces import Piece
from ..storage.run_folder import RunFolder
from . import optimizer_state

Moments = dict[str, dict[str, torch.Tensor]]  # This is the optimizer's state for each weight, by its name.


@dataclass(frozen=True)
class SavePolicy:
    interval: Interval
    keep: int
    saves_each_best: bool  # Also between the interval's steps.


class CheckpointSaver:
    """Writes checkpoints. Every rank makes every call, and `describe` gives what one holds beside tensors."""

    def __init__(
        self,
        folder: RunFolder,
        policy: SavePolicy,
        trainee: PlacedModel,
        optimizer: torch.optim.Optimizer,
        describe: Callable[[], dict],
    ) -> None:
        self._folder, self._checkpoints, self._policy = folder, folder.checkpoints, policy
        self._trainee, self._optimizer, self._describe = trainee, optimizer, describe
        self._ranks = trainee.placement.ranks
        self.losses: dict[int, float] = {}  # Of each evaluation so far, by step.
        self._latest: tuple[int, Path] | None = None
        self._is_temporary = False
        self._only_as_best: dict[Path, bool | None] = {}  # None stands for a file that is not this run's.

    def restore(self, progress: dict[str, Any]) -> None:
        if progress["is_own"]:
            self._latest, self._is_temporary = (progress["step"], progress["path"]), progress["weights_only"]
        optimizer_state.restore(self._optimizer, self._trainee, progress["optimizer"])

    def after_step(self, step: int, ends_early: bool) -> None:
        policy = self._policy
        is_best = step in self.losses and step == min(self.losses, key=self.losses.__getitem__)
        is_due = policy.interval.is_due(step) or (ends_early and policy.interval.span.length)
        if is_due or (is_best and policy.saves_each_best):
            self.save(step, only_as_best=not is_due)

    def save(self, step: int, only_as_best: bool = False, prunes: bool = True) -> Path:
        """Saves the step, unless it is saved. One that is saved `only_as_best` gives way to a better."""
        if not (self._latest and self._latest[0] == step):
            self._write(step, only_as_best=only_as_best)
            if prunes:
                self.prune(step)
        assert self._latest
        return self._latest[1]

    def prune(self, step: int) -> None:
        self._ranks.on_main(lambda: self._prune(step))

    @contextlib.contextmanager
    def safeguard(self, step: int, is_last: bool) -> Iterator[Path]:
        """Keeps the weights on the disk while it is open.

        A checkpoint made just for that goes if all went well.
        """
        if not (self._latest and self._latest[0] == step):
            self._write(step, is_temporary=True, weights_only=is_last)
        assert self._latest
        path = self._latest[1]
        yield path
        if self._is_temporary:
            self._latest = None
            self._ranks.on_main(lambda: delete_checkpoint(path))

    def _prune(self, step: int) -> None:
        """Deletes this run's checkpoints that were once the best, and those past the number to keep."""
        found, keep = self._checkpoints.by_step(), self._policy.keep
        for path in set(found.values()) - self._only_as_best.keys():
            header = read_header(path)
            is_own = header and not path.is_symlink() and self._folder.wrote(header)
            self._only_as_best[path] = header.get("only_as_best", False) if header and is_own else None
        own = {at: path for at, path in found.items() if self._only_as_best[path] is not None}
        spared = (step, self._checkpoints.best(self.losses))
        wanted = [at for at, path in own.items() if at in spared or not self._only_as_best[path]]
        for at in own.keys() - {*(wanted[-keep:] if keep > 0 else wanted), *spared}:
            delete_checkpoint(own[at])

    def _write(
        self, step: int, is_temporary: bool = False, weights_only: bool = False, only_as_best: bool = False
    ) -> None:
        trainee, ranks, placement = self._trainee, self._ranks, self._trainee.placement
        if not trainee.is_finite():
            raise RecipeError(
                f"the weights are not finite after step {step}, so they were not saved. Lower `optimizer.lr`."
            )
        ranks.on_main(self._folder.sync_logs)
        state = self._describe() | {
            "run_id": self._folder.run_id,
            "weights_only": weights_only,
            "only_as_best": only_as_best,
        }
        moments = self._moments() if placement.is_sharded and not weights_only else {}
        self._is_temporary = is_temporary
        if placement.saves_shards or (placement.is_sharded and self._is_temporary):
            state |= {"trained": list(trainee.trained)}
            path = self._checkpoints.save_shards(step, state, self._pieces(moments), ranks)
        else:
            state |= self._whole_tensors(moments, weights_only)
            path = ranks.on_main(lambda: self._checkpoints.save(step, state))
        self._latest = step, path

    def _moments(self) -> Moments:
        """Returns the optimizer's state for this rank's pieces. FSDP1 counts no steps for an empty one."""
        trainee = self._trainee
        return {
            name: optimizer_state.state_of_piece(self._optimizer, x)
            for name, x in trainee.trained.items()
            if len(trainee.piece(name).values)
        }

    def _pieces(self, moments: Moments) -> dict[str, Piece]:
        trainee = self._trainee
        pieces = {f"weights.{name}": trainee.piece(name) for name in trainee.trained}
        pieces |= {f"weights.{name}": _as_piece(trainee.whole(name)) for name in trainee.buffer_names}
        for name, entry in moments.items():
            for key, x in entry.items():
                pieces[f"optimizer.{name}.{key}"] = trainee.piece(name, x) if x.ndim else _as_piece(x)
        return pieces

    def _whole_tensors(self, moments: Moments, weights_only: bool) -> dict[str, object]:
        trainee, names = self._trainee, [*self._trainee.trained, *self._trainee.buffer_names]
        if not trainee.placement.is_sharded:
            optimizer = {} if weights_only else optimizer_state.whole_state(self._optimizer, trainee)
            # Pieces stay where they are, and what `disable_grad` froze may be offloaded.
            weights = {
                name: trainee.piece(name).values.view(trainee.shapes[name]) for name in trainee.trained
            }
            weights |= {name: trainee.whole(name) for name in trainee.buffer_names}
            return {"weights": weights, "optimizer": optimizer}

        def on_host(name: str, like: torch.Tensor | None = None) -> torch.Tensor | None:
            if like is not None:  # Unpacked 8-bit moments wait on the host, in bf16.
                like = like.to(self._ranks.device, trainee.trained[name].dtype)
            value = trainee.whole(name, like)
            return value.cpu() if self._ranks.is_main else None

        # Each entry's single numbers, and None for its tensors. Not every rank has every entry.
        own = {
            name: {key: None if x.ndim else (x.item(), x.dtype) for key, x in entry.items()}
            for name, entry in moments.items()
        }
        outlines = {name: entry for rank in self._ranks.on_all(lambda: own) for name, entry in rank.items()}
        states: dict[int, dict[str, torch.Tensor | None]] = {}
        for number, name in enumerate(trainee.trained):
            for key, single in outlines.get(name, {}).items():
                states.setdefault(number, {})[key] = (
                    torch.tensor(single[0], dtype=single[1])
                    if single
                    else on_host(name, moments.get(name, {}).get(key))
                )
        return {"weights": {name: on_host(name) for name in names}, "optimizer": states}


def _as_piece(tensor: torch.Tensor) -> Piece:
    return Piece(tensor.shape, 0, tensor.detach().reshape(-1))
