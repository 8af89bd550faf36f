"""Chooses the version of FSDP for a recipe's `fsdp_config`, and refuses what cannot go with it."""

from ..errors import RecipeError
from ..ranks import Ranks
from .parse import Notices
from .schema import Fsdp, Recipe

_ONLY_IN_VERSION_1 = ("limit_all_gathers", "forward_prefetch", "backward_prefetch")


def shard_count(config: Fsdp | None, ranks: Ranks) -> int:
    """Returns how many ranks share one copy of the model. `AUTO` may choose fewer."""
    strategy = config.sharding_strategy if config else "NO_SHARD"
    return {"NO_SHARD": 1, "HYBRID_SHARD": ranks.local_count}.get(strategy, ranks.count)


def settle(recipe: Recipe, ranks: Ranks, notices: Notices) -> None:
    """Chooses the version, and refuses what cannot be honoured."""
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
    if config.memory_gib is not None and not config.memory_gib > 0:
        raise RecipeError(f"`fsdp_config.memory_gib` is {config.memory_gib}. Give more than 0, or remove it.")
    if config.cpu_offload:
        _check_offloading(recipe, ranks)
    if shard_count(config, ranks) == 1:
        reason = "one process has nothing to shard" if ranks.count == 1 else "each rank holds it all (DDP)"
        also = "`cpu_offload`, `memory_gib` and " if config.cpu_offload else ""
        notices.add("fsdp_config", f"{reason}; only {also}the `activation_` keys apply")
        return
    on_gpus = ranks.device.type == "cuda"
    # peft keeps adapters in fp32, and FSDP1 joins a unit's weights in one tensor.
    two_dtypes = recipe.model.peft_config is not None and recipe.model.in_bf16
    needs_plan = config.sharding_strategy == "AUTO" or config.memory_gib is not None
    adapts_experts = (recipe.model.peft_config or {}).get("target_parameters")
    needs_version_2 = needs_plan or two_dtypes or adapts_experts or ranks.per_row > 1
    tuned = [key for key in _ONLY_IN_VERSION_1 if getattr(config, key) != getattr(Fsdp, key)]
    config.may_change_version = not (config.version or tuned)
    config.version = config.version or (
        1 if recipe.trainer == "composer" and on_gpus and not needs_version_2 else 2
    )
    for refused, message in (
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
            config.version == 1 and needs_plan,
            "`fsdp_config.version: 1` takes neither `sharding_strategy: AUTO` nor `memory_gib`. Set it to 2.",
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


def asks_for_fp8(recipe: Recipe) -> bool:
    liger = recipe.algorithms.liger
    return recipe.precision == "amp_fp8" or bool(isinstance(liger, dict) and liger.get("fp8"))


def _check_offloading(recipe: Recipe, ranks: Ranks) -> None:
    if shard_count(recipe.fsdp_config, ranks) > 1:
        raise RecipeError(
            "`fsdp_config.cpu_offload` does not go with sharding. Remove it, or set "
            "`fsdp_config.sharding_strategy: NO_SHARD`, with which each rank offloads a copy of its own."
        )
    if asks_for_fp8(recipe):
        raise RecipeError(
            "`fsdp_config.cpu_offload` does not go with FP8, which keeps a copy of each frozen weight on the "
            "card. Set precision=amp_bf16, and leave out `algorithms.liger.fp8`."
        )


def _runs_version_1(ranks: Ranks) -> bool:
    return ranks.device.type == "cuda"
