"""This module holds what every part of a block shares during one call."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import _activation, _convolution, _gated_norm, _norm, _rope
from ..ops._accumulation import WeightProducts
from ..ops._attention import Segments
from ..ops._backend import first_supported, use_triton
from .kept_casts import Casts
from .recompute import Recompute

# An MLP that is run again in backward takes this many tokens at a time, once there are twice as many.
TILE_ROWS = 8192
# Attention grows with the square of the length. From here on, "full" keeps its output, not to run it twice.
LONG = 16384


def keeps_attention(lengths: tuple[int, ...]) -> bool:
    """Returns whether sequences of these lengths make attention too costly to run twice."""
    return sum(length * length for length in lengths) >= LONG * sum(lengths)


class Backends(NamedTuple):
    """These are the back ends of the ops whose choice depends only on the device and the dtype."""

    uses_triton: bool
    norm: _norm.TorchNorm
    activation: _activation.TorchActivation
    rope: _rope.TorchRope
    gated_norm: _gated_norm.TorchGatedNorm
    convolution: _convolution.TorchConvolution


_chosen: dict[tuple[bool, torch.device, torch.dtype], Backends] = {}


def backends_for(x: Tensor, backend: str) -> Backends:
    """Returns each op's first back end that supports x. Small models would wait for a search each time."""
    key = use_triton(backend, x), x.device, x.dtype
    if (backends := _chosen.get(key)) is None:
        backends = _chosen[key] = Backends(
            key[0],
            first_supported(_norm.BACKENDS, x, backend),
            first_supported(_activation.BACKENDS, x, backend),
            first_supported(_rope.BACKENDS, x, backend),
            first_supported(_gated_norm.BACKENDS, x, backend),
            first_supported(_convolution.BACKENDS, x, backend),
        )
    return backends


class BlockContext(NamedTuple):
    """These are the settings of one call of a block, in both of its passes.

    Attributes:
        segments: Where the sequences lie. It may be None if no branch looks across tokens.
        dtype: The dtype of the matrix products, and of all that lies between the residual adds.
        backend: The user's choice, for ops whose back end also depends on shapes.
        key: The seed of dropout's masks. A CUDA graph reads it from the device.
        casts: What may supply the weights' casts, if those outlast the call.
        products: What may take over the products that make the weights' gradients.
        first_row: Where the tile that is being worked on starts.
    """

    segments: Segments | None
    rope: _rope.RopeTables | None
    dtype: torch.dtype
    backend: str
    ops: Backends
    recompute: Recompute
    key: int | Tensor = 0
    casts: Casts | None = None
    products: WeightProducts | None = None
    first_row: int = 0
