"""This module keeps fp32 weights' casts from one micro-batch to the next.

Weights can change unseen by the host: through `.data`, a fused optimizer or a graph's replay. So each use
reads them on the device, and writes only what differs from the last use.
"""

from collections.abc import Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from .. import kernels


class Casts(Protocol):
    """It may supply weights' casts that outlast the call."""

    def of(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
        """Returns the weights as one matrix in `dtype`, or None to leave the cast to the caller."""


def key_of(weights: Sequence[Tensor], dtype: torch.dtype) -> Hashable | None:
    """Returns what these weights' cast is stored under, or None if it cannot be kept."""
    if all(type(x) is nn.Parameter and x.dtype == torch.float32 and x.is_contiguous() for x in weights):
        return dtype, weights[0].device, *((x.data_ptr(), x.shape) for x in weights)
    return None


def cast_bytes(weights: Sequence[Tensor], dtype: torch.dtype) -> int:
    return sum(map(Tensor.numel, weights)) * dtype.itemsize


class KeptCast:
    """It holds the casts of sibling weights as one matrix, and hashes of what they were made from."""

    def __init__(self, weights: Sequence[Tensor], dtype: torch.dtype) -> None:
        """Only allocates, so that it can be called during a capture. `forget` must follow."""
        self.sizes = list(map(len, weights))
        self.matrix = weights[0].new_empty((sum(self.sizes), weights[0].shape[1]), dtype=dtype)
        self.hashes = list(map(kernels.recast.empty_hashes, weights))

    def forget(self) -> None:
        for hashes in self.hashes:
            hashes.zero_()

    def refresh(self, weights: Sequence[Tensor]) -> None:
        outs = self.matrix.split_with_sizes(self.sizes) if len(weights) > 1 else (self.matrix,)
        for weight, out, hashes in zip(weights, outs, self.hashes, strict=True):
            kernels.recast.recast(weight, out, hashes)
