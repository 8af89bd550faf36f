"""A recipe's `fsdp_config`. The model is sharded before either trainer sees it, so both mean the same."""

import copy
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import sharding
from .errors import RecipeError
from .parse import Notices
from .pieces import Entry, merge, run_of, whole
from .ranks import Ranks
from .schema import Fsdp, Recipe

if TYPE_CHECKING:
    from .plan import Plan

_ONLY_IN_VERSION_1 = ("limit_all_gathers", "forward_prefetch", "backward_prefetch")


def shard_count(recipe: Recipe, ranks: Ranks) -> int:
    """How many ranks share one copy of the model."""
    strategy = recipe.fsdp_config.sharding_strategy if recipe.fsdp_config else "NO_SHARD"
    return {"NO_SHARD": 1, "HYBRID_SHARD": ranks.local_count}.get(strategy, ranks.count)


def settle(recipe: Recipe, ranks: Ranks, notices: Notices) -> None:
    """Choose the version, and refuse what cannot be honoured."""
    config = recipe.fsdp_config
    if config is None:
        return
    if config.activation_checkpointing and config.activation_checkpointing_reentrant:
        notices.add(
            "fsdp_config.activation_checkpointing_reentrant", "no effect: checkpointing never re-enters"
        )
    if config.activation_cpu_offload and not config.activation_checkpointing:
        raise RecipeError(
            "`fsdp_config.activation_cpu_offload` moves what checkpointing keeps. "
            "Set `fsdp_config.activation_checkpointing: true` too."
        )
    if shard_count(recipe, ranks) == 1:
        reason = "one process has nothing to shard" if ranks.count == 1 else "each rank holds it all (DDP)"
        notices.add("fsdp_config", f"{reason}; only the `activation_` keys apply")
        return
    on_gpus = ranks.device.type == "cuda"
    # peft keeps adapters in fp32, and FSDP1 joins a unit's weights in one tensor.
    two_dtypes = recipe.model.peft_config is not None and recipe.model.master_weights_dtype.startswith("bf")
    config.version = config.version or (
        1 if recipe.trainer == "composer" and on_gpus and not two_dtypes else 2
    )
    tuned = [key for key in _ONLY_IN_VERSION_1 if getattr(config, key) != getattr(Fsdp, key)]
    for refused, message in (
        (
            recipe.device_train_microbatch_size == "auto",
            "`device_train_microbatch_size: auto`, the default, does not go with `fsdp_config`: one rank out "
            "of memory would leave the others waiting. Set a number; the `check` command shows its memory.",
        ),
        (
            recipe.precision == "amp_fp16",
            "`precision: amp_fp16` does not go with `fsdp_config`. Use `precision: amp_bf16`.",
        ),
        (
            recipe.optimizer.name == "adafactor",
            "`optimizer.name: adafactor` needs whole weights. Use `decoupled_lionw`, or no `fsdp_config`.",
        ),
        (not config.use_orig_params, "`fsdp_config.use_orig_params: false` is not supported. Remove it."),
        (
            config.version == 1 and not _runs_version_1(ranks),
            "`fsdp_config.version: 1` needs GPUs. Set it to 2.",
        ),
        (
            two_dtypes and torch.__version__ < "2.8",
            "this torch cannot shard fp32 adapters beside `model.master_weights_dtype: bfloat16`. "
            "Set it to float32.",
        ),
        (
            config.version == 1 and two_dtypes,
            "`fsdp_config.version: 1` cannot hold fp32 adapters beside bfloat16 weights. Set it to 2.",
        ),
        *(
            (
                config.version == 2,
                f"`fsdp_config.{key}` is FSDP1's. Remove it, or set `fsdp_config.version: 1`.",
            )
            for key in tuned
        ),
    ):
        if refused:
            raise RecipeError(message)


def _runs_version_1(ranks: Ranks) -> bool:
    return ranks.device.type == "cuda"


def _wrap(model: nn.Module, plan: "Plan") -> nn.Module:
    from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision, MixedPrecisionPolicy

    config, device = plan.recipe.fsdp_config, plan.ranks.device
    assert config
    mesh, reshard = sharding.device_mesh(device, plan.shards), config.sharding_strategy != "SHARD_GRAD_OP"
    gathered = reduced = None
    if plan.recipe.precision == "amp_bf16" and config.mixed_precision != "FULL":
        gathered, reduced = (
            torch.bfloat16,
            torch.bfloat16 if config.mixed_precision == "PURE" else torch.float32,
        )
    if config.version == 2:
        sharding.shard(
            model, mesh, device, reshard=reshard, mp_policy=MixedPrecisionPolicy(gathered, reduced)
        )
        return model
    return sharding.shard_flat(
        model,
        mesh,
        device,
        reshard=reshard,
        mixed_precision=MixedPrecision(gathered, reduced),
        limit_all_gathers=config.limit_all_gathers,
        forward_prefetch=config.forward_prefetch,
        backward_prefetch=getattr(BackwardPrefetch, config.backward_prefetch, None),
    )


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor).detach()


