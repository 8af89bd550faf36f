"""This is the gate on a mixer's output inside the block, with its norm if it has one."""

from torch import Tensor

from .context import BlockContext
from .record import Record


class OutputGate(Record):
    """Its inputs are (tokens, heads, size), and its output has the heads side by side."""

    def __init__(self, kind: str, weight: Tensor | None = None, eps: float = 0.0) -> None:
        self.kind, self.weight, self.eps = kind, weight, eps
        self.is_trained = weight is not None and weight.requires_grad

    def trained(self) -> list[Tensor]:
        return [self.weight] if self.weight is not None and self.is_trained else []

    def forward(self, context: BlockContext, x: Tensor, gate: Tensor) -> Tensor:
        return context.ops.gated_norm.forward(x, gate, self.weight, self.eps, self.kind).flatten(1)

    def backward(
        self, context: BlockContext, dy: Tensor, x: Tensor, gate: Tensor, wants_y: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, list[Tensor]]:
        """Returns the gradients of x and of the gate, the output if it is wanted, and those of `trained`."""
        dx, dgate, dweight, y = context.ops.gated_norm.backward(
            dy.view_as(x), x, gate, self.weight, self.eps, self.kind, self.is_trained, wants_y
        )
        return dx, dgate, None if y is None else y.flatten(1), [] if dweight is None else [dweight]
