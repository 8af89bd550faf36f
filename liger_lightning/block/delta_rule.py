"""The core of a gated delta rule branch: the short convolution, the rule and the gated norm."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from .. import kernels
from ..ops import _convolution, _delta_rule
from ..ops._delta_mixer import DeltaMixer, DeltaSegments
from .branch import Core
from .context import BlockContext
from .gate import OutputGate
from .recompute import Recompute
from .record import Record
from .steps import KernelSteps, pull_back


@dataclass
class DeltaRuleSaved(Record):
    inputs: list[Tensor]  # qkv, a and b.
    gate: Tensor
    convolved: Tensor | None
    mixed: Tensor  # Before the gated norm.

    @staticmethod
    def values(projected: int, convolved: int, mixed: int, level: Recompute) -> int:
        """How many values it holds for each token."""
        return 0 if level.reruns_layer else projected + mixed + (convolved if level.keeps_activations else 0)

    @staticmethod
    def scratch(convolved: int, mixed: int, key_size: int) -> int:
        """How many more its backward pass holds at once: each chunk's state and its gradient too."""
        return 2 * convolved + 6 * mixed + 2 * mixed * key_size // _delta_rule.CHUNK


class DeltaRule(Core):
    may_stack = False  # A stacked gradient would have to be copied together.

    def __init__(
        self, mixer: DeltaMixer, weights: list[Any], gate: OutputGate, rows: DeltaSegments | None
    ) -> None:
        """`weights` are the convolution's weight and bias, `a_log` and `dt_bias`."""
        self.mixer, self.weights, self.gate, self.rows = mixer, weights, gate, rows
        self.wants = tuple(x is not None and x.requires_grad for x in weights)

    def _wanted(self, values: list[Any]) -> list[Tensor]:
        return [x for x, wanted in zip(values, self.wants, strict=True) if wanted]

    def trained(self) -> list[Tensor]:
        return self.gate.trained() + self._wanted(self.weights)

    def _convolve(self, context: BlockContext, rows: DeltaSegments, qkv: Tensor) -> Tensor:
        run = kernels.convolution.forward if context.steps is KernelSteps else _convolution.definition
        return run(qkv, self.weights[0], self.weights[1], rows.cu_seqlens, self.mixer.activation)

    def _convolve_backward(
        self, context: BlockContext, rows: DeltaSegments, dy: Tensor, qkv: Tensor
    ) -> list[Any]:
        inputs, kind = (dy, qkv, *self.weights[:2]), self.mixer.activation
        if context.steps is KernelSteps:
            return kernels.convolution.backward(*inputs, rows.cu_seqlens, kind, any(self.wants[:2]))
        definition = partial(_convolution.definition, cu_seqlens=rows.cu_seqlens, kind=kind)
        return pull_back(definition, *inputs)[1:]

    def _rule(self, rows: DeltaSegments, convolved: Tensor, a: Tensor, b: Tensor) -> Any:
        return _delta_rule.launches(self.mixer.heads, rows.cu_seqlens, convolved, a, b, *self.weights[2:])

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: Any
    ) -> tuple[Any, DeltaRuleSaved]:
        mixer, rows = self.mixer, self.rows
        assert rows is not None
        inputs, gate = mixer.split(parts)
        qkv, a, b = map(rows.spread, inputs)
        convolved = self._convolve(context, rows, qkv)
        if _delta_rule.has_kernel(mixer.heads, gate, context.backend):
            mixed = self._rule(rows, convolved, a, b).forward()
        elif context.segments is not None and context.segments.replayed:
            raise RuntimeError("this delta rule has no kernel that reads its boundaries on the device")
        else:
            mixed = _delta_rule.chunked(mixer.heads, rows.cu_seqlens, convolved, a, b, *self.weights[2:])
        mixed = rows.gathered(mixed)
        y = self.gate.forward(context, mixed, gate) if wants_output else None
        # Under "full", this is the backward pass's own run.
        keeps = context.recompute.keeps_activations or context.recompute.reruns_layer
        return y, DeltaRuleSaved(inputs, gate, convolved if keeps else None, mixed)

    def backward(
        self, context: BlockContext, dy: Tensor, saved: DeltaRuleSaved, wants_output: bool
    ) -> tuple[list[Tensor], Any, list[Tensor]]:
        mixer, rows = self.mixer, self.rows
        assert rows is not None
        dmixed, dgate, y, gate_grads = self.gate.backward(context, dy, saved.mixed, saved.gate, wants_output)
        (qkv, a, b), dmixed = map(rows.spread, saved.inputs), rows.spread(dmixed)
        convolved, saved.convolved = saved.convolved, None
        convolved = self._convolve(context, rows, qkv) if convolved is None else convolved
        if _delta_rule.has_kernel(mixer.heads, dy, context.backend):
            dconvolved, da, db, *decay_grads = self._rule(rows, convolved, a, b).backward(dmixed)
        else:
            rule = partial(_delta_rule.chunked, mixer.heads, rows.cu_seqlens)
            _, dconvolved, da, db, *decay_grads = pull_back(rule, dmixed, convolved, a, b, *self.weights[2:])
        del convolved, dmixed
        dqkv, *convolution_grads = self._convolve_backward(context, rows, dconvolved, qkv)
        dparts = mixer.join([rows.gathered(x) for x in (dqkv, da, db)], dgate)
        return dparts, y, gate_grads + self._wanted(convolution_grads + decay_grads)