class ShardedModel:
    """Shards `model`, whose weights only rank 0 need hold, and moves its state in and out."""

    def __init__(self, model: nn.Module, plan: "Plan") -> None:
        ranks = plan.ranks
        hollow = {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
        # What the export fills: the same model, ties and generation settings, with no weights.
        self._shell = copy.deepcopy(model, hollow) if ranks.is_main else None
        self._shapes = ranks.on_main(lambda: {name: p.shape for name, p in model.named_parameters()})
        self._buffers = sorted(dict(model.named_buffers()).keys() & model.state_dict().keys())
        self.module = _wrap(model, plan)
        named = {sharding.plain_name(name): p for name, p in self.module.named_parameters()}
        self._weights = {name: named[name] for name in self._shapes}
        self.trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        lengths = ranks.on_all(lambda: {name: _local(x).numel() for name, x in self._weights.items()})
        before = lengths[ranks.rank - ranks.rank % plan.shards : ranks.rank]
        self._starts = {name: sum(rank[name] for rank in before) for name in self._weights}
        self._ranks, self.in_first_copy = ranks, ranks.rank < plan.shards

    def is_finite(self) -> bool:
        own = torch.stack([_local(weight).isfinite().all() for weight in self.trained.values()]).all()
        return all(self._ranks.on_all(lambda: bool(own)))

    def _piece(self, name: str, tensor: Tensor) -> dict[str, Any]:
        values = _local(tensor).flatten().to("cpu", copy=True)
        return {"shape": tuple(self._shapes[name]), "start": self._starts[name], "values": values}

    def _stored_buffers(self) -> Entry:
        found = {sharding.plain_name(name): buffer for name, buffer in self.module.named_buffers()}
        return {name: found[name].cpu() for name in self._buffers}

    def _state_entry(self, name: str, optimizer: Any) -> Entry:
        weight = self._weights[name]
        # FSDP1 gives an empty piece no gradient, so its step count stands still.
        state = optimizer.state.get(weight, {}) if _local(weight).numel() else {}
        return {key: self._piece(name, x) if x.ndim else x.cpu() for key, x in state.items()}

    def own_state(self, optimizer: Any) -> dict[str, Any]:
        """This rank's part of a sharded checkpoint."""
        return {
            "weights": {name: self._piece(name, x) for name, x in self.trained.items()}
            | self._stored_buffers(),
            "optimizer": [self._state_entry(name, optimizer) for name in self.trained],
        }

    def _gather(self, entry: Entry) -> Entry:
        """Whole tensors on rank 0's host, and nothing elsewhere."""
        entries: Any = [None] * self._ranks.count if self._ranks.is_main else None
        dist.gather_object(entry if self.in_first_copy else {}, entries)
        return {key: whole(value) for key, value in merge(entries or []).items()}

    def _whole_weights(self, weights: dict[str, nn.Parameter]) -> Entry:
        gathered = self._stored_buffers()
        for name, weight in weights.items():
            gathered |= self._gather({name: self._piece(name, weight)})
        return gathered

    def whole_state(self, optimizer: Any) -> dict[str, Any]:
        """On rank 0, what a run that is not sharded would save."""
        states = [self._gather(self._state_entry(name, optimizer)) for name in self.trained]
        return {
            "weights": self._whole_weights(self.trained),
            "optimizer": {number: state for number, state in enumerate(states) if state},
        }

    def load_optimizer(self, optimizer: Any, saved: dict[int, Entry]) -> None:
        for number, (name, weight) in enumerate(self.trained.items()):
            for key, value in saved.get(number, {}).items():
                if value.shape:
                    state = torch.zeros_like(weight)
                    own = _local(state).view(-1)
                    own.copy_(run_of(value, self._starts[name], len(own)))
                else:
                    state = value.to(weight.device, copy=True)
                optimizer.state[weight][key] = state

    def whole_model(self) -> Any:
        """On rank 0, an ordinary model on the host."""
        weights = self._whole_weights(self._weights)
        if self._shell is not None:
            for name, hollow in self._shell.named_parameters():
                torch.utils.swap_tensors(hollow, nn.Parameter(weights.pop(name), hollow.requires_grad))
            self._shell.load_state_dict(weights, strict=False)
        return self._shell
