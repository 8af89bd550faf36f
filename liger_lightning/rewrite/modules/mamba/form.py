"""This module runs a Mamba-2 mixer in the block or between its own projections."""

from dataclasses import dataclass

from torch import Tensor, nn

from ...._compat.modules import children_of
from ....block.gate import OutputGate
from ....block.mamba import Mamba
from ....ops._delta_mixer import DeltaSegments
from ....ops._gated_norm import gated_norm
from ....ops._mamba_mixer import MambaMixer
from ...core.layer_context import LayerContext
from ..convolution import segments_of
from ..recurrent.form import NORM, RecurrentForm, norm_weight

INPUT, OUTPUT, VECTORS = "in_proj", "out_proj", ("A_log", "dt_bias", "D")


@dataclass(frozen=True)
class MambaForm(RecurrentForm):
    """It describes a Mamba-2 mixer of a form that our kernels know.

    Attributes:
        eps: That of its norm, or None if it has only a gate.
        input_scale: A factor of its input.
        multipliers: The name of a buffer with a factor for each output of its first projection.
    """

    mixer: MambaMixer
    gate: str
    eps: float | None
    input_scale: float = 1.0
    multipliers: str | None = None
    kind, vectors, inputs, output = "mamba", VECTORS, (INPUT,), OUTPUT

    @property
    def fits_a_block(self) -> bool:
        return self.eps is not None and self.input_scale == 1 and self.multipliers is None

    def mix(
        self, module: nn.Module, x: Tensor, rows: DeltaSegments, backend: str, mask: Tensor | None = None
    ) -> Tensor:
        children, mixer = children_of(module), self.mixer
        projected = children[INPUT](x if self.input_scale == 1 else x * self.input_scale)
        if self.multipliers is not None:
            projected = (projected * getattr(module, self.multipliers)).to(projected.dtype)
        gate, xbc, dt = mixer.split(projected.flatten(0, 1))
        mixed = mixer.mix(rows, backend, mask, xbc, dt, *self.weights(module))
        scales, shape = None if self.eps is None else norm_weight(module), (*x.shape[:2], -1)
        if self.eps is None or scales is not None:
            mixed, gate = mixer.in_groups(mixed), mixer.in_groups(gate)
            y = gated_norm(mixed, gate, scales, self.eps or 0.0, self.gate, backend)
        else:
            y = children[NORM](mixed.reshape(shape), gate.reshape(shape)).to(mixed.dtype)
        return children[OUTPUT](y.reshape(shape))

    def core(self, module: nn.Module, context: LayerContext | None) -> Mamba | None:
        if self.eps is None or (weights := self.weights_in_a_block(module)) is None:
            return None
        rows = None if context is None else segments_of(context.layout)
        return Mamba(self.mixer, weights[:-1], OutputGate(self.gate, weights[-1], self.eps), rows)
