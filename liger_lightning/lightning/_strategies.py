"""Sets up Lightning's two FSDP strategies from the model's structure."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from .. import distributed
from .._compat.lightning import WrapsModel, loading_any_module
from .._compat.modules import is_fsdp_unit
from ..block.recompute import Recompute
from ..distributed.plan import ShardingPlan
from ..distributed.sharding import agreed_plan
from ..distributed.unused_weights import has_reentrant_checkpoints
from ..rewrite.trainers import LigerBase
from ._namespace import _NAMESPACES

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import ParallelStrategy
    from torch.distributed.device_mesh import DeviceMesh

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_FIXED = ("FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD")
_HALF_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def fsdp_strategy(
    module: nn.Module,
    *,
    version: Literal[1, 2] = 2,
    sharding_strategy: Literal["AUTO", "FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD"]
    | ShardingPlan = "FULL_SHARD",
    activation_checkpointing: bool = False,
    state_dict_type: Literal["full", "sharded"] = "full",
    tokens: int | None = None,
    memory: float | None = None,
    **options: object,
) -> ParallelStrategy:
    """Returns a strategy that shards the LightningModule `module`, with each decoder layer as a unit.

    Version 2 is a `ModelParallelStrategy` and version 1 an `FSDPStrategy`; `options` go to that class. All
    ranks start from rank 0's weights, so the others may build the model on the meta device. "AUTO" takes the
    least sharding that fits, with `tokens` and `memory` as in `distributed.shard`.
    """
    for name, value, choices in (
        ("version", version, (1, 2)),
        ("sharding_strategy", sharding_strategy, distributed.STRATEGIES),
        ("activation_checkpointing", activation_checkpointing, (False, True)),
        ("state_dict_type", state_dict_type, ("full", "sharded")),
    ):
        if value not in choices and not (name == "sharding_strategy" and isinstance(value, ShardingPlan)):
            raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")
    for name in ("auto_wrap_policy", "activation_checkpointing_policy", "param_init_fn", "device_mesh"):
        if name in options:
            raise TypeError(f"fsdp_strategy chooses {name} itself. To set it, use Lightning's own strategy.")
    if version == 1 and (sharding_strategy not in _FIXED or (tokens, memory) != (None, None)):
        raise ValueError("'AUTO', a ShardingPlan, tokens and memory need version=2.")
    strategies = _strategies_for(module)
    if version == 1:
        made = type("FSDPStrategy", (_Version1, strategies.FSDPStrategy), {})(
            state_dict_type=state_dict_type, **options
        )
    else:
        made = type("ModelParallelStrategy", (_Version2, strategies.ModelParallelStrategy), {})(
            data_parallel_size="auto",
            tensor_parallel_size=1,
            save_distributed_checkpoint=state_dict_type == "sharded",
            **options,
        )
    made._kind, made._checkpoints_layers = sharding_strategy, activation_checkpointing
    made._tokens, made._memory = tokens, memory
    return made


def _strategies_for(module: nn.Module) -> ModuleType:
    """Returns the strategies of the module's own namespace. Unlike a callback, none can belong to both."""
    for base in type(module).__mro__:
        for namespace in _NAMESPACES:
            if base.__name__ == "LightningModule" and base.__module__.startswith(namespace):
                return importlib.import_module(f"{namespace}.strategies")
    raise TypeError(f"fsdp_strategy takes the LightningModule, not a {type(module).__name__}.")


def _mesh(strategy: ParallelStrategy) -> DeviceMesh:
    hybrid = strategy._kind == "HYBRID_SHARD"
    return distributed.device_mesh(
        strategy.root_device, strategy.num_processes if hybrid else strategy.world_size
    )


def _require_layers(module: nn.Module) -> None:
    if distributed.applied_to(module) or any(map(is_fsdp_unit, module.modules())):
        raise ValueError(
            "fsdp_strategy got a module that is already sharded. "
            "Build a new one, or use Lightning's own strategy."
        )
    if not distributed.layer_lists(module):
        raise ValueError(
            "fsdp_strategy found no Hugging Face model with a list of layers in the LightningModule. "
            "Build it in __init__ or configure_model, or use Lightning's own strategy."
        )


