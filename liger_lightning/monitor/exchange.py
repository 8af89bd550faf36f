"""Brings a step's numbers from the device, and from the other ranks, without stalling the GPU."""

import itertools
from collections.abc import Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.transfers import Readout, send

_T = TypeVar("_T")
ValuesByRank = dict[str, list[float]]
"""It maps each name to its value on every rank."""


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gather_objects(value: _T) -> list[_T]:
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class StepValues:
    """It packs this rank's numbers for a step in one vector, so one collective and one copy carry them."""

    def __init__(self, values: Mapping[str, float | Tensor], device: torch.device) -> None:
        if device.type == "mps":  # It has no float64.
            device = torch.device("cpu")
        numbers = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        host = torch.tensor(list(numbers.values()), dtype=torch.float64, device="cpu")
        self.names = [*numbers, *tensors]
        runs = itertools.groupby(tensors.values(), lambda x: (x.dtype, x.device))
        stacks = [torch.stack([x.reshape(()) for x in run]).to(device).double() for _, run in runs]
        self._vector = torch.cat([send(host, device), *stacks])

    def set(self, name: str, value: Tensor) -> None:
        self._vector[self.names.index(name)].copy_(value.reshape(()))

    def gather(self) -> "GatheredValues":
        matrix = self._vector[None]
        if world_size() > 1:
            # A sum over rows of zeros, because gloo gathers no CUDA tensors.
            matrix = self._vector.new_zeros(world_size(), len(self.names))
            matrix[rank()] = self._vector
            dist.all_reduce(matrix)
        return GatheredValues(self.names, matrix)


class GatheredValues:
    """It holds every rank's `StepValues`, which are on their way to the host."""

    def __init__(self, names: list[str], matrix: Tensor) -> None:
        self._names, self._matrix = names, matrix
        self._readout = Readout(matrix.T.contiguous())

    def on_device(self, name: str) -> Tensor:
        return self._matrix[:, self._names.index(name)]

    def read(self) -> ValuesByRank:
        return dict(zip(self._names, self._readout.read(), strict=True))
