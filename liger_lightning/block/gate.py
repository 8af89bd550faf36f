"""A gate on a mixer's output inside the block, with its norm if it has one."""

from functools import partial
from typing import Any

from torch import Tensor

from .. import kernels
from ..ops._gated_norm import definition
from .context import BlockContext
from .record import Record
from .steps import KernelSteps, pull_back


class OutputGate(Record):
    """Its inputs are (tokens, heads, size), and its output has the heads side by side."""

    def __init__(self, kind: str, weight: Tensor | None = None, eps: float = 0.0) -> None:
        self.kind, self.weight, self.eps = kind, weight, eps
        self.is_trained = weight is not None and weight.requires_grad

    def trained(self) -> list[Tensor]:
        return [self.weight] if self.weight is not None and self.is_trained else []

    def forward(self, context: BlockContext, x: Tensor, gate: Tensor) -> Tensor:
        run = kernels.gated_norm.forward if context.steps is KernelSteps else definition
        return run(x, gate, self.weight, self.eps, self.kind).flatten(1)

    def backward(
        self, context: BlockContext, dy: Tensor, x: Tensor, gate: Tensor, wants_y: bool
    ) -> tuple[Tensor, Tensor, Any, list[Tensor]]:
        """The gradients of x and of the gate, the output if it is wanted, and the gradients of `trained`."""
        inputs = (dy.view_as(x), x, gate, self.weight)
        if context.steps is KernelSteps:
            dx, dgate, dweight, y = kernels.gated_norm.backward(
                *inputs, self.eps, self.kind, self.is_trained, wants_y
            )
        else:
            y, dx, dgate, dweight = pull_back(partial(definition, eps=self.eps, kind=self.kind), *inputs)
        return dx, dgate, y.flatten(1) if wants_y else None, [dweight] * self.is_trained
