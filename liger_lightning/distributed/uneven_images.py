"""Raises an error where ranks would hang, because only some of them run a tower that gathers its own weights.

`keep_in_step` is for FSDP2 with the tower in the root unit. This is for FSDP1, ZeRO-3 and other wrappings.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from .._compat.distributed import gathering_group
from .._compat.wrappers import unwrapped
from .unused_weights import towers

_MARK = "_liger_compares_images"


def refuse_uneven_images(root: nn.Module, device: torch.device) -> None:
    """Has the ranks of a sharded model compare where they are, as each enters a tower or the text model."""
    if not (dist.is_available() and dist.is_initialized()):
        return
    for wrapper, weights in towers(root).items():
        parts = list(_parts(wrapper, weights))
        groups = {part: _group_of(part) for part, is_tower in parts if is_tower}
        group = next(filter(None, groups.values()), None)
        if group is None or hasattr(wrapper, _MARK):
            continue
        setattr(wrapper, _MARK, True)
        stops = [part for part, is_tower in parts if not is_tower or groups[part]]
        names = [type(unwrapped(part)).__name__ for part in stops]
        for number, part in enumerate(stops):
            part.register_forward_pre_hook(partial(_compare, group, device, names, number), prepend=True)


def _parts(module: nn.Module, tower: set[nn.Parameter]) -> Iterator[tuple[nn.Module, bool]]:
    """Yields the outermost modules that are a tower or a text model, each with whether it is a tower."""
    for child in module.children():
        own = set(child.parameters())
        if not own.isdisjoint(tower) and not own <= tower:
            yield from _parts(child, tower)
        elif own and (own <= tower or hasattr(type(unwrapped(child)), "get_input_embeddings")):
            yield child, own <= tower


def _group_of(tower: nn.Module) -> "dist.ProcessGroup | None":
    return next((x for x in map(gathering_group, tower.modules()) if x and x.size() > 1), None)


def _compare(
    group: "dist.ProcessGroup", device: torch.device, names: list[str], number: int, *_: object
) -> None:
    bounds = torch.tensor([number, -number], device=device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    last, first = bounds.abs().tolist()
    if first != last:
        raise RuntimeError(
            f"Some ranks are about to run {names[first]} and others {names[last]}, as when only some have "
            "images. They would gather different weights, and hang. Give images to all ranks or to none, or "
            "shard with FSDP2 through fsdp_strategy, distributed.shard or Composer's FSDP2Config."
        )
