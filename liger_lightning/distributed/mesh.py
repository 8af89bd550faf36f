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


def sequence_mesh(device: torch.device, size: int) -> DeviceMesh:
    """Returns a mesh in which `size` neighbouring ranks, along "sequence", share each row.

    Weights know nothing of it: they are sharded, and their gradients averaged, over all ranks.
    """
    shape = (dist.get_world_size() // size, size)
    return init_device_mesh(device.type, shape, mesh_dim_names=("data", "sequence"))
