"""Mamba-2's scan alone, forward and backward, beside mamba-ssm's Triton scan if that is installed.

    python -m benchmarks.mamba_scan
    python -m benchmarks.mamba_scan --profile

Both start from the convolution's output and the steps' projection, with Granite-4.0-H-Micro's 64 heads of 64
and its state of 128. mamba-ssm takes that model's chunks of 256 tokens.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_lightning.ops._mamba_scan import MambaHeads, ScanSettings, scan

from . import machine
from .recurrences import Step, compare

HEADS, THEIR_CHUNK = MambaHeads(64, 64, 1, 128), 256


def step_of(contender: str, lengths: list[int]) -> Step:
    """Returns a function that runs both passes, and returns B's gradient."""
    torch.manual_seed(0)
    tokens, heads = sum(lengths), HEADS.heads
    with machine.device():
        xbc = F.silu(torch.randn(tokens, sum(HEADS.widths))).bfloat16()
        dt, dy = torch.randn(tokens, heads).bfloat16(), torch.randn(tokens, HEADS.widths[0]).bfloat16()
        a_log, dt_bias, skip = torch.randn(heads), torch.randn(heads) - 4, torch.randn(heads)
        cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        examples = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(cu_seqlens.diff())
    gates = [x.requires_grad_() for x in (dt, a_log, dt_bias, skip)]
    if contender == "ours":
        xbc.requires_grad_()

        def ours() -> Tensor:
            y = scan(ScanSettings(HEADS), cu_seqlens, "triton", xbc, *gates)
            return torch.autograd.grad(y, [xbc, *gates], dy)[0].split_with_sizes(HEADS.widths, 1)[1]

        return ours
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    # Rows of one length are its faster form.
    rows, seq_idx = (len(lengths), None) if len(set(lengths)) == 1 else (1, examples[None])
    parts = zip(xbc.split_with_sizes(HEADS.widths, 1), (heads, HEADS.groups, HEADS.groups), strict=True)
    x, b, c = (part.view(rows, tokens // rows, count, -1).requires_grad_() for part, count in parts)

    def theirs() -> Tensor:
        inputs = (x, dt.view(rows, -1, heads), -a_log.exp(), b, c, THEIR_CHUNK)
        y = mamba_chunk_scan_combined(*inputs, D=skip, dt_bias=dt_bias, seq_idx=seq_idx, dt_softplus=True)
        return torch.autograd.grad(y, [b, x, c, *gates], dy.view_as(y))[0].view(tokens, -1)

    return theirs


def main(argv: Sequence[str] | None = None) -> int:
    return compare("mamba_scan", __doc__, "mamba_ssm", step_of, argv)


if __name__ == "__main__":
    raise SystemExit(main())
