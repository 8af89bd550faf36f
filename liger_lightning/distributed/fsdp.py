"""Applies FSDP and activation checkpointing to a model's layers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat.distributed import checkpointed
from .layers import layer_lists, units
from .meta_init import MetaInit, is_placeholder, own_tensors

STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD")


def shard(
    root: nn.Module, mesh: DeviceMesh, device: torch.device, *, reshard: bool = True, **options: Any
) -> None:
    """Applies FSDP2, with `fully_shard`'s options. Every rank gets rank 0's weights, buffers and ties.

    Other ranks may hold the model on the meta device, and so may rank 0, for random weights. The device holds
    one whole unit at a time.
    """
    from torch.distributed.fsdp import fully_shard

    layers = units(root)
    for unit in _filled_from_rank_zero(root, layers, device):
        # The root's weights are the first that the backward pass needs.
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard and unit is not root, **options)
    fix_gloo_reduce_avg(root, mesh)


def shard_flat(
    root: nn.Module, mesh: DeviceMesh, device: torch.device, *, reshard: bool, **options: Any
) -> nn.Module:
    """Does what `shard` does with FSDP1 and its options, and returns the wrapped root."""
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    kind = "FULL_SHARD" if reshard else "SHARD_GRAD_OP"
    if mesh.ndim == 2:
        kind, options = "HYBRID_SHARD", options | {"device_mesh": mesh}
    options |= {"sharding_strategy": ShardingStrategy[kind], "device_id": device, "use_orig_params": True}
    places = {layer: (members, at) for members in layer_lists(root) for at, layer in enumerate(members)}
    for unit in _filled_from_rank_zero(root, units(root), device):
        wrapped = FullyShardedDataParallel(unit, **options)
        if unit is not root:
            members, at = places[unit]
            members[at] = wrapped
    return wrapped


class _TensorInfo(NamedTuple):
    """This is what rank 0 tells the other ranks of one tensor."""

    shape: torch.Size
    dtype: torch.dtype
    trains: bool | None  # It is None for a tensor that is no parameter.
    is_filled_later: bool
    places: list[tuple[str, str]]  # Each is a module's path and an attribute. Tied weights have several.


def _filled_from_rank_zero(
    root: nn.Module, layers: list[nn.Module], device: torch.device
) -> Iterator[nn.Module]:
    """Yields each layer and then the root, once it holds rank 0's values on the device."""
    init, is_source = MetaInit(root), dist.get_rank() == 0
    paths = {module: path for path, module in root.named_modules()}
    waiting = dict.fromkeys(paths)
    for unit in (*layers, root):
        modules = [module for module in unit.modules() if module in waiting]
        found: dict[int, _TensorInfo] = {}
        for module in modules:
            del waiting[module]
            if is_source:
                init.materialize(module, device)
        for module in modules if is_source else ():
            # Before transformers 5, long RoPE keeps its first frequencies in a plain attribute.
            plain = {name: x for name, x in vars(module).items() if isinstance(x, Tensor) and not x.is_meta}
            for name, x in (own_tensors(module) | plain).items():
                trains = x.requires_grad if isinstance(x, nn.Parameter) else None
                described = _TensorInfo(x.shape, x.dtype, trains, is_placeholder(x), [])
                found.setdefault(id(x), described).places.append((paths[module], name))
        manifest = [list(found.values())]
        dist.broadcast_object_list(manifest)
        for shape, dtype, trains, is_filled_later, places in manifest[0]:
            holders = [(root.get_submodule(path), name) for path, name in places]
            value: Tensor = torch.empty(shape, dtype=dtype, device=device)
            if not is_filled_later:
                dist.broadcast(value.copy_(getattr(*holders[0]).detach()) if is_source else value, 0)
            value = value if trains is None else nn.Parameter(value, trains)
            for holder, name in holders:
                setattr(holder, name, value)
        yield unit


def fix_gloo_reduce_avg(root: nn.Module, mesh: DeviceMesh) -> None:
    """Averages FSDP2's gradients on torch 2.7, where gloo's averaging reduce-scatter returns the sum."""
    group = mesh.get_group(mesh.ndim - 1)
    if dist.get_backend(group) != "gloo" or torch.__version__ >= "2.8":
        return

    def divide(gradients: Tensor) -> None:
        if gradients.dtype != torch.float16:  # FSDP2 divides those itself.
            gradients.div_(group.size())

    for module in root.modules():
        if hasattr(type(module), "set_all_reduce_hook"):
            module.set_all_reduce_hook(divide)  # type: ignore[operator]


def checkpoint_layers(root: nn.Module) -> None:
    """Makes each layer run again in the backward pass. Names in the state dict stay as they are."""
    for members in layer_lists(root):
        for number, layer in enumerate(members):
            members[number] = checkpointed(layer)
