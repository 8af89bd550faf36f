"""What every step of one block's call shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops._attention import Segments
from ..ops._rope import RopeTables
from .recompute import Recompute
from .steps import KernelSteps

# An MLP that is run again in backward takes this many tokens at a time, once there are twice as many.
TILE_ROWS = 8192
# Attention grows with the square of the length. From here on, "full" keeps its output, not to run it twice.
LONG = 16384


def keeps_attention(lengths: tuple[int, ...]) -> bool:
    return sum(length * length for length in lengths) >= LONG * sum(lengths)


class BlockContext(NamedTuple):
    segments: Segments | None  # None where no branch crosses tokens.
    rope: RopeTables | None
    dtype: torch.dtype  # Of the matrix products, and of all between the residual adds.
    backend: str
    steps: type[KernelSteps]
    recompute: Recompute
    key: int | Tensor = 0  # Of dropout's masks. A CUDA graph reads it from the device.
    first_row: int = 0  # Of the tile that is being worked on.
