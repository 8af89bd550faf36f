"""This is the core of an MLP: its activation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .branch import Core
from .context import BlockContext
from .recompute import Recompute
from .record import Operand, Record


@dataclass
class MlpSaved(Record):
    parts: list[Tensor]  # Gate and up, apart or side by side.
    activation: Operand | None

    @staticmethod
    def values(inner: int, gated: bool, level: Recompute) -> int:
        """Returns how many values it holds for each token.

        `LoraMlp` holds at "none" only what it does at "cheap".
        """
        if level.reruns_mlp:
            return 0
        projected = 2 * inner if gated else inner
        return projected + inner if level.keeps_activations else projected


@dataclass
class Mlp(Core[MlpSaved]):
    """Computes `f(gate) * up`, or `f(gate)`."""

    kind: str
    gated: bool
    mixes = False

    def _gate_and_up(self, parts: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        if not self.gated:
            return parts[0], None
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        return gate, up

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Operand | None, MlpSaved]:
        y = context.ops.activation.forward(*self._gate_and_up(parts), self.kind) if wants_output else None
        return y, MlpSaved(parts, y if context.recompute.keeps_activations else None)

    def backward(
        self, context: BlockContext, dy: Tensor, saved: MlpSaved, wants_output: bool
    ) -> tuple[list[Operand], Operand | None, list[Tensor]]:
        if self.gated and len(saved.parts) == 1:
            grads = [dy.new_empty(saved.parts[0].shape)]
        else:
            grads = [dy, torch.empty_like(dy)] if self.gated else [dy]
        gate, up = self._gate_and_up(saved.parts)
        dgate, dup = self._gate_and_up(grads)
        wants_y = wants_output and saved.activation is None
        again = context.ops.activation.backward(dy, gate, up, self.kind, dgate, dup, wants_y)
        return [*grads], again if wants_y else saved.activation, []
