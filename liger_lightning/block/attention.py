"""This is an attention branch's core: the heads' norms, RoPE, attention within segments, and its gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..ops._rope import QAndK, RopeTables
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
    # During a backward pass, these are the gradients that later layers have sent to its keys and values.
    later_grads: Sequence[Tensor] = ()

    def __init__(self, heads: Heads, norms: list[BlockNorm], wide_norms: bool, sinks: Tensor | None) -> None:
        """`norms` are those of q, k and v, as far as the list goes. `wide_norms` take all heads together."""
        self.heads, self.norms, self.wide_norms, self.sinks = heads, norms, wide_norms, sinks
        self.trains_sinks = sinks is not None and sinks.requires_grad
        # The heads' norms would have to copy q and k out of a stacked output.
        self.may_stack = not (norms or heads.gated)

    def trained(self) -> list[Tensor]:
        sinks = [self.sinks] if self.sinks is not None and self.sinks.requires_grad else []
        return sinks + [tensor for norm in self.norms for tensor in norm.trained()]

    def _rows(self, x: Tensor) -> Tensor:
        return x.flatten(1) if self.wide_norms else x

    def _turned(self, turn: Callable[..., QAndK], q: Tensor, k: Tensor, tables: RopeTables) -> QAndK:
        return turn(q, k, tables)

    def forward(
        self, context: BlockContext, parts: list[Tensor], wants_output: bool, kept: list[Tensor] | None
    ) -> tuple[Tensor, AttentionSaved]:
        assert context.segments is not None
        heads, norms = self.heads, None
        q, k, v, *gates = heads.split(parts)
        if self.norms:
            qkv, norms = [q, k, v], []
            for number, norm in enumerate(self.norms):
                normed, own = norm.forward(context, self._rows(qkv[number]))
                qkv[number] = plain(normed).view_as(qkv[number])
                norms.append(own)
            q, k, v = qkv
        if context.rope is not None:
            q, k = self._turned(context.ops.rope.forward, q, k, context.rope)
            if context.segments.cache is None:
                v = v.contiguous()  # As a saved view, it would keep the unrotated q and k alive.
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
        if self.later_grads:
            dk, dv = dk.add_(self.later_grads[0]), dv.add_(self.later_grads[1])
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
            dq, dk = self._turned(context.ops.rope.backward, dq, dk, rope)
        dqkv = [dq, dk, dv]
        for number, own in enumerate(saved.norms or ()):
            dx, _, _, more = self.norms[number].backward(context, self._rows(dqkv[number]), own)
            dqkv[number] = dx.view_as(dqkv[number])
            grads += more
        return heads.join((*dqkv, *dgates), saved.projections)


class BorrowingAttention(Attention):
    """Its keys and values are an earlier layer's, which has normed and rotated them."""

    def _turned(self, turn: Callable[..., QAndK], q: Tensor, k: Tensor, tables: RopeTables) -> QAndK:
        # The kernel turns two tensors, so one head stands for the second.
        return turn(q, k[:, :1], tables)[0], k
