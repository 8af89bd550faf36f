"""The time of one AdamW step with 8-bit state, beside our full state's, bitsandbytes' and torchao's.

python -m benchmarks.optimizers
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from liger_lightning.optim import AdamW

from . import machine
from .reporting import table

Builder = Callable[[list[nn.Parameter]], Optimizer]
OURS = "Ours, 8 bits"


def _bitsandbytes(weights: list[nn.Parameter]) -> Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(weights)


def _torchao(weights: list[nn.Parameter]) -> Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(weights, bf16_stochastic_round=weights[0].dtype is torch.bfloat16)


# Each has the package that it needs. torchao comes last, since it compiles for each shape.
OPTIMIZERS: dict[str, tuple[str, Builder]] = {
    OURS: ("torch", lambda weights: AdamW(weights, state_bits=8)),
    "Ours, full state": ("torch", AdamW),
    "bitsandbytes, 8 bits": ("bitsandbytes", _bitsandbytes),
    "torchao, 8 bits": ("torchao", _torchao),
}


def _bytes(tensor: Tensor) -> int:
    """A tensor subclass, as torchao's state is, holds its bytes in other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def measure(build: Builder, count: int, shape: Sequence[int], dtype: torch.dtype) -> tuple[float, float]:
    """Returns the median seconds of a step, and the bytes of state for each weight."""
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(shape, dtype=dtype, device=machine.device())) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer, laps = build(weights), []
    for _ in range(3 + 9):
        machine.synchronize()
        start = time.perf_counter()
        optimizer.step()
        machine.synchronize()
        laps.append(time.perf_counter() - start)
    state = {x for own in optimizer.state.values() for x in own.values() if isinstance(x, Tensor)}
    return statistics.median(laps[3:]), sum(map(_bytes, state)) / sum(x.numel() for x in weights)


def rows(count: int, shape: Sequence[int], dtype: torch.dtype) -> Iterator[list[str]]:
    seconds: dict[str, float] = {}
    for name, (package, build) in OPTIMIZERS.items():
        if not find_spec(package):
            yield [name, "not installed", "", ""]
            continue
        try:
            seconds[name], size = measure(build, count, shape, dtype)
        except Exception as error:
            if package == "torch":
                raise
            yield [name, f"failed: {type(error).__name__}: {' '.join(str(error).split())[:120]}", "", ""]
            continue
        yield [name, f"{1e3 * seconds[name]:.2f}", f"{seconds[name] / seconds[OURS]:.2f}", f"{size:.2f}"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=24)
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096), help="of each tensor")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    given = parser.parse_args(argv)
    size = given.tensors * given.shape[0] * given.shape[1]
    print(f"{machine.caption(machine.describe())}\n{size:,} weights in {given.dtype}\n")
    header = ["AdamW", "Step, ms", "Times ours", "Bytes of state a weight"]
    print(table(header, []), flush=True)
    for row in rows(given.tensors, given.shape, getattr(torch, given.dtype)):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
