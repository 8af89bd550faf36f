"""The gated delta rule alone, forward and backward, beside flash-linear-attention's if that is installed.

    python -m benchmarks.delta_rule
    python -m benchmarks.delta_rule --profile

Both start from the convolution's output and the gates' projections, with Qwen3.5-2B's 16 heads of 128.
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_lightning.ops._delta_rule import DeltaHeads, delta_rule

from . import machine
from .reporting import publish, table

HEADS = DeltaHeads(16, 128, 16, 128)
BATCHES = {f"1 x {length:,}": [length] for length in (2048, 8192, 32768)}
BATCHES |= {"4 x 2,048": [2048] * 4, "8 ragged": [630, 155, 238, 447, 195, 343, 1024, 217]}


def step_of(contender: str, lengths: list[int]) -> Callable[[], Tensor]:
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


def milliseconds(step: Callable[[], Tensor]) -> float:
    laps = machine.Laps()
    for _ in range(16):
        laps.mark()
        step()
    return statistics.median(laps.milliseconds())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/benchmarks"), help="folder for delta_rule.md"
    )
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    names, rows, faults = ["ours", "fla"] if importlib.util.find_spec("fla") else ["ours"], [], 0
    for batch, lengths in BATCHES.items():
        steps = [step_of(name, lengths) for name in names]
        first, *others = (step().float() for step in steps)
        if not first.isfinite().all() or any((x - first).norm() > 0.02 * first.norm() for x in others):
            print(f"{batch}: the gradients disagree")
            faults += 1
        rows.append([batch])
        for name, step in zip(names, steps, strict=True):
            kernels = machine.kernel_times(step)
            rows[-1].append(f"{milliseconds(step):.2f} / {sum(ms for _, ms, _ in kernels):.2f}")
            if arguments.profile:
                print(batch, name, *(f"{kernel[:32]} {ms:.3f};" for kernel, ms, _ in kernels[:8]), flush=True)
    caption = f"{machine.caption(machine.describe())}. ms in all / in kernels."
    publish(arguments.output / "delta_rule.md", caption, table(["Tokens", *names], rows))
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
