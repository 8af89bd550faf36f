"""This module defines AdamW's 8-bit state in plain PyTorch.

Each block of 64 values, in the order of a flat tensor, has one int32 of scales, and each value has two codes.

The second moment is a float of few digits. Its code counts steps of `2**shift` in fp32's bit pattern, up from
the block's `base`. So a block whose values are alike keeps 7 bits of mantissa, one that spans 2**63 keeps 2,
and a tiny value beside a large one is as exact as that one. Code 0 is zero. Anything smaller than the block
can hold is rounded up, which shortens a step.

The first moment is stored over the root of the second, as 128 plus a multiple of the block's `unit`. That
ratio is the size of Adam's step, so its rounding error is a small part of a step, however small the moments.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FORMAT_VERSION = 1
BLOCK = 64
BYTES_A_WEIGHT = 2 + 4 / BLOCK
KEYS = ("exp_avg_codes", "exp_avg_sq_codes", "scales")
# These are the bit patterns of 2**-125 and 2**127, between which second moments are held.
_LEAST, _MOST = 2 << 23, 254 << 23
_SLICE = 1 << 22


class Packed(NamedTuple):
    """These are both moments of a tensor. The codes have its shape, and all zeros stand for zero moments.

    From the lowest bit up, a block's scales hold the unit's exponent in 8 bits, `shift - 16` in 8, and the
    upper half of `base`.
    """

    mean: Tensor
    square: Tensor
    scales: Tensor

    @classmethod
    def zeros(cls, shape: torch.Size, device: torch.device) -> "Packed":
        mean, square = (torch.zeros(shape, dtype=torch.uint8, device=device) for _ in range(2))
        return cls(mean, square, torch.zeros(-(-shape.numel() // BLOCK), dtype=torch.int32, device=device))

    def slices(self) -> Iterator[tuple[slice, "Packed"]]:
        """Yields flat views of whole blocks, which are short so that fp32 copies of them are small."""
        for start in range(0, self.mean.numel(), _SLICE):
            part = slice(start, start + _SLICE)
            scales = self.scales[start // BLOCK : part.stop // BLOCK]
            yield part, Packed(self.mean.view(-1)[part], self.square.view(-1)[part], scales)


def _blocks(x: Tensor) -> Tensor:
    return F.pad(x.reshape(-1), (0, -x.numel() % BLOCK)).view(-1, BLOCK)


def _unblocked(x: Tensor, like: Tensor) -> Tensor:
    return x.view(-1)[: like.numel()].view(like.shape)


def _as_float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def decode(packed: Packed) -> tuple[Tensor, Tensor]:
    """Returns the first and the second moment in fp32."""
    scales, codes = packed.scales[:, None], _blocks(packed.square).int()
    unit, shift, base = _as_float((scales & 0xFF) << 23), (scales >> 8 & 0xFF) + 16, scales & -0x10000
    square = _as_float(base + (codes << shift))
    mean = (_blocks(packed.mean).float() - 128) * unit * square.sqrt()
    return _unblocked(mean, packed.mean), _unblocked(torch.where(codes == 0, 0, square), packed.mean)


def encode(mean: Tensor, square: Tensor, noise: Tensor | None = None) -> Packed:
    """Rounds both moments at random, by 32 bits of `noise` for each value, or else to the nearest codes.

    The nearest codes to decoded moments stand for the same values, even if those were rounded to bf16.
    """
    bits = _blocks(square.float()).view(torch.int32) & 0x7FFFFFFF
    # Over a second moment that has overflowed and is cut off, the first would make a huge step.
    held, bits = _blocks(mean.float()).masked_fill(bits > _MOST, 0), bits.clamp(max=_MOST)
    high = bits.amax(1, keepdim=True).clamp_(min=_LEAST)
    least = (((high - 1 >> 21) - 253) << 21).clamp_(min=_LEAST)
    low = torch.where(bits == 0, high, bits).amin(1, keepdim=True).maximum(least)
    # The finest steps of which 254 reach from `low` to `high`.
    shift = (((high - low).float().view(torch.int32) >> 23) - 134).clamp_(min=16)
    shift += (high - 1 >> shift) - (low >> shift) > 253
    below = (low >> shift) - 1
    random = None if noise is None else _blocks(noise)
    fraction = 0x8000 if random is None else random & 0xFFFF
    codes = ((bits + (fraction << shift - 16) >> shift) - below).maximum(bits.clamp(max=1))

    ratio = held * _as_float(codes + below << shift).rsqrt()
    most = ratio.abs().amax(1, keepdim=True) * (128 / (127.499 if random is None else 126.9))
    exponent = ((most.view(torch.int32) >> 23 & 0xFF) - 6).clamp_(min=1)
    # Between 256 and 512, a float's bits are a number with 15 binary places.
    fixed = (ratio * _as_float(254 - exponent << 23) + 384).view(torch.int32)
    fraction = 0x4000 if random is None else random * 0x2C1B3C6D >> 17 & 0x7FFF
    mean_codes = fixed + fraction >> 15 & 0xFF
    scales = below << shift | shift - 16 << 8 | exponent
    first, second = (_unblocked(x.to(torch.uint8), mean) for x in (mean_codes, codes))
    return Packed(first, second, scales.view(-1))


def pack(mean: Tensor, square: Tensor, device: torch.device) -> Packed:
    """Returns the nearest codes, on `device`. It never holds the whole of either moment there."""
    packed, moments = Packed.zeros(mean.shape, device), (mean.reshape(-1), square.reshape(-1))
    for part, target in packed.slices():
        for old, new in zip(target, encode(*(x[part].to(device) for x in moments)), strict=True):
            old.copy_(new)
    return packed


def unpack(packed: Packed, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns both moments in bf16, on `device`. `pack` makes the same state of them again."""
    mean, square = (torch.empty(packed.mean.shape, dtype=torch.bfloat16, device=device) for _ in range(2))
    for part, source in packed.slices():
        mean.view(-1)[part], square.view(-1)[part] = decode(source)
    return mean, square
