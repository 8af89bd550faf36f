"""Training on several ranks, under any trainer or none."""

# Only the names in `__all__` are public.
from .footprint import Precision as Precision
from .fsdp import applied_to as applied_to
from .fsdp import apply_plan as apply_plan
from .fsdp import checkpoint_layers as checkpoint_layers
from .fsdp import fix_gloo_reduce_avg as fix_gloo_reduce_avg
from .fsdp import shard_flat as shard_flat
from .layers import layer_lists as layer_lists
from .layers import text_units as text_units
from .layers import units as units
from .mesh import device_mesh as device_mesh
from .meta_init import MetaInit as MetaInit
from .meta_init import placeholder as placeholder
from .plan import STRATEGIES as STRATEGIES
from .plan import ShardingPlan
from .sampler import BalancedBatchSampler
from .sharding import accumulating, plan_of, shard
from .sharding import expect_backward as expect_backward
from .towers import keep_in_step as keep_in_step
from .uneven_images import refuse_uneven_images as refuse_uneven_images
from .unused_weights import should_find_unused as should_find_unused
from .unused_weights import tower_weights as tower_weights
from .zero import gather_by_layer

__all__ = ["BalancedBatchSampler", "ShardingPlan", "accumulating", "gather_by_layer", "plan_of", "shard"]
