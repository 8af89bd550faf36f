"""Arranges the ranks in a device mesh."""

from typing import Any

import torch
import torch.distributed as dist


def device_mesh(device: torch.device, shards: int) -> Any:
    """Groups of `shards` neighbouring ranks each hold one copy of the model."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    ranks = dist.get_world_size()
    if shards == ranks:
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, device.type)
    return init_device_mesh(device.type, (ranks // shards, shards), mesh_dim_names=("replicate", "shard"))
