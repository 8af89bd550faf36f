"""This module recognises and fuses RMSNorm and LayerNorm."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..._compat.modules import children_of
from ...block.norm import BlockNorm
from ...ops._norm import RMS_FORMS, Norm, no_weight, normalize
from ..core.declined import Declined
from ..core.hooks import can_bypass
from ..core.patch import is_plain, parameter
from ..probing import stand_in
from ..probing.probe import agrees, observe, observe_module, sample
from .leaf import LeafForm, LeafKind, probed_once

_FP32_EPS = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class FusedNorm(LeafForm):
    """It runs an RMSNorm or a LayerNorm."""

    norm: Norm
    weighted: bool = True
    is_tokenwise = True

    def __call__(self, module: nn.Module, backend: str, /, *args: object, **kwargs: object) -> object:
        if kwargs or len(args) != 1 or not (is_plain(args[0]) and args[0].ndim):
            return NotImplemented
        weight = parameter(module, "weight") if self.weighted else no_weight(args[0])
        if not is_plain(weight) or weight.shape != args[0].shape[-1:]:
            return NotImplemented
        if self._has_the_wrong_eps(args[0]):
            return NotImplemented
        return normalize(args[0], weight, self.bias(module), self.norm, backend)

    def in_block(self, module: nn.Module) -> BlockNorm | None:
        """Returns the norm for the block, or None if the module must be called."""
        weight = parameter(module, "weight")
        usable = (
            (is_plain(weight) if self.weighted else weight is None)
            and can_bypass(module)
            and not children_of(module)
            and not self._has_the_wrong_eps(weight)
        )
        return BlockNorm(self.norm, weight, self.bias(module)) if usable else None

    def _has_the_wrong_eps(self, x: Tensor | None) -> bool:
        return self.norm.eps == _FP32_EPS and (x is None or x.dtype == torch.float64)

    def bias(self, module: nn.Module) -> torch.Tensor | None:
        return parameter(module, "bias") if self.norm.centered else None


def is_candidate(module: nn.Module) -> bool:
    if children_of(module) or stand_in.widths(module) or hasattr(module, "num_embeddings"):
        return False
    named = "norm" in type(module).__name__.lower()
    return named or ("weight" in stand_in.own_weights(module) and bool(epsilons(module)))


def epsilons(module: nn.Module) -> list[float]:
    return [value for value in module.__dict__.values() if isinstance(value, float) and 0 <= value < 0.1]


def recognise(module: nn.Module) -> FusedNorm:
    weighted = "weight" in stand_in.own_weights(module)
    if isinstance(shape := getattr(module, "normalized_shape", ()), tuple) and len(shape) > 1:
        raise Declined("it normalises over several dimensions")
    stand_in.require_only(module, ("weight", "bias"))
    twin = stand_in.with_vectors(module, stand_in.WIDTH)
    # Small values show eps, and large ones show a clamp.
    inputs = [sample(2, 3, stand_in.WIDTH, scale=scale) for scale in (1e-6, 1e-3, 1.0, 1e5)]
    seen = [observe_module(twin, [x], [x, *twin.parameters()]) for x in inputs]
    for form in (*RMS_FORMS, "layer"):
        # Some have it in their code, and torch's own RMSNorm takes that of the dtype in which it computes.
        for eps in epsilons(module) or (1e-5, 1e-6, _FP32_EPS):
            fused = FusedNorm(Norm(form, eps), weighted)
            if all(
                agrees(theirs, partial(fused, twin, "torch", x), [x, *twin.parameters()])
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
            if not agrees(observe(partial(twin, x)), partial(fused, twin, "torch", x), tolerance=2e-2):
                return False
    return True


KIND = LeafKind("norm", is_candidate, probed_once(recognise))
