"""Gives values to weights that were built without any."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.distributed import forget_initialisation, has_initialiser, initialise
from .._compat.wrappers import local_part


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's parameters and buffers, without its children's."""
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)])


def placeholder(like: Tensor) -> Tensor:
    """Returns NaNs that take no memory, in place of a weight that each rank fills after sharding."""
    return torch.full((), math.nan, dtype=like.dtype, device="cpu").expand(like.shape)


def is_placeholder(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.numel() > 1 and not any(tensor.stride())


class MetaInit:
    """Gives the modules of a model that was built on the meta device the values that it would have had."""

    def __init__(self, root: nn.Module) -> None:
        # `modules` visits parents first, so the innermost model has the last word.
        models = [module for module in root.modules() if has_initialiser(module)]
        self.owners: dict[nn.Module, nn.Module] = {
            part: model for model in models for part in model.modules()
        }
        places = defaultdict(list)
        for module in root.modules():
            for name, tensor in own_tensors(module).items():
                places[id(tensor)].append((module, name))
        self.ties = {place: tied for tied in places.values() for place in tied}

    def materialize(self, module: nn.Module, device: torch.device) -> None:
        """Allocates and fills the module's own tensors, and keeps their ties."""
        on_meta = {name: x for name, x in own_tensors(module).items() if x.is_meta}
        if not on_meta:
            return
        kept = {name: x.detach().clone() for name, x in own_tensors(module).items() if not x.is_meta}
        for name, old in on_meta.items():
            new = torch.empty_like(old, device=device)
            new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            for holder, attribute in self.ties[module, name]:
                setattr(holder, attribute, new)
        self(module)
        for name, value in kept.items():
            getattr(module, name).detach().copy_(value)

    @torch.no_grad()
    def __call__(self, module: Any) -> None:
        """Fills the module's own tensors, which are allocated. None is left with whatever memory held."""
        for tensor in own_tensors(module).values():
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)
            forget_initialisation(tensor)
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
        if module in self.owners:
            initialise(self.owners[module], module)
        if _unfilled(module) and not list(module.parameters(recurse=False)) and hasattr(module, "config"):
            # Before transformers 5, only its constructor works out a rotary embedding's frequencies.
            with torch.device("cpu"):
                for name, buffer in type(module)(module.config).named_buffers(recurse=False):
                    getattr(module, name).copy_(buffer)
            if hasattr(module, "original_inv_freq"):
                module.original_inv_freq = module.inv_freq.clone()
        if names := _unfilled(module):
            raise ValueError(
                f"{type(module).__name__}.{names[0]} is on the meta device, and nothing initialises it. Give "
                "the module a reset_parameters method, or build the model with real weights on rank 0."
            )


def _unfilled(module: nn.Module) -> list[str]:
    own = own_tensors(module).items()
    return [name for name, x in own if local_part(x).isnan().any()]
