"""This module runs a gated delta rule mixer in the block or between its own projections."""

from dataclasses import dataclass

from torch import Tensor, nn

from ...._compat.modules import children_of
from ....block.delta_rule import DeltaRule
from ....block.gate import OutputGate
from ....ops._delta_mixer import DeltaMixer, DeltaSegments
from ....ops._gated_norm import gated_norm
from ...core.layer_context import LayerContext
from ..convolution import segments_of
from ..recurrent.form import NORM, RecurrentForm, norm_weight

DECAY = ("A_log", "dt_bias")


@dataclass(frozen=True)
class DeltaRuleForm(RecurrentForm):
    """It describes a gated delta rule mixer of a form that our kernels know."""

    inputs: tuple[str, ...]
    output: str
    mixer: DeltaMixer
    gate: str
    eps: float
    kind, vectors = "delta_rule", DECAY

    def mix(
        self, module: nn.Module, x: Tensor, rows: DeltaSegments, backend: str, mask: Tensor | None = None
    ) -> Tensor:
        children = children_of(module)
        inputs, gate = self.mixer.split([children[name](x).flatten(0, 1) for name in self.inputs])
        mixed = self.mixer.mix(rows, backend, *inputs, *self.weights(module))
        if (scales := norm_weight(module)) is not None:
            y = gated_norm(mixed, gate, scales, self.eps, self.gate, backend)
        else:
            y = children[NORM](mixed.flatten(0, 1), gate.flatten(0, 1))
        return children[self.output](y.reshape(*x.shape[:2], -1))

    def core(self, module: nn.Module, context: LayerContext | None) -> DeltaRule | None:
        if (weights := self.weights_in_a_block(module)) is None:
            return None
        rows = None if context is None else segments_of(context.layout)
        return DeltaRule(self.mixer, weights[:-1], OutputGate(self.gate, weights[-1], self.eps), rows)
