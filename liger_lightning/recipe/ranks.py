"""This process's place among the ranks that a launcher started."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import RecipeError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    local_count: int
    device: torch.device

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

    @contextlib.contextmanager
    def joined(self, timeout: float) -> Iterator[None]:
        """Start the process group before either trainer does, so that ranks can agree on the run folder."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.count == 1 or dist.is_initialized():
            yield
            return
        if missing := {"RANK", "MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
            raise RecipeError(
                f"WORLD_SIZE is set but {min(missing)} is not. Start ranks with composer or torchrun."
            )
        # Composer needs these, and torchrun sets only some.
        os.environ.setdefault("NODE_RANK", str(self.rank // self.local_count))
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(self.local_count))
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        # After an error the group is left alone: closing it would wait for ranks that never come.
        yield
        dist.destroy_process_group()

    def on_main(self, action: Callable[[], T]) -> T:
        """Run on rank 0 alone. Every rank gets the result, or the RecipeError."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [action()]
            except RecipeError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], RecipeError):
            raise outcome[0]
        return outcome[0]

    def total(self, values: torch.Tensor) -> list[float]:
        if self.count > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values.tolist()
