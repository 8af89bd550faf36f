"""Describes this process's place among the ranks that a launcher started."""

import contextlib
import datetime
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._compat.distributed import rendezvous_store
from .errors import RecipeError, first_line
from .long_work import Rounds

T = TypeVar("T")
_ROLL_CALL_SECONDS = 3


def leave_process_group() -> None:
    # gloo's threads need the GIL to free the last collective's tensors, and torch 2.7 holds it while it
    # joins them. They get it during these waits.
    if dist.get_backend() == "gloo":
        dist.barrier()
        time.sleep(0.2)
    dist.destroy_process_group()


@dataclass
class _GroupSettings:
    timeout: float = 600.0
    rounds: Rounds | None = None


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    local_count: int
    device: torch.device
    per_row: int = 1  # So many neighbouring ranks get the same rows, and share their tokens.
    _group: _GroupSettings = field(default_factory=_GroupSettings, compare=False, repr=False)

    @classmethod
    def from_environment(cls) -> "Ranks":
        count = int(os.environ.get("WORLD_SIZE", 1))
        local_count = int(os.environ.get("LOCAL_WORLD_SIZE", count))
        device = torch.device("cpu")
        if torch.cuda.is_available():
            if "LOCAL_RANK" in os.environ and local_count > torch.cuda.device_count():
                raise RecipeError(
                    f"{local_count} processes were started for {torch.cuda.device_count()} GPUs. "
                    "Start one for each GPU."
                )
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        return cls(int(os.environ.get("RANK", 0)), count, local_count, device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_grouped(self) -> bool:
        """Returns whether there is a process group. One rank in a group takes the same paths as several."""
        return dist.is_initialized() and dist.get_world_size() == self.count

    @contextlib.contextmanager
    def joined(self, timeout: float) -> Iterator[None]:
        """Starts the process group before either trainer does, so that ranks can agree on the run folder."""
        self._group.timeout, self._group.rounds = timeout, None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if dist.is_initialized() or self.count == 1:
            yield
            return
        if missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
            raise RecipeError(
                f"there are {self.count} ranks, but {min(missing)} is not set. Start them with composer or "
                "torchrun; under srun, export MASTER_ADDR and MASTER_PORT as recipes/slurm.sh does."
            )
        # Composer needs these, and torchrun sets only some.
        os.environ.setdefault("NODE_RANK", str(self.rank // self.local_count))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(self.local_count))
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        # After an error the group is left alone: closing it would wait for ranks that never come.
        with self._naming_lost_ranks():
            yield
        leave_process_group()

    @contextlib.contextmanager
    def _naming_lost_ranks(self) -> Iterator[None]:
        """Names the ranks that a failed collective has lost. Its own error has an address at best."""
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
                raise
            raise RecipeError(
                f"{self._absentees()} stopped, or kept the others waiting for longer than `dist_timeout`. "
                f"Look in its log; if that ends with no error, memory may have run out. ({first_line(error)})"
            ) from None

    def _absentees(self) -> str:
        store = rendezvous_store("liger_lightning/roll")
        rolls: list[list[str]] = []

        def call_roll() -> None:
            with contextlib.suppress(RuntimeError):
                store.set(str(self.rank), "here")
                deadline = time.monotonic() + _ROLL_CALL_SECONDS
                while time.monotonic() < deadline:
                    rolls.append([str(rank) for rank in range(self.count) if not store.check([str(rank)])])
                    time.sleep(0.1)

        # In a thread, since a store whose host has frozen never answers.
        (caller := threading.Thread(target=call_roll, daemon=True)).start()
        caller.join(_ROLL_CALL_SECONDS + 1)
        if not rolls:  # The store lives with rank 0.
            return "rank 0"
        return f"rank {', '.join(rolls[-1])}" if rolls[-1] else "a rank"

    def long_work(self, interruptible: bool = False) -> contextlib.AbstractContextManager[None]:
        """Returns a block that every rank enters, and that may outlast the timeout. It runs no collective."""
        if not self.is_grouped:
            return contextlib.nullcontext()
        rounds = self._group.rounds = self._group.rounds or Rounds(self._group.timeout)
        return rounds.waited_for(interruptible)

    def on_main(self, action: Callable[[], T]) -> T:
        """Runs `action` on rank 0 alone, however long it takes. All get the result, or the RecipeError."""
        if not self.is_grouped:
            return action()
        outcome: list[Any] = [None]
        with self.long_work():
            try:
                outcome = [action() if self.is_main else None]
            except RecipeError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], RecipeError):
            raise outcome[0]
        return outcome[0]

    def on_all(self, action: Callable[[], T], interruptible: bool = False) -> list[T]:
        """Runs `action` on every rank. Each gets all the results, or the first RecipeError."""
        with self.long_work(interruptible):
            try:
                own: Any = action()
            except RecipeError as error:
                own = error
        outcomes = [own] * self.count
        if self.is_grouped:
            dist.all_gather_object(outcomes, own)
        for outcome in outcomes:
            if isinstance(outcome, RecipeError):
                raise outcome
        return outcomes

    def any(self, flag: bool) -> bool:
        return bool(self.total(torch.tensor(float(flag), device=self.device)))

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sums `values` over the ranks, in place."""
        if self.is_grouped:
            dist.all_reduce(values)
        return values
