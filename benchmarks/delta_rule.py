"""The gated delta rule alone, forward and backward, beside flash-linear-attention's if that is installed.

    python -m benchmarks.delta_rule
    python -m benchmarks.delta_rule --profile

Both start from the convolution's output and the gates' projections, with Qwen3.5-2B's 16 heads of 128.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_lightning.ops._delta_rule import DeltaHeads, delta_rule

from . import machine
from .recurrences import Step, compare

HEADS = DeltaHeads(16, 128, 16, 128)


def step_of(contender: str, lengths: list[int]) -> Step:
    """A function that runs both passes, and returns k's gradient."""
    torch.manual_seed(0)
    tokens, heads = sum(lengths), HEADS.value_heads
    with machine.device():
        q, k, v, dy = F.silu(torch.randn(4, tokens, heads, HEADS.key_size)).bfloat16()
        a, b = torch.randn(2, tokens, heads).bfloat16()
        a_log, dt_bias = torch.randn(2, heads) - 2
        cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    gates = [x.requires_grad_() for x in (a, b, a_log, dt_bias)]
    if contender == "ours":
        qkv = torch.cat((q, k, v), 1).flatten(1).requires_grad_()

        def ours() -> Tensor:
            y = delta_rule(qkv, a, b, a_log, dt_bias, HEADS, cu_seqlens, "triton")
            return torch.autograd.grad(y, [qkv, *gates], dy)[0].chunk(3, 1)[1]

        return ours
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # Rows of one length are its faster form.
    rows, bounds = (len(lengths), None) if len(set(lengths)) == 1 else (1, cu_seqlens.long())
    leaves = [x.requires_grad_() for x in (q, k, v)]

    def theirs() -> Tensor:
        g = -a_log.exp() * F.softplus(a.float() + dt_bias)
        inputs = (x.unflatten(0, (rows, -1)) for x in (*leaves, g, b.sigmoid()))
        y, _ = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)
        return torch.autograd.grad(y, [*leaves, *gates], dy.view_as(y))[1].flatten(1)

    return theirs


def main(argv: Sequence[str] | None = None) -> int:
    return compare("delta_rule", __doc__, "fla", step_of, argv)


if __name__ == "__main__":
    raise SystemExit(main())
