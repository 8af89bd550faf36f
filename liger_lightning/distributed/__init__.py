"""This private package holds what training on several ranks needs under any trainer."""

from .fsdp import STRATEGIES, checkpoint_layers, fix_gloo_reduce_avg, shard, shard_flat
from .layers import layer_lists, units
from .mesh import device_mesh
from .meta_init import MetaInit, placeholder
from .sampler import BalancedBatchSampler
from .unused_weights import should_find_unused, tower_weights

__all__ = [
    "STRATEGIES",
    "BalancedBatchSampler",
    "MetaInit",
    "checkpoint_layers",
    "device_mesh",
    "fix_gloo_reduce_avg",
    "layer_lists",
    "placeholder",
    "shard",
    "shard_flat",
    "should_find_unused",
    "tower_weights",
    "units",
]
