"""This module says what gradients and optimizer state will take of the card. Our AdamW declares its needs."""

import weakref
from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from .._compat.wrappers import local_part

# Under `in_backward`, gradients wait until they are this share of all, so that a step has few launches.
WAITING_SHARE = 1 / 64


class Declaring(Protocol):
    """This is an optimizer that knows its own needs."""

    in_backward: bool

    def _params(self) -> list[Tensor]: ...

    def _coming_bytes(self, param: Tensor) -> float:
        """Returns the size of the state that it has yet to make for `param`."""


# The weights themselves get no weak reference, with which `Module.to` could not swap them.
_declared: weakref.WeakValueDictionary[int, Declaring] = weakref.WeakValueDictionary()


def declare(optimizer: Declaring) -> None:
    _declared[id(optimizer)] = optimizer


def _local_bytes(weight: Tensor) -> int:
    return local_part(weight).numel() * weight.element_size()


class WeightMemory:
    """It goes by each weight's newest declared optimizer, and takes any other for torch's AdamW."""

    def __init__(self) -> None:
        self._optimizers = {id(x): optimizer for optimizer in _declared.values() for x in optimizer._params()}

    def coming_state(self, weights: Iterable[Tensor]) -> float:
        """Returns the bytes that the first step will add."""
        return sum(
            optimizer._coming_bytes(x) if (optimizer := self._optimizers.get(id(x))) else 2 * _local_bytes(x)
            for x in weights
            if x.requires_grad
        )

    def coming_gradients(self, weights: Iterable[Tensor]) -> tuple[int, int]:
        """Returns the bytes of the new gradients that last until the step, and of those freed at once."""
        lasting = freed = 0
        for weight in weights:
            if weight.requires_grad and weight.grad is None:
                if (optimizer := self._optimizers.get(id(weight))) and optimizer.in_backward:
                    freed += _local_bytes(weight)
                else:
                    lasting += _local_bytes(weight)
        return lasting, freed
