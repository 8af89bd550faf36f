"""Applies a sharding plan, FSDP1 or activation checkpointing to a model's layers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from .. import kernels
from .._compat.distributed import checkpointed
from .._compat.four_bit import is_packed
from .._compat.fsdp_gathers import gather_in_place
from .._compat.fsdp_sums import sum_in_place
from .._compat.modules import parameters_of
from ..ops._backend import use_triton
from .evaluation import AfterEvaluation
from .footprint import ModelUnits, Precision, may_widen_gradients
from .four_bit import broadcast_packed, give_weight, make_shardable
from .later_weights import refuse_later_weights
from .layers import layer_lists, units
from .meta_init import MetaInit, is_placeholder, own_tensors
from .plan import ShardingPlan
from .replicas import Replicas
from .towers import keep_in_step
from .unused_weights import should_find_unused

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

_APPLIED = "_liger_sharding"


class Applied(NamedTuple):
    """This is what a plan has made of a model."""

    plan: ShardingPlan
    units: list[FSDPModule]
    replicas: Replicas | None


def applied_to(root: nn.Module) -> Applied | None:
    return getattr(root, _APPLIED, None)


def apply_plan(
    root: nn.Module,
    plan: ShardingPlan,
    mesh: DeviceMesh | None,
    device: torch.device,
    precision: Precision,
    *,
    casts_inputs: bool = False,
    finds_unused: bool = False,
) -> None:
    """Applies FSDP2 and DDP. Every rank gets rank 0's weights, buffers and ties.

    Other ranks may hold the model on the meta device, and so may rank 0, for random weights. The device holds
    one whole unit at a time. `finds_unused` says that a backward pass may leave any weight out.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Rank 0 knows what is tied and what trains. Filling replaces the weights, so names stand for them.
    layouts = [_Layout.of(root, plan, precision)]
    dist.broadcast_object_list(layouts)
    layout = layouts[0]
    policy = MixedPrecisionPolicy(*layout.precision, cast_forward_inputs=casts_inputs)
    layers = [root.get_submodule(path) for path in layout.layers]
    head = root.get_submodule(layout.head) if layout.head else None
    resharded = set(layers[: max(len(layers) - plan.kept_layers, 0)])
    paths = {module: path for path, module in root.named_modules()}
    made: dict[nn.Module, Any] = {}
    for unit in _filled_from_rank_zero(root, [*layers, head] if head else layers, device):
        make_shardable(
            module
            for module in unit.modules()
            if is_packed(parameters_of(module).get("weight"))
            and f"{paths[module]}.weight" not in layout.replicated
        )
        # The checkpointing wrapper's own method would leave the wrapper out of the names.
        named = dict(nn.Module.named_parameters(unit, paths[unit]))
        whole = {x for name, x in named.items() if name in layout.replicated}
        if len(whole) < len(named):
            # The root's weights and the head's are the first that the backward pass needs.
            made[unit] = fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=unit in resharded,
                mp_policy=policy,
                ignored_params=whole,
            )
            is_kept = unit in layers and unit not in resharded
            _cut_copies(made[unit], [x for x in named.values() if x not in whole], is_kept)
    if made:
        assert mesh is not None
        fix_gloo_reduce_avg(root, mesh)
        _prefetch(root, made, resharded, head, plan.prefetch)
        next(iter(made)).register_forward_hook(AfterEvaluation(list(made.values())))
    if head in made:
        root.get_submodule(layout.backbone).register_forward_hook(partial(_gather_head, made[head]))
    trained = [x for name, x in root.named_parameters() if name in layout.replicated and x.requires_grad]
    finds_unused = finds_unused or should_find_unused(root)
    keep_in_step(root, trained if finds_unused else ())
    replicas = Replicas(trained, finds_unused) if trained else None
    if replicas:
        root.register_forward_hook(replicas)
    refuse_later_weights(root, trained)
    setattr(root, _APPLIED, Applied(plan, list(made.values()), replicas))


