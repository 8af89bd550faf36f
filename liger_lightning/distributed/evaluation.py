"""Keeps weights that an evaluation gathered from outliving an update."""

from __future__ import annotations

import weakref
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule


class AfterEvaluation:
    """This forward hook has the next update free what a pass with no gradient left gathered.

    FSDP2 frees a kept unit in the backward pass alone, so it would go on with the weights from before.
    """

    def __init__(self, units: list[FSDPModule]) -> None:
        self._units, self._is_due = units, False
        _listeners().add(self)

    def __call__(self, module: nn.Module, args: object, output: object) -> None:
        self._is_due = not torch.is_grad_enabled()

    def free(self) -> None:
        for unit in self._units if self._is_due else ():
            unit.reshard()
        self._is_due = False


@cache
def _listeners() -> weakref.WeakSet[AfterEvaluation]:
    listeners: weakref.WeakSet[AfterEvaluation] = weakref.WeakSet()

    def after_step(*_: object) -> None:
        for listener in listeners:
            listener.free()

    register_optimizer_step_post_hook(after_step)
    return listeners
