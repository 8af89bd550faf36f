"""This is the core of a Mamba-2 branch: the short convolution, the scan and the gated norm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops import _mamba_scan
from ..ops._backend import first_supported
from ..ops._delta_mixer import DeltaSegments
from ..ops._mamba_mixer import MambaMixer, without_holes
from .context import BlockContext
from .gate import OutputGate
from .record import Operand, Record
from .recurrent import RecurrentCore, RecurrentMemory


@dataclass
class MambaSaved(Record):
    projected: Tensor
    convolved: Tensor | None
    mixed: Tensor  # Before the gated norm.


class MambaMemory(RecurrentMemory):
    copies = 1, 5


class Mamba(RecurrentCore[MambaSaved]):
    def __init__(
        self, mixer: MambaMixer, weights: list[Any], gate: OutputGate, rows: DeltaSegments | None
    ) -> None:
        """`weights` are the convolution's weight and its bias or None, `a_log`, `dt_bias` and the skip."""
        super().__init__(weights, gate, rows)
        self.mixer = mixer

    def _convolve(self, context: BlockContext, rows: DeltaSegments, xbc: Tensor) -> Tensor:
        weight, bias = self.weights[:2]
        convolved = context.ops.convolution.forward(
            xbc, weight, bias, rows.cu_seqlens, self.mixer.activation, rows.forks
        )
        return without_holes(rows, convolved)

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Tensor | None, MambaSaved]:
        mixer, rows, (projected,) = self.mixer, self.rows, parts
        assert rows is not None
        gate, xbc, dt = mixer.split(projected)
        if rows.cache is not None:
            mixed = mixer.in_groups(mixer.mix(rows, context.backend, None, xbc, dt, *self.weights))
            return self.gate.forward(context, mixed, mixer.in_groups(gate)), MambaSaved(
                projected, None, mixed
            )
        convolved = self._convolve(context, rows, rows.spread(xbc))
        scan = first_supported(_mamba_scan.BACKENDS, convolved, context.backend)
        inputs = (convolved, rows.spread(dt), *self.weights[2:])
        mixed = scan.forward(mixer.settings, rows.cu_seqlens, inputs, rows.forks)
        mixed = mixer.in_groups(rows.gathered(mixed))
        y = self.gate.forward(context, mixed, mixer.in_groups(gate)) if wants_output else None
        # Where the whole layer runs again, only the backward pass's own run keeps this record.
        keeps = context.recompute.keeps_activations or context.recompute.reruns_layer
        return y, MambaSaved(projected, convolved if keeps else None, mixed)

    def backward(
        self, context: BlockContext, dy: Tensor, saved: MambaSaved, wants_output: bool
    ) -> tuple[list[Operand], Tensor | None, list[Tensor]]:
        mixer, rows, (weight, bias, *vectors) = self.mixer, self.rows, self.weights
        assert rows is not None
        gate, xbc, dt = mixer.split(saved.projected)
        dmixed, dgate, y, gate_grads = self.gate.backward(
            context, dy, saved.mixed, mixer.in_groups(gate), wants_output
        )
        xbc, dt, dmixed = rows.spread(xbc), rows.spread(dt), rows.spread(dmixed.flatten(1))
        convolved, saved.convolved = saved.convolved, None
        convolved = self._convolve(context, rows, xbc) if convolved is None else convolved
        scan = first_supported(_mamba_scan.BACKENDS, convolved, context.backend)
        dconvolved, ddt, *vector_grads = scan.backward(
            dmixed, mixer.settings, rows.cu_seqlens, (convolved, dt, *vectors), rows.forks
        )
        del convolved, dmixed
        dconvolved = without_holes(rows, dconvolved)
        dxbc, dweight, dbias = context.ops.convolution.backward(
            dconvolved, xbc, weight, bias, rows.cu_seqlens, mixer.activation, any(self.wants[:2]), rows.forks
        )
        dprojected = torch.cat([dgate.flatten(1), rows.gathered(dxbc), rows.gathered(ddt)], 1)
        return [dprojected], y, gate_grads + self._wanted([dweight, dbias, *vector_grads])
