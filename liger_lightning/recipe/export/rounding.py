"""Narrows weights without bias.

A finetune often moves a weight by less than half the gap between two bf16 values. Rounding to nearest would
put every such weight back where it started.
"""

import zlib

import torch
from torch import Tensor

_CHUNK = 1 << 22


def to_host(value: Tensor, dtype: torch.dtype | None, name: str) -> Tensor:
    """Returns a contiguous copy on the host, in `dtype` if it holds floats. `name` seeds the rounding."""
    if dtype is None or not value.is_floating_point():
        dtype = value.dtype
    if dtype == value.dtype or dtype.itemsize > 2:
        return value.to("cpu", dtype, copy=True).contiguous()
    generator = torch.Generator(value.device).manual_seed(zlib.crc32(name.encode()))
    result = torch.empty(value.shape, dtype=dtype, device="cpu")
    for source, target in zip(value.reshape(-1).split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        target.copy_(_round_stochastically(source.float(), dtype, generator))
    return result


def _round_stochastically(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Returns one of each value's two neighbours in a 16-bit `dtype`, each as likely as it is near."""
    nearest = exact.to(dtype)
    rounded = nearest.float()
    # A float's bits count up with its magnitude, whatever its sign.
    step = (exact.abs() - rounded.abs()).sign().to(torch.int16)
    other = (nearest.view(torch.int16) + step).view(dtype)
    chance = (exact - rounded) / (other.float() - rounded)  # It is NaN where nothing is rounded off.
    draw = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(draw < chance, other, nearest)
