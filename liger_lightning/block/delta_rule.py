"""This is the core of a gated delta rule branch: the short convolution, the rule and the gated norm."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..ops import _delta_rule
from ..ops._delta_mixer import DeltaMixer, DeltaSegments
from .context import BlockContext
from .gate import OutputGate
from .record import Operand, Record
from .recurrent import RecurrentCore, RecurrentMemory


@dataclass
class DeltaRuleSaved(Record):
    inputs: list[Tensor]  # qkv, a and b.
    gate: Tensor
    convolved: Tensor | None
    mixed: Tensor  # Before the gated norm.


class DeltaRuleMemory(RecurrentMemory):
    copies = 2, 6


class DeltaRule(RecurrentCore[DeltaRuleSaved]):
    may_stack = False  # A stacked gradient would have to be copied together.

    def __init__(
        self, mixer: DeltaMixer, weights: list[Any], gate: OutputGate, rows: DeltaSegments | None
    ) -> None:
        """`weights` are the convolution's weight and its bias or None, `a_log` and `dt_bias`."""
        super().__init__(weights, gate, rows)
        self.mixer = mixer

    def _convolve(self, context: BlockContext, rows: DeltaSegments, qkv: Tensor) -> Tensor:
        weight, bias = self.weights[:2]
        return context.ops.convolution.forward(
            qkv, weight, bias, rows.cu_seqlens, self.mixer.activation, rows.forks
        )

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Tensor | None, DeltaRuleSaved]:
        mixer, rows = self.mixer, self.rows
        assert rows is not None
        inputs, gate = mixer.split(parts)
        if rows.cache is not None:
            mixed = mixer.mix(rows, context.backend, *inputs, *self.weights)
            return self.gate.forward(context, mixed, gate), DeltaRuleSaved(inputs, gate, None, mixed)
        qkv, a, b = map(rows.spread, inputs)
        convolved = self._convolve(context, rows, qkv)
        rule = _delta_rule.backend_for(mixer.heads, gate, context.backend)
        if not rule.is_fused and context.segments is not None and context.segments.replayed:
            raise RuntimeError("this delta rule has no kernel that reads its boundaries on the device")
        mixed = rows.gathered(
            rule.forward(mixer.heads, rows.cu_seqlens, (convolved, a, b, *self.weights[2:]), rows.forks)
        )
        y = self.gate.forward(context, mixed, gate) if wants_output else None
        # Where the whole layer runs again, only the backward pass's own run keeps this record.
        keeps = context.recompute.keeps_activations or context.recompute.reruns_layer
        return y, DeltaRuleSaved(inputs, gate, convolved if keeps else None, mixed)

    def backward(
        self, context: BlockContext, dy: Tensor, saved: DeltaRuleSaved, wants_output: bool
    ) -> tuple[list[Operand], Tensor | None, list[Tensor]]:
        mixer, rows, (weight, bias, *decays) = self.mixer, self.rows, self.weights
        assert rows is not None
        dmixed, dgate, y, gate_grads = self.gate.backward(context, dy, saved.mixed, saved.gate, wants_output)
        (qkv, a, b), dmixed = map(rows.spread, saved.inputs), rows.spread(dmixed)
        convolved, saved.convolved = saved.convolved, None
        convolved = self._convolve(context, rows, qkv) if convolved is None else convolved
        rule = _delta_rule.backend_for(mixer.heads, dy, context.backend)
        dconvolved, da, db, *decay_grads = rule.backward(
            dmixed, mixer.heads, rows.cu_seqlens, (convolved, a, b, *decays), rows.forks
        )
        del convolved, dmixed
        dqkv, dweight, dbias = context.ops.convolution.backward(
            dconvolved, qkv, weight, bias, rows.cu_seqlens, mixer.activation, any(self.wants[:2]), rows.forks
        )
        dparts = mixer.join([rows.gathered(x) for x in (dqkv, da, db)], dgate)
        return [*dparts], y, gate_grads + self._wanted([dweight, dbias, *decay_grads])
