"""What the optimizer must know of parameters that are spread over ranks."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


def dtensor_types() -> tuple[type, ...]:
    """DTensor, if one can exist yet. Importing it takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def local_part(x: Any) -> Tensor:
    return x.to_local()


def shard_groups(param: Any, grad: Any) -> tuple[Any, ...]:
    """The process groups over which a DTensor is split."""
    if grad.placements != param.placements or any(place.is_partial() for place in param.placements):
        raise RuntimeError(
            f"AdamW got a DTensor placed as {param.placements}, and its gradient as {grad.placements}. "
            "Call `param.grad = param.grad.redistribute(placements=param.placements)` before the step."
        )
    mesh = param.device_mesh
    return tuple(
        mesh.get_group(dim) for dim, place in enumerate(param.placements) if not place.is_replicate()
    )


def refuse_hidden_shards(params: list[Tensor]) -> None:
    """Stop where a parameter is a shard that does not say which ranks hold the rest."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    for param in params:
        if getattr(param, "_fsdp_flattened", False):
            raise RuntimeError(
                "AdamW(max_grad_norm=...) would see only this rank's share of FSDP1's gradients. Leave "
                "max_grad_norm out and call the FSDP model's clip_grad_norm_, or use FSDP2 (fully_shard)."
            )
        if not isinstance(param, nn.Parameter):
            raise RuntimeError(
                "AdamW(max_grad_norm=...) got a tensor that is no nn.Parameter in a job of several ranks. "
                "It may be a shard, as in DeepSpeed's ZeRO. Leave max_grad_norm out; let the framework clip."
            )
