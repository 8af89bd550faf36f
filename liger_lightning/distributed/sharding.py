"""Plans a model's sharding and applies it: the entry for plain loops and Fabric."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .._compat.modules import is_fsdp_unit
from ..block.recompute import Recompute
from .footprint import Precision
from .fsdp import applied_to, apply_plan
from .layers import layer_lists
from .mesh import device_mesh
from .plan import STRATEGIES, ShardingPlan, choose_plan
from .workload import usable_memory, workload_of

Model = TypeVar("Model", bound=nn.Module)
_LEAST_MEMORY = 1000  # Less than this was meant as GiB, or as a share of the card.


def shard(
    model: Model,
    mesh: DeviceMesh | None = None,
    sharding_strategy: str | ShardingPlan = "AUTO",
    *,
    dtype: torch.dtype | None = None,
    tokens: int | None = None,
    recompute: str = "cheap",
    accumulates: bool = True,
    memory: float | None = None,
    ranks_per_node: int | None = None,
) -> Model:
    """Spreads `model` over all ranks, in place, and returns it. Build the optimizer afterwards.

    Every rank gets rank 0's plan and weights, so the others may build the model on the meta device.

    Args:
        model: A Hugging Face model, or a module that holds one.
        mesh: Spans all ranks. Whatever is sharded is sharded over its last axis.
        sharding_strategy: "AUTO" for the least sharding that fits, "FULL_SHARD", "SHARD_GRAD_OP",
            "HYBRID_SHARD", or a `ShardingPlan`.
        dtype: The dtype of the loop's autocast. Weights are gathered in it, and gradients summed in fp32.
        tokens: The most tokens in a microbatch. Without it, half of `memory` is left for activations.
        recompute: The rewrite's option of that name, or "full" under activation checkpointing.
        accumulates: Whether a step may have several microbatches.
        memory: The bytes that each rank may fill. The default is 85% of the smallest card.
        ranks_per_node: The default is LOCAL_WORLD_SIZE, or else all ranks.
    """
    if not dist.is_initialized():
        raise RuntimeError("shard needs a process group. Call torch.distributed.init_process_group first.")
    if applied_to(model) or any(map(is_fsdp_unit, model.modules())):
        raise ValueError("shard got a model that is already sharded. Build a new one.")
    if not layer_lists(model):
        raise ValueError(f"shard found no Hugging Face model with layers in the {type(model).__name__}.")
    if dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"dtype={dtype!r} is unknown. Use torch.bfloat16, torch.float16 or None.")
    if recompute not in (levels := [level.value for level in Recompute]):
        raise ValueError(f"recompute={recompute!r} is unknown. Use one of {', '.join(levels)}.")
    ranks = dist.get_world_size()
    device, precision = _device_of(model, mesh), Precision(dtype, dtype and torch.float32)
    if mesh is not None and "sequence" in (mesh.mesh_dim_names or ()):
        mesh = None  # Ranks that share a row share the weights as any others do.
    if mesh is not None and (mesh.size() != ranks or mesh.ndim > 2 or mesh.size(-1) == 1 < ranks):
        raise ValueError(
            f"shard needs a mesh of all {ranks} ranks, with one or two axes and several ranks on the last. "
            f"It got one of shape {mesh.shape}. Under Fabric, pass mesh['data_parallel']."
        )
    if mesh is None:
        most, node_ranks = ranks, ranks_per_node or int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    else:
        most = node_ranks = mesh.size(-1)
    plan = agreed_plan(
        model,
        sharding_strategy,
        device,
        precision,
        most,
        node_ranks,
        tokens=tokens,
        recompute=Recompute(recompute),
        accumulates=accumulates,
        memory=memory,
    )
    if mesh is not None and plan.shards not in (1, most):
        raise ValueError(f"The plan has {plan.shards} shards, and the mesh's last axis {most} ranks.")
    if mesh is None and plan.shards > 1:
        mesh = device_mesh(device, plan.shards)
    apply_plan(model, plan, mesh, device, precision)
    return model


def agreed_plan(
    model: nn.Module,
    strategy: str | ShardingPlan,
    device: torch.device,
    precision: Precision,
    ranks: int,
    node_ranks: int,
    *,
    tokens: int | None,
    recompute: Recompute,
    accumulates: bool,
    memory: float | None,
) -> ShardingPlan:
    """Returns rank 0's plan on every rank."""
    if not (isinstance(strategy, ShardingPlan) or strategy in STRATEGIES):
        raise ValueError(f"sharding_strategy={strategy!r} is unknown. Use one of {', '.join(STRATEGIES)}.")
    if tokens is not None and not tokens > 0:
        raise ValueError(f"tokens={tokens!r} must be positive.")
    if memory is not None and not memory >= _LEAST_MEMORY:
        raise ValueError(f"memory={memory!r} is in bytes. For 40 GiB, pass 40 * 2**30.")
    if node_ranks < 1 or ranks % node_ranks:
        raise ValueError(f"ranks_per_node={node_ranks!r} must divide the {ranks} ranks.")
    if isinstance(strategy, ShardingPlan):
        plans = [strategy]
    else:
        least = torch.tensor(float(memory or usable_memory(device, model)), device=device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        # Without a count of tokens, the plan counts no activations.
        room = least.item() if tokens else least.item() / 2
        work = workload_of(model, precision, tokens or 0, recompute, accumulates)
        plans = [choose_plan(strategy, work, room, ranks, node_ranks)]
    dist.broadcast_object_list(plans)
    if dist.get_world_size() % plans[0].shards:
        raise ValueError(f"{plans[0].shards} shards do not divide {dist.get_world_size()} ranks evenly.")
    return plans[0]


def _device_of(model: nn.Module, mesh: DeviceMesh | None) -> torch.device:
    """Returns this rank's device. Rank 0 says of which kind, since the others' weights may be on none."""
    if mesh is not None:
        is_cuda = [mesh.device_type == "cuda"]
    else:
        uses_nccl = torch.cuda.is_available() and "nccl" in dist.get_backend()
        is_cuda = [uses_nccl or any(weight.is_cuda for weight in model.parameters())]
        dist.broadcast_object_list(is_cuda)
    return torch.device("cuda", torch.cuda.current_device()) if is_cuda[0] else torch.device("cpu")


def plan_of(model: nn.Module) -> ShardingPlan:
    """Returns the plan by which `model` was sharded."""
    if (applied := applied_to(model)) is None:
        raise ValueError(f"This {type(model).__name__} is not the model that was sharded.")
    return applied.plan


@contextmanager
def accumulating(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Goes round the forward and backward passes of each microbatch but a step's last.

    It leaves out the sums over ranks that the plan lets wait. Without it, the gradients are the same.
    """
    plan, applied = plan_of(model), applied_to(model)
    assert applied
    if not enabled:
        yield
        return
    deferring = applied.units if plan.defers_sum else ()
    try:
        for unit in deferring:
            unit.set_requires_gradient_sync(False, recurse=False)
            unit.set_reshard_after_backward(False, recurse=False)
        with applied.replicas.ddp.no_sync() if applied.replicas else nullcontext():
            yield
    finally:
        for unit in deferring:
            unit.set_requires_gradient_sync(True, recurse=False)
            unit.set_reshard_after_backward(True, recurse=False)


def expect_backward(model: nn.Module, loss: Tensor) -> None:
    """Tells DDP's reducer, if the plan has one, of a loss that the model's own call did not return."""
    if (applied := applied_to(model)) and applied.replicas:
        applied.replicas.arm(loss)
