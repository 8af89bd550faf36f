"""This module defines AdamW in plain PyTorch, one tensor at a time. It never waits for a device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._eight_bit import Packed, decode, encode

# param, grad, exp_avg, exp_avg_sq, step, and the seed of the parameter's rounding noise.
Slot = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _mix(x: Tensor) -> Tensor:
    """Applies the kernel's hash to int32, whose shifts need a mask to act as unsigned ones."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)


def rounding_noise(like: Tensor, step: Tensor, seed: int) -> Tensor:
    """Returns 32 random bits for each element, which depend only on its place, the step and the seed."""
    index = torch.arange(like.numel(), device=like.device).int().view(like.shape)
    return _mix(index + _mix(_mix(step.int()) + seed))


def round_to_bf16(x: Tensor, noise: Tensor) -> Tensor:
    """Returns a bf16 neighbour of `x`, each as likely as it is near. `noise` holds 16 random bits, lowest."""
    rounded = (x.view(torch.int32) + (noise & 0xFFFF)) & -0x10000
    return torch.where(x.isnan(), x, rounded.view(torch.float32))


def _round_to_fp16(x: Tensor, noise: Tensor) -> Tensor:
    """Does the same for fp16, whose values are evenly spaced below 2**-14. It takes 12 bits of `noise`."""
    exponent = (x.view(torch.int32) >> 23 & 0xFF).clamp_min_(113)
    spacing = (exponent - 10 << 23).view(torch.float32)
    return (x / spacing + ((noise & 0xFFF).float() + 0.5) / 4096).floor_().mul_(spacing)


class Plain:
    """This has the interface of the kernel's `Table`, for any device, dtype and layout.

    Where `scales` has a tensor for each slot, the slots' moments are 8-bit codes.
    """

    def __init__(self, slots: Sequence[Slot], scales: Sequence[Tensor] = ()) -> None:
        self.slots, self.scales = slots, scales

    def squares_of_each(self) -> list[Tensor]:
        # On a CPU, `vector_norm` adds one value after another and is percents off on large tensors.
        grads = (slot[1] for slot in self.slots)
        return [grad.to(_wide(grad.dtype)).square().sum()[None] for grad in grads]

    def sum_squares(self) -> Tensor:
        return torch.cat(self.squares_of_each()).sum()

    def update(
        self,
        scale: Tensor | None,
        unscale: Tensor | None,
        skip: Tensor | None,
        lr: float,
        shrink: float,
        beta1: float,
        beta2: float,
        eps: float,
    ) -> None:
        if skip is not None and skip.is_cpu:  # Reading it waits for nothing here, and spares three copies.
            if skip.item():
                return
            skip = None
        if skip is not None and unscale is not None:
            unscale = torch.where(skip == 0, unscale, 1)
        log_beta1, log_beta2 = (math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
        for number, (param, given, exp_avg, exp_avg_sq, step, seed) in enumerate(self.slots):
            stored, dtype = (exp_avg, exp_avg_sq, *self.scales[number : number + 1]), _wide(param.dtype)
            moments: Sequence[Tensor] = decode(Packed(*stored)) if self.scales else stored
            weight, mean, square = (x.to(dtype, copy=skip is not None) for x in (param, *moments))
            grad = given.to(dtype) if scale is None else given.to(dtype) * scale
            count = step.to(dtype) + 1
            mean.lerp_(grad, 1 - beta1)
            square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            divisor = (square / -torch.expm1(count * log_beta2)).sqrt_().add_(eps)
            divisor.mul_(-torch.expm1(count * log_beta1))
            if shrink:
                weight.mul_(1 - shrink)
            weight.addcdiv_(mean, divisor, value=-lr)
            moments = mean, square
            if self.scales or param.dtype is not dtype:
                noise = rounding_noise(param, count, seed)
                if self.scales:
                    moments = encode(mean, square, noise)
                elif param.dtype == torch.bfloat16:
                    moments = round_to_bf16(mean, noise), round_to_bf16(square, noise)
                if param.dtype == torch.bfloat16:
                    weight = round_to_bf16(weight, noise >> 16)
                elif param.dtype == torch.float16:
                    weight = _round_to_fp16(weight, noise >> 20)
            if unscale is not None:
                given.copy_(given.to(_wide(given.dtype)) * unscale)
            for old, new in zip((param, *stored, step), (weight, *moments, count), strict=True):
                if new is not old:
                    old.copy_(new if skip is None else torch.where(skip == 0, new, old))
