"""The command that times a recurrence alone, beside a peer's kernels if they are installed."""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import machine
from .reporting import publish, table

BATCHES = {f"1 x {length:,}": [length] for length in (2048, 8192, 32768)}
BATCHES |= {"4 x 2,048": [2048] * 4, "8 ragged": [630, 155, 238, 447, 195, 343, 1024, 217]}
# It runs both passes, and returns a gradient by which the contenders are compared.
Step = Callable[[], Tensor]


def milliseconds(step: Step) -> float:
    laps = machine.Laps()
    for _ in range(16):
        laps.mark()
        step()
    return statistics.median(laps.milliseconds())


def compare(
    name: str,
    description: str,
    peer: str,
    step_of: Callable[[str, list[int]], Step],
    argv: Sequence[str] | None,
) -> int:
    """Returns the exit status. `peer` names a package, and `step_of` takes that name or "ours"."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--profile", action="store_true", help="print each kernel's time")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), help=f"folder for {name}.md")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    contenders, rows, faults = ["ours", peer] if importlib.util.find_spec(peer) else ["ours"], [], 0
    for batch, lengths in BATCHES.items():
        steps = [step_of(contender, lengths) for contender in contenders]
        first, *others = (step().float() for step in steps)
        if not first.isfinite().all() or any((x - first).norm() > 0.02 * first.norm() for x in others):
            print(f"{batch}: the gradients disagree")
            faults += 1
        rows.append([batch])
        for contender, step in zip(contenders, steps, strict=True):
            kernels = machine.kernel_times(step)
            rows[-1].append(f"{milliseconds(step):.2f} / {sum(ms for _, ms, _ in kernels):.2f}")
            if arguments.profile:
                longest = (f"{kernel[:32]} {ms:.3f};" for kernel, ms, _ in kernels[:8])
                print(batch, contender, *longest, flush=True)
    caption = f"{machine.caption(machine.describe())}. ms in all / in kernels."
    publish(arguments.output / f"{name}.md", caption, table(["Tokens", *contenders], rows))
    return int(faults > 0)
