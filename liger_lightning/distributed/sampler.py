"""Defines the batch sampler with which a script gives its ranks equal work."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from numbers import Integral

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DistributedSampler

from .dealing import deal, sequence_work

_BUILD_LATER = (
    "Pass `rank` and `world_size`, or use it only once the group has started: under Lightning, in "
    "`train_dataloader`; under Composer, after `composer.utils.dist.initialize_dist`."
)


class BalancedBatchSampler(DistributedSampler[list[int]]):
    """Deals each step's rows so that ranks get equal work. Give it to a DataLoader as `batch_sampler`.

    Every row comes once in an epoch, and every rank gets a batch in every step.

    Args:
        lengths: The number of tokens in each row of the dataset, without padding.
        batch_size: The rows in one rank's batch. The end of an epoch may have fewer.
        rank: This process's place among those that read different rows. The default is the process group's.
        world_size: The number of those. The default is the process group's.
        shuffle: Whether each epoch has an order of its own, which `seed` and `set_epoch` choose.
        seed: It must be the same on every rank.
    """

    # Composer accepts, and tells of epochs, only a DistributedSampler. That class's `__init__` needs a
    # process group, so it is not called. There is no attribute `batch_size`, on purpose: without one,
    # Lightning refuses to shard the batches a second time.
    def __init__(
        self,
        lengths: Sequence[int] | np.ndarray | Tensor,
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self._lengths = _checked_lengths(lengths)
        self._batch_size = _checked_integer("batch_size", batch_size, least=1)
        if not isinstance(shuffle, bool):
            raise ValueError(f"shuffle must be True or False, not {shuffle!r}")
        self.shuffle, self.seed, self.epoch = shuffle, _checked_integer("seed", seed, least=0), 0
        # Composer's evaluation takes the difference in their sizes for repeated rows, and there are none.
        self.dataset, self.total_size = self._lengths, len(self._lengths)  # type: ignore[assignment]
        self._follows_group = rank is None and world_size is None
        self._known_place: tuple[int, int] | None = None
        if not self._follows_group:
            if rank is None or world_size is None:
                raise ValueError("Pass both rank and world_size, or neither to take the process group's.")
            world_size = _checked_integer("world_size", world_size, least=1)
            if _checked_integer("rank", rank, least=0) >= world_size:
                raise ValueError(f"rank must be less than world_size, which is {world_size}, not {rank}")
            self._known_place = (int(rank), world_size)
            self._step_bounds()

    @property
    def sampler(self) -> "BalancedBatchSampler":
        """Returns itself, since Lightning calls `set_epoch` only on a batch sampler's `sampler`."""
        return self

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        """Raises an error. accelerate reads this as it shards a batch sampler, which would lose rows."""
        raise TypeError(
            "BalancedBatchSampler has no `drop_last`, and must not be sharded again: its batches are one "
            "rank's already. Under accelerate, leave its DataLoader out of `prepare`."
        )

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Lightning and Composer call it; a plain loop has to."""
        self.epoch = _checked_integer("epoch", epoch, least=0)

    def __len__(self) -> int:
        return len(self._step_bounds()) - 1

    def __iter__(self) -> Iterator[list[int]]:
        (rank, world_size), bounds, epoch = self._place(), self._step_bounds(), self.epoch
        order = np.arange(len(self._lengths))
        if self.shuffle:
            # RandomState, because numpy promises that its stream never changes. Its seeds are 32-bit words.
            np.random.RandomState([self.seed % 2**32, self.seed // 2**32 % 2**32, epoch]).shuffle(order)
        for start, end in itertools.pairwise(bounds):
            rows = order[start:end]
            tokens = self._lengths[rows]
            yield rows[deal(sequence_work(tokens), tokens, world_size, self._batch_size)[rank]].tolist()
            if self.shuffle and self.epoch != epoch:
                raise RuntimeError(
                    f"BalancedBatchSampler was set to epoch {self.epoch} after its loader had started on "
                    f"epoch {epoch}, as when Lightning resumes a loader that has workers. Call `set_epoch` "
                    "earlier: in `train_dataloader`, with `self.trainer.current_epoch`."
                )

    def batch_sizes(self) -> set[tuple[int, int]]:
        """Returns the fewest and the most rows that a rank gets, for each kind of step in an epoch."""
        world_size = self._place()[1]
        steps = np.unique(np.diff(self._step_bounds())).tolist()
        return {(rows // world_size, math.ceil(rows / world_size)) for rows in steps}

    def _step_bounds(self) -> np.ndarray:
        """Returns where each step starts in an epoch's order, and where the last one ends."""
        count, world_size = len(self._lengths), self._place()[1]
        bounds = np.append(np.arange(0, count, self._batch_size * world_size), count)
        if count < (len(bounds) - 1) * world_size:
            fix = "Use fewer ranks"
            if count > world_size:
                fix = f"Raise batch_size, or leave out {count % world_size} of the rows"
            raise ValueError(
                f"{count:,} rows in batches of {self._batch_size} leave some of {world_size} ranks with no "
                f"row in the last step, and no row is ever repeated. {fix}."
            )
        # A last step with too few rows to go round takes some from the step before.
        bounds[-2] = min(bounds[-2], count - world_size)
        return bounds

    def _place(self) -> tuple[int, int]:
        """Returns the rank and the world size. Trainers start the process group after a script's loader."""
        if self._follows_group and dist.is_available() and dist.is_initialized():
            place = (dist.get_rank(), dist.get_world_size())
            if self._known_place not in (None, place):
                raise RuntimeError(
                    f"BalancedBatchSampler was used before this process group of {place[1]} ranks had "
                    f"started, so the length or the rows that it gave then were wrong. {_BUILD_LATER}"
                )
            self._known_place = place
        elif self._known_place is None:
            if (launched := int(os.environ.get("WORLD_SIZE", 1))) > 1:
                raise RuntimeError(
                    f"BalancedBatchSampler finds no process group, though WORLD_SIZE is {launched}. "
                    f"{_BUILD_LATER}"
                )
            self._known_place = (0, 1)
        return self._known_place


def _checked_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _checked_lengths(lengths: Sequence[int] | np.ndarray | Tensor) -> np.ndarray:
    wanted = "lengths must hold one integer for each row, such as [len(row['input_ids']) for row in dataset]"
    try:
        values = np.asarray(lengths.cpu() if isinstance(lengths, Tensor) else lengths)
    except ValueError:  # Rows of several sizes were given.
        raise ValueError(f"{wanted}, but it holds sequences") from None
    if values.shape == (0,):
        raise ValueError(f"{wanted}, but it is empty")
    if values.ndim != 1 or values.dtype.kind not in "iu":
        found = f"{type(lengths).__name__} of shape {values.shape} and dtype {values.dtype}"
        raise ValueError(f"{wanted}, but it is a {found}")
    if len(wrong := np.flatnonzero((values < 0) | (values >= 2**31))):
        raise ValueError(f"lengths[{wrong[0]}] is {values[wrong[0]]}, which is no number of tokens")
    return values.astype(np.int64)
