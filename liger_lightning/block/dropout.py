"""Dropout before LoRA's A takes a key from torch's generator, so any pass can draw its masks again."""

from typing import Protocol

import torch
from torch import Tensor

from .. import kernels
from ..ops._backend import triton_multiplies
from ..ops._precision import product
from .context import TILE_ROWS, BlockContext

# A probability is rounded to a whole number of these.
CHANCES = 2**16


def draw_key(device: torch.device) -> int:
    """Returns 62 bits from the generator that peft's dropout would use, with no wait for the device."""
    if device.type != "cuda":
        return int(torch.randint(2**62, (), device="cpu"))
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset(offset := generator.get_offset() + 4)
    return (generator.initial_seed() * 0x9E3779B97F4A7C15 + offset * 0xD1B54A32D192ED03) % 2**64 >> 2


def halves(key: int) -> tuple[int, int]:
    """Returns a key as two values of int32."""
    return key % 2**31, key >> 31


class Masked(Protocol):
    """These are the three products of adapters' A matrices with an input that dropout has masked."""

    def product(self, x: Tensor, scale: float) -> Tensor: ...
    def input_grad(self, dinner: Tensor) -> Tensor: ...
    def weight_grad(self, x: Tensor, dinner: Tensor, dtype: torch.dtype) -> Tensor: ...


class TorchMasked:
    """Runs the kernels' three products in PyTorch. Each tile of rows has a generator of its own."""

    def __init__(
        self, a: Tensor, adapters: int, dropped: int, where: tuple[int, int | Tensor, int | None, int]
    ) -> None:
        self.matrices, self.dropped, self.where = a.chunk(adapters), dropped, where

    def _dropped(self, x: Tensor, adapter: int) -> Tensor:
        first_row, key, more_key, stream = self.where
        chances = torch.empty(x.shape, dtype=torch.int32, device=x.device)
        for number, tile in enumerate(chances.split(TILE_ROWS), first_row // TILE_ROWS):
            seed = hash((key, more_key, stream + adapter, number)) % 2**63
            tile.random_(CHANCES, generator=torch.Generator(x.device).manual_seed(seed))
        return x.masked_fill(chances < self.dropped, 0)

    def product(self, x: Tensor, scale: float) -> Tensor:
        return torch.cat([self._dropped(x, n) @ a.T for n, a in enumerate(self.matrices)], 1).mul_(scale)

    def input_grad(self, dinner: Tensor) -> Tensor:
        parts = zip(dinner.chunk(len(self.matrices), 1), self.matrices, strict=True)
        first, *others = (self._dropped(grad @ a, n) for n, (grad, a) in enumerate(parts))
        return sum(others, first)

    def weight_grad(self, x: Tensor, dinner: Tensor, dtype: torch.dtype) -> Tensor:
        grads = enumerate(dinner.chunk(len(self.matrices), 1))
        return torch.cat([product(grad.T, self._dropped(x, n), dtype) for n, grad in grads])


def masked(context: BlockContext, a: Tensor, adapters: int, dropped: int, stream: int) -> Masked:
    on_kernels = context.ops.uses_triton and triton_multiplies(a.device)
    key, more_key = (context.key, None) if isinstance(context.key, Tensor) else halves(context.key)
    kind = kernels.dropout.Masked if on_kernels else TorchMasked
    return kind(a, adapters, dropped, (context.first_row, key, more_key, stream))
