"""Uses the private names of torch.distributed and FSDP, and of transformers' initialisation."""

import gc
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .modules import FLAT_PARAMETER


class Store(Protocol):
    """These are the methods of torch's store that we call. torch 2.7's own annotations leave out `check`."""

    def set(self, key: str, value: str) -> None: ...
    def get(self, key: str) -> bytes: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def delete_key(self, key: str) -> bool: ...


def rendezvous_store(prefix: str) -> Store:
    """Returns a store that outlives the process group's connections, and waits for no other rank."""
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())  # type: ignore[return-value]


def checkpointed(layer: nn.Module) -> nn.Module:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(layer)


def flattened_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Size, bool]]:
    """Yields the module, name, whole shape and `requires_grad` of each weight that FSDP1 has flattened."""
    for unit in model.modules():
        flat: Any = getattr(unit, FLAT_PARAMETER, None)
        for index, (name, module, _) in enumerate(getattr(flat, "_param_infos", ())):
            source = flat if flat._params is None else flat._params[index]
            yield module, name, flat._shapes[index], source.requires_grad


def flat_shard_owners() -> Iterator[tuple[Tensor, tuple[dist.ProcessGroup, ...]]]:
    """Yields FSDP1's parameters, each with the group that splits it. None leads to its own handle."""
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    for handle in [x for x in gc.get_objects() if type(x) is FlatParamHandle]:
        for owned in (handle.flat_param, *(handle.flat_param._params or ())):
            yield owned, (handle.process_group,) if handle.uses_sharded_strategy else ()


def gathering_group(module: nn.Module) -> "dist.ProcessGroup | None":
    """Returns the ranks from which a call of this very module gathers weights, under FSDP or ZeRO-3."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, ShardingStrategy

    if isinstance(module, FullyShardedDataParallel):
        return None if module.sharding_strategy is ShardingStrategy.NO_SHARD else module.process_group
    if isinstance(module, FSDPModule):
        unit = module._get_fsdp_state()._fsdp_param_group
        return unit.mesh_info.shard_process_group if unit else None
    return getattr(next(module.parameters(recurse=False), None), "ds_process_group", None)


def has_initialiser(module: nn.Module) -> bool:
    """Returns whether it is a transformers model, which knows its modules' starting values."""
    return hasattr(type(module), "_init_weights")


def forget_initialisation(tensor: Tensor) -> None:
    """Takes off the mark that makes transformers pass over a tensor."""
    vars(tensor).pop("_is_hf_initialized", None)


def initialise(model: Any, module: nn.Module) -> None:
    model._init_weights(module)
