"""torch's global hook tells us of optimizer steps, since fused optimizers do not bump a tensor's version."""

import weakref
from functools import cache
from typing import Protocol

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


class StepListener(Protocol):
    """A listener learns which parameters each optimizer step has updated."""

    def on_step(self, updated: set[int]) -> None:
        """Takes the ids of the optimizer's parameters."""


class OptimizerSteps:
    """It tells its listeners of every optimizer's step, and does not keep them alive."""

    def __init__(self) -> None:
        self.listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        """Gives each listener's `on_step` the ids of the optimizer's parameters."""
        if self.listeners:
            updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            for listener in self.listeners:
                listener.on_step(updated)


@cache
def optimizer_steps() -> OptimizerSteps:
    steps = OptimizerSteps()
    register_optimizer_step_post_hook(steps)
    return steps
