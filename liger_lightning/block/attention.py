"""This is an attention branch's core: the heads' norms, RoPE, attention within segments, and its gate."""

from dataclasses import dataclass

from torch import Tensor

from ..ops._self_attention import Heads
from .branch import Core
from .context import LONG, BlockContext, keeps_attention
from .gate import OutputGate
from .norm import BlockNorm, NormSaved
from .recompute import Recompute
from .record import Operand, Record, plain

GATE = OutputGate("sigmoid")


@dataclass
class AttentionSaved(Record):
    qkv: list[Tensor]
    mixed: Tensor
    lse: list[Tensor]  # And whatever else the attention kernel left.
    projections: int
    unclipped: list[Tensor] | None
    norms: list[NormSaved] | None
    gate: Tensor | None


@dataclass(frozen=True)
class AttentionMemory:
    """This is attention's `MixerMemory`."""

    def saved(self, qkv: int, mixed: int, normed: int, level: Recompute, is_long: bool) -> int:
        return (mixed if is_long else 0) if level.reruns_layer else qkv + mixed + normed

    def scratch(self, mixed: int) -> int:
        return 0

    def backward_bytes(self, qkv: int, mixed: int, work: int) -> int:
        # torch's kernels sum q's gradient in fp32, and make those of grouped keys and values for every head.
        ungrouped = 2 * mixed if qkv < 3 * mixed else 0
        return (qkv + 2 * mixed + ungrouped) * work + 4 * mixed


class Attention(Core[AttentionSaved]):
    def __init__(self, heads: Heads, norms: list[BlockNorm], wide_norms: bool, sinks: Tensor | None) -> None:
        """`norms` are q's and k's, or none. `wide_norms` take all heads together."""
        self.heads, self.norms, self.wide_norms, self.sinks = heads, norms, wide_norms, sinks
        self.trains_sinks = sinks is not None and sinks.requires_grad
        # The heads' norms would have to copy q and k out of a stacked output.
        self.may_stack = not (norms or heads.gated)

    def trained(self) -> list[Tensor]:
        sinks = [self.sinks] if self.sinks is not None and self.sinks.requires_grad else []
        return sinks + [tensor for norm in self.norms for tensor in norm.trained()]

    def _rows(self, x: Tensor) -> Tensor:
        return x.flatten(1) if self.wide_norms else x

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Tensor, AttentionSaved]:
        assert context.segments is not None
        heads, norms = self.heads, None
        q, k, v, *gates = heads.split(parts)
        if self.norms:
            normed_q, q_saved = self.norms[0].forward(context, self._rows(q))
            normed_k, k_saved = self.norms[1].forward(context, self._rows(k))
            q, k, norms = plain(normed_q).view_as(q), plain(normed_k).view_as(k), [q_saved, k_saved]
        if context.rope is not None:
            q, k = context.ops.rope.forward(q, k, context.rope)
            v = v.contiguous()  # As a view, it would keep the unrotated q and k alive.
        mixed, lse = (
            (kept[0], kept[1:])
            if kept
            else heads.forward(q, k, v, self.sinks, context.segments, context.backend)
        )
        unclipped = None if heads.clip is None else parts
        gate = gates[0] if gates else None
        y = mixed.flatten(1) if gate is None else GATE.forward(context, mixed, gate)
        return y, AttentionSaved([q, k, v], mixed, list(lse), len(parts), unclipped, norms, gate)

    def costly(self, context: BlockContext, saved: AttentionSaved) -> list[Tensor] | None:
        assert context.segments is not None
        # A window makes attention as cheap as it is on short rows.
        lengths = context.segments.attended if (self.heads.window or LONG) >= LONG else (1,)
        return [saved.mixed, *saved.lse] if keeps_attention(lengths) else None

    def backward(
        self, context: BlockContext, dy: Tensor, saved: AttentionSaved, wants_output: bool
    ) -> tuple[list[Operand], Tensor | None, list[Tensor]]:
        assert context.segments is not None
        heads, mixed, (q, k, v) = self.heads, saved.mixed, saved.qkv
        y: Tensor | None = mixed.flatten(1)
        dgates = []
        if saved.gate is not None:
            dy, dgate, y, _ = GATE.backward(context, dy, mixed, saved.gate, wants_output)
            dgates = [dgate]
        dq, dk, dv, dsinks = heads.backward(
            dy.view_as(mixed), q, k, v, self.sinks, mixed, saved.lse, context.segments
        )
        grads = [dsinks] if self.trains_sinks and dsinks is not None else []
        saved.qkv = []
        del q, k, v, dy
        dparts = self._qkv_grads(context, dq, dk, dv, dgates, saved, grads)
        if saved.unclipped is not None and heads.clip is not None:
            dparts = [grad * (x.abs() <= heads.clip) for grad, x in zip(dparts, saved.unclipped, strict=True)]
        return [*dparts], y, grads

    def _qkv_grads(
        self,
        context: BlockContext,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        dgates: list[Tensor],
        saved: AttentionSaved,
        grads: list[Tensor],
    ) -> list[Tensor]:
        """Runs back through RoPE and the heads' norms, whose own gradients join `grads`."""
        rope, heads = context.rope, self.heads
        if rope is not None and saved.projections == 1 and not (heads.by_head or self.norms):
            counts = [x.shape[1] for x in (dq, dk, dv)]
            joined = dq.new_empty((len(dq), sum(counts), heads.size))
            q_part, k_part, v_part = joined.split_with_sizes(counts, 1)
            context.ops.rope.backward(dq, dk, rope, (q_part, k_part))
            v_part.copy_(dv)
            return [joined.flatten(1)]
        if rope is not None:
            dq, dk = context.ops.rope.backward(dq, dk, rope)
        if saved.norms is not None:
            q_grad, _, _, q_grads = self.norms[0].backward(context, self._rows(dq), saved.norms[0])
            k_grad, _, _, k_grads = self.norms[1].backward(context, self._rows(dk), saved.norms[1])
            dq, dk = q_grad.view_as(dq), k_grad.view_as(dk)
            grads += q_grads + k_grads
        return heads.join((dq, dk, dv, *dgates), saved.projections)
