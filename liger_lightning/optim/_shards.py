"""This module holds what the optimizer must know of parameters that are spread over ranks."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.distributed import flat_shard_owners
from .._compat.modules import is_flattened
from .._compat.wrappers import local_part

# These are the process groups over which a tensor is split.
Shards = tuple["dist.ProcessGroup", ...]


def dtensor_types() -> tuple[type, ...]:
    """Returns DTensor, if one can exist yet. Importing it takes a second."""
    module = sys.modules.get("torch.distributed.tensor")
    return (module.DTensor,) if module else ()


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_sharded(param: Tensor) -> bool:
    return isinstance(param, dtensor_types()) or is_flattened(param)


def shard_groups(param: Any, grad: Any) -> Shards:
    """Returns the process groups over which a DTensor is split."""
    if grad.placements != param.placements or any(place.is_partial() for place in param.placements):
        raise RuntimeError(
            f"AdamW got a DTensor placed as {param.placements}, and its gradient as {grad.placements}. "
            "Call `param.grad = param.grad.redistribute(placements=param.placements)` before the step."
        )
    mesh = param.device_mesh
    return tuple(
        mesh.get_group(dim) for dim, place in enumerate(param.placements) if not place.is_replicate()
    )


def flat_shard_groups(param: Tensor) -> Shards:
    """Does the same for a plain tensor: one group where FSDP1 has split it, and otherwise none."""
    if not is_flattened(param):
        return ()
    if "_liger_groups" not in vars(param):
        for owned, groups in flat_shard_owners():  # A slow search, so all are marked at once.
            vars(owned)["_liger_groups"] = groups
    if "_liger_groups" not in vars(param):
        raise RuntimeError(
            "AdamW(max_grad_norm=...) got a parameter of FSDP1's, and cannot tell which ranks hold the rest. "
            "Build the optimizer from the wrapped model's parameters."
        )
    return vars(param)["_liger_groups"]


def _sum_over(group: "dist.ProcessGroup", value: Tensor) -> Tensor:
    # Offloaded gradients are on the host, which NCCL cannot read.
    total = value.cuda() if value.is_cpu and dist.get_backend(group) == "nccl" else value
    dist.all_reduce(total, group=group)
    return total.to(value.device)


def norm_over_ranks(params: list[Tensor], squares: Iterable[tuple[Shards, Tensor]]) -> Tensor:
    """Returns the norm from sums of squares, each with the groups that split it. A replica counts once."""
    device = params[0].device
    # Under FSDP1 a rank may hold no piece of any gradient. It must still join each sum, in the same order.
    sums = {
        shards: torch.zeros((), device=device)
        for shards in dict.fromkeys(map(flat_shard_groups, params if has_ranks() else ()))
        if shards
    }
    for shards, part in squares:
        sums[shards] = sums[shards] + part.to(device) if shards in sums else part.to(device)
    totals = []
    for shards, total in sums.items():
        for group in shards:
            total = _sum_over(group, total)
        totals.append(total)
    return sum(totals[1:], totals[0]).sqrt() if totals else torch.zeros((), device=device)


@torch.no_grad()
def gradient_norm(params: list[Tensor]) -> Tensor:
    """Returns the norm of all gradients, for optimizers that have no kernel of their own for it."""

    def squares(param: Tensor) -> tuple[Shards, Tensor]:
        shards = (
            shard_groups(param, param.grad)
            if isinstance(param, dtensor_types())
            else flat_shard_groups(param)
        )
        grad = local_part(param.grad)
        # On a CPU, `vector_norm` adds one value after another and is percents off on large tensors.
        return shards, grad.float().square().sum() if grad.is_cpu else grad.norm(dtype=torch.float32).square()

    return norm_over_ranks(params, (squares(param) for param in params if param.grad is not None))


def refuse_hidden_shards(params: list[Tensor]) -> None:
    """Stops where a parameter is a shard that does not say which ranks hold the rest."""
    if not has_ranks() or dist.get_world_size() == 1:
        return
    if not all(isinstance(param, nn.Parameter) for param in params):
        raise RuntimeError(
            "AdamW(max_grad_norm=...) got a tensor that is no nn.Parameter in a job of several ranks. "
            "It may be a shard, as in DeepSpeed's ZeRO. Leave max_grad_norm out; let the framework clip."
        )
