"""The local copy that stands for a collective's data. Like NCCL's, it is one kernel for all the tensors."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _repeat_kernel(
    outputs: tl.tensor, inputs: tl.tensor, sizes: tl.tensor, TIMES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    for number in tl.static_range(len(outputs)):
        tiles = (sizes[number] + BLOCK - 1) // BLOCK
        if (tile >= 0) & (tile < tiles):
            _repeat_tile(outputs[number], inputs[number], sizes[number], tile, TIMES, BLOCK)
        tile -= tiles


@triton.jit
def _repeat_tile(
    output: tl.tensor,
    input: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    TIMES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tile * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(input + places, places < size)
    for part in tl.static_range(TIMES):
        tl.store(output + part * tl.cast(size, tl.int64) + places, x, places < size)


def repeat(outputs: Sequence[Tensor], inputs: Sequence[Tensor], times: int) -> None:
    """Fills each output with `times` copies of its input's start. That may be one of its own parts."""
    sizes = tuple(x.numel() // times for x in outputs)
    tiles = sum(-(-size // _BLOCK) for size in sizes)
    _repeat_kernel[(tiles,)](tuple(outputs), tuple(inputs), sizes, times, _BLOCK)
