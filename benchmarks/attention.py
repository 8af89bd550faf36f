"""Causal attention alone, forward and backward, in TFLOP/s, beside cuDNN's and torch's flash attention.

    python -m benchmarks.attention
    python -m benchmarks.attention --tiny

The width is 4096, with four query heads to a key head. The peers run one row at a time.
"""

import argparse
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from liger_lightning.ops._attention import Segments
from liger_lightning.ops._self_attention import Heads, attend

from . import machine
from .recurrences import milliseconds
from .reporting import publish, table

RAGGED = (3000, 9000, 5100)
# Each has a head size, the rows' lengths, and whether the shape recurs.
CASES = [(128, (32768,), True), (128, (32001,), False), *((size, RAGGED, False) for size in (128, 64, 256))]
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "torch's flash": SDPBackend.FLASH_ATTENTION}


def step_of(name: str, width: int, size: int, lengths: tuple[int, ...], recurs: bool) -> Callable[[], Tensor]:
    """Returns a function that runs both passes, and returns k's gradient."""
    torch.manual_seed(0)
    with machine.device():
        q, dy = torch.randn(2, sum(lengths), width // size, size).bfloat16()
        k, v = torch.randn(2, sum(lengths), width // size // 4, size).bfloat16()
        cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    if name == "ours":
        leaves, heads = [x.requires_grad_() for x in (q, k, v)], Heads(size, width, size**-0.5)
        segments = Segments(cu_seqlens, lengths, max(lengths), None, recurs)
        return lambda: torch.autograd.grad(attend(q, k, v, heads, segments, "auto"), leaves, dy)[1]
    parts = zip(*(x.split(lengths) for x in (q, k, v, dy)), strict=True)
    rows = [[x.transpose(0, 1)[None].detach().requires_grad_() for x in row] for row in parts]

    def theirs() -> Tensor:
        grads = []
        for *qkv, upstream in rows:
            with sdpa_kernel(PEERS[name]):
                y = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True, enable_gqa=True)
            grads.append(torch.autograd.grad(y, qkv, upstream)[1][0].transpose(0, 1))
        return torch.cat(grads)

    return theirs


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="short rows, to try the command on a CPU")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/benchmarks"), help="folder for attention.md"
    )
    arguments = parser.parse_args(argv)
    if not (torch.cuda.is_available() or arguments.tiny):
        raise SystemExit("This benchmark needs a GPU. Pass --tiny to try it without one.")
    rows, faults, width = [], 0, 1024 if arguments.tiny else 4096
    for size, lengths, recurs in CASES:
        lengths = tuple(n // 1000 for n in lengths) if arguments.tiny else lengths
        # Forward has two products over half of the pairs, and backward counts as five.
        flops, ours = 7 * width * sum(n * n for n in lengths), None
        rows.append([str(size), ", ".join(f"{n:,}" for n in lengths) + (", recurring" if recurs else "")])
        for name in ("ours", *PEERS):
            step = step_of(name, width, size, lengths, recurs)
            try:
                grad = step().float()
            except RuntimeError:
                if name == "ours":
                    raise
                rows[-1].append("unsupported")
                continue
            ours = grad if ours is None else ours
            if not (grad - ours).norm() <= 0.02 * ours.norm():
                print(f"{name}, {rows[-1][:2]}: the gradients disagree")
                faults += 1
            rows[-1].append(f"{flops / milliseconds(step) / 1e9:.3g}")
    caption = f"{machine.caption(machine.describe())}. TFLOP/s."
    publish(arguments.output / "attention.md", caption, table(["Head size", "Rows", "ours", *PEERS], rows))
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
