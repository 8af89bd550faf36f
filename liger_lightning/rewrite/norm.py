"""Recognise and fuse RMSNorm and LayerNorm."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ..ops._norm import RMS_FORMS, Norm, definition, normalize
from . import stand_in
from .patch import is_plain, original, parameter
from .probe import Declined, agrees, observe, sample


@dataclass(frozen=True)
class FusedNorm:
    norm: Norm
    backend: str

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        weight = module.weight
        if kwargs or len(args) != 1 or not (is_plain(args[0]) and is_plain(weight)):
            return original(module, *args, **kwargs)
        if weight.shape != args[0].shape[-1:]:
            return original(module, *args)
        return normalize(args[0], weight, self.bias(module), self.norm, self.backend)

    def bias(self, module: nn.Module) -> torch.Tensor | None:
        return parameter(module, "bias") if self.norm.centered else None


def is_candidate(module: nn.Module) -> bool:
    if module._modules or stand_in.widths(module) or hasattr(module, "num_embeddings"):
        return False
    named = "norm" in type(module).__name__.lower()
    return named or ("weight" in stand_in.own_weights(module) and bool(_epsilons(module)))


def _epsilons(module: nn.Module) -> list[float]:
    return [value for value in module.__dict__.values() if isinstance(value, float) and 0 <= value < 0.1]


def recognise(module: nn.Module, backend: str) -> FusedNorm:
    if "weight" not in stand_in.own_weights(module):
        raise Declined("it has no weight")
    twin = stand_in.with_vectors(module, stand_in.WIDTH)
    # Small values show eps, and large ones show a clamp.
    inputs = [sample(2, 3, stand_in.WIDTH, scale=scale) for scale in (1e-6, 1e-3, 1.0, 1e5)]
    seen = [observe(partial(twin, x), [x, *twin.parameters()]) for x in inputs]
    for form in (*RMS_FORMS, "layer"):
        for eps in _epsilons(module):
            fused = FusedNorm(Norm(form, eps), backend)
            if all(
                agrees(
                    theirs,
                    partial(definition, x, twin.weight, fused.bias(twin), fused.norm),
                    [x, *twin.parameters()],
                )
                for x, theirs in zip(inputs, seen, strict=True)
            ) and _casts_alike(module, fused):
                return fused
    raise Declined("it is not an RMSNorm or LayerNorm that we know")


def _casts_alike(module: nn.Module, fused: FusedNorm) -> bool:
    half, full = torch.bfloat16, torch.float32
    for x_dtype, weight_dtype in ((half, half), (half, full), (full, half)):
        twin = stand_in.with_vectors(module, stand_in.WIDTH).to(weight_dtype)
        x = sample(2, 3, stand_in.WIDTH).to(x_dtype)
        with suppress(Declined):  # A mix of dtypes that the module refuses cannot arise.
            ours = partial(definition, x, twin.weight, fused.bias(twin), fused.norm)
            if not agrees(observe(partial(twin, x)), ours, tolerance=2e-2):
                return False
    return True