class _Version1(WrapsModel):
    """This mixin makes `FSDPStrategy` wrap our units."""

    _wrapped: nn.Module | None = None

    def wrap(self: Any, model: nn.Module) -> nn.Module:
        from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
        from torch.distributed.fsdp.wrap import CustomPolicy

        if self._wrapped is not None and self._wrapped.module is model:  # As in `test` after `fit`.
            return self._wrapped
        _require_layers(model)
        if self._checkpoints_layers:
            distributed.checkpoint_layers(model)
        mesh, units = _mesh(self), set(distributed.units(model))
        self.kwargs["auto_wrap_policy"] = CustomPolicy(units.__contains__)
        self.kwargs["param_init_fn"] = partial(
            distributed.MetaInit(model).materialize, device=self.root_device
        )
        self.kwargs.setdefault("sync_module_states", self.root_device.type != "cpu")
        kind = self._kind
        if kind == "HYBRID_SHARD" and mesh.ndim == 1:
            kind = "FULL_SHARD"
        elif kind == "HYBRID_SHARD" and mesh.size(1) == 1:
            kind = "NO_SHARD"  # FSDP1 would choose this too, but then never average between nodes.
        elif kind == "HYBRID_SHARD":
            self.kwargs["device_mesh"] = mesh
        self.sharding_strategy = ShardingStrategy[kind]
        if self.mixed_precision is None and (half := _HALF_DTYPES.get(self.precision_plugin.precision)):
            # Lightning's default would round RoPE's frequencies too, and sum gradients in half precision.
            self.mixed_precision = MixedPrecision(half, torch.float32, cast_root_forward_inputs=False)
        self._wrapped = super().wrap(model)
        return self._wrapped


class _Version2:
    """This mixin makes `ModelParallelStrategy` apply our plan."""

    def setup_environment(self: Any) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()  # type: ignore[misc]

    def setup(self: Any, trainer: Trainer) -> None:
        from torch.distributed.fsdp import FSDPModule

        module = self.lightning_module
        if not (distributed.applied_to(module) or isinstance(module, FSDPModule)):
            self._shard(module, trainer)
        # Weights that FSDP2 first gathers in inference mode could never be trained.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        # Lightning insists on this hook, in which users would shard. It has already been called.
        module.configure_model = lambda: None
        try:
            super().setup(trainer)  # type: ignore[misc]
        finally:
            del module.configure_model

    def _shard(self: Any, module: nn.Module, trainer: Trainer) -> None:
        from torch.distributed.fsdp import register_fsdp_forward_method

        _require_layers(module)
        self.precision_plugin.convert_module(module)
        if self._checkpoints_layers:
            distributed.checkpoint_layers(module)
        half = _HALF_DTYPES.get(self.precision_plugin.precision)
        precision = distributed.Precision(half, half and torch.float32)
        plan = agreed_plan(
            module,
            self._kind,
            self.root_device,
            precision,
            self.world_size,
            self.num_processes,
            tokens=self._tokens,
            recompute=Recompute.FULL if self._checkpoints_layers else _recompute_of(trainer),
            accumulates=trainer.accumulate_grad_batches > 1 or not module.automatic_optimization,
            memory=self._memory,
        )
        is_manual = not module.automatic_optimization
        if self._kind in _FIXED:
            # These strategies allow a step all that FSDP2 allows with the head in the root's unit.
            replicates = plan.replicates_trained and not is_manual and _suits_ddp(module)
            plan = replace(plan, splits_head=False, replicates_trained=replicates)
        mesh = distributed.device_mesh(self.root_device, plan.shards) if plan.shards > 1 else None
        # The LightningModule is the root, or weights outside the Hugging Face model would never be averaged.
        distributed.apply_plan(module, plan, mesh, self.root_device, precision, finds_unused=is_manual)
        for step in _STEPS:
            register_fsdp_forward_method(module, step)  # It passes over a module that is not sharded.

    def load_checkpoint(self, *args: object, **kwargs: object) -> dict[str, object]:
        with loading_any_module(type(self).__bases__[-1]):
            return super().load_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def pre_backward(self: Any, closure_loss: Tensor) -> None:
        distributed.expect_backward(self.lightning_module, closure_loss)

    def block_backward_sync(self: Any) -> AbstractContextManager[None]:
        module = self.lightning_module
        return distributed.accumulating(module) if distributed.applied_to(module) else nullcontext()


def _suits_ddp(module: nn.Module) -> bool:
    """Returns whether each trained weight is in a layer, and gets its gradient once in a backward pass."""
    outside = set(module.parameters()) - set(nn.ModuleList(distributed.units(module)).parameters())
    return not (any(weight.requires_grad for weight in outside) or has_reentrant_checkpoints(module))


def _recompute_of(trainer: Trainer) -> Recompute:
    ligers = [x for x in trainer.callbacks if isinstance(x, LigerBase)]  # type: ignore[attr-defined]
    return Recompute(ligers[0]._options.recompute) if ligers else Recompute.NONE