def _cut_copies(unit: FSDPModule, weights: list[nn.Parameter], is_kept_layer: bool) -> None:
    """Keeps the unit's weights and gradients out of FSDP2's buffers, where that can be done."""
    trained = [x for x in weights if x.requires_grad]
    has_kernel = trained and all(use_triton("auto", x) for x in trained)
    gather_in_place(unit)
    sum_in_place(
        unit,
        kernels.chunks.join_chunks if has_kernel else None,
        is_kept_layer and may_widen_gradients(weights),
    )


class _Layout(NamedTuple):
    """These are the paths of a plan's units, and the names of the weights that it replicates."""

    layers: list[str]
    head: str  # It is empty where the head is no unit.
    backbone: str
    replicated: set[str]
    precision: Precision

    @classmethod
    def of(cls, root: nn.Module, plan: ShardingPlan, precision: Precision) -> _Layout:
        found, paths = ModelUnits(root, precision), {module: path for path, module in root.named_modules()}
        whole = found.replicated(plan)
        if not all(x.is_floating_point() or is_packed(x) for x in root.parameters()):
            raise ValueError(
                "Of quantised weights, only bitsandbytes' 4-bit ones can be sharded. "
                "Wrap the model in DistributedDataParallel."
            )
        if any(hasattr(x, "quant_state") and not (is_packed(x) or x.is_meta) for x in root.parameters()):
            raise ValueError("The 4-bit layers are not quantised yet. Move the model to its device first.")
        head, backbone = (found.head_module, found.backbone) if plan.splits_head else (None, None)
        names = {name for name, x in root.named_parameters(remove_duplicate=False) if x in whole}
        layers = [paths[x] for x in found.layers]
        return cls(layers, paths.get(head, ""), paths.get(backbone, ""), names, found.precision)


def _prefetch(
    root: nn.Module, made: dict[nn.Module, Any], resharded: set[nn.Module], head: nn.Module | None, depth: int
) -> None:
    """Has each unit start the next ones' gathers. Unasked, FSDP2 does so only if the host runs ahead."""
    lists = [[layer for layer in members if layer in made] for members in layer_lists(root)]
    for layers in lists:
        # With several lists, as with a tower, a step may leave one out, so no other unit leads into it.
        # Nor may the root prefetch: it does so for each output, and only some ranks return images' features.
        before = [root] if len(lists) == 1 else []
        after = [head] if head in made else []
        chain = [made[x] for x in (*before, *layers, *after)]
        for number, unit in enumerate(chain):
            # The head is as large as several layers, so its gather starts a layer earlier.
            is_near = after and len(chain) - number <= depth + 2
            unit.set_modules_to_forward_prefetch(chain[number + 1 : None if is_near else number + 1 + depth])
        waiting: list[FSDPModule] = []
        for unit in (*layers, *after, *before):
            made[unit].set_modules_to_backward_prefetch(waiting[:depth])
            if unit in resharded:
                waiting.insert(0, made[unit])


def _gather_head(head: FSDPModule, backbone: nn.Module, args: object, output: object) -> None:
    """A loss may read the head's weight without calling the head."""
    head.unshard()


def shard_flat(
    root: nn.Module, mesh: DeviceMesh, device: torch.device, *, reshard: bool, **options: Any
) -> nn.Module:
    """Shards every weight with FSDP1 and its options, from rank 0's values. Returns the wrapped root."""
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
    is_packed: bool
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
                described = _TensorInfo(x.shape, x.dtype, trains, is_placeholder(x), is_packed(x), [])
                found.setdefault(id(x), described).places.append((paths[module], name))
        manifest = [list(found.values())]
        dist.broadcast_object_list(manifest)
        for shape, dtype, trains, is_filled_later, has_scales, places in manifest[0]:
            holders = [(root.get_submodule(path), name) for path, name in places]
            if has_scales:
                packed = broadcast_packed(getattr(*holders[0]), 0, device)
                for holder, _ in holders:
                    give_weight(holder, packed)
                continue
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
