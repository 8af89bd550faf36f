"""Arranges the ranks in a device mesh."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def device_mesh(device: torch.device, shards: int) -> DeviceMesh:
    """Returns a mesh in which each group of `shards` neighbouring ranks holds one copy of the model."""
    ranks = dist.get_world_size()
    if shards == ranks:
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, device.type)
    return init_device_mesh(device.type, (ranks // shards, shards), mesh_dim_names=("replicate", "shard"))
