"""Where a run starts: fresh, from `load_path`, or from its own last checkpoint."""

import copy
from pathlib import Path
from typing import Any

import torch

from . import models
from .checkpoints import load_weights, read_checkpoint, stored_weights
from .errors import RecipeError
from .fsdp import ShardedModel
from .plan import Plan
from .run_folder import resolved

# A run continued under `load_path` may change its rates, but not what it has seen.
_MAY_CHANGE_ON_LOAD = ("optimizer", "scheduler", "model")


def signature(plan: Plan) -> dict[str, Any]:
    """What must be the same for a run to carry on where it stopped."""
    recipe = resolved(plan.recipe)
    loader, model = recipe["train_loader"], recipe["model"]
    order = {key: loader["dataset"].get(key) for key in ("shuffle", "shuffle_seed", "packing_ratio")}
    sets = [
        (tokenised.digest, len(picks))
        for tokenised, picks in zip(plan.train.sets, plan.train.picks, strict=True)
    ]
    return {
        "model": [
            model.get(key) for key in ("pretrained_model_name_or_path", "config_overrides", "peft_config")
        ],
        "train_loader": [sets, len(plan.train), order, loader["drop_last"]],
        "optimizer.name": recipe["optimizer"]["name"],
        **{key: recipe[key] for key in ("seed", "global_train_batch_size", "optimizer", "scheduler")},
    }


def read_progress(plan: Plan, own_checkpoint: Path | None) -> dict[str, Any] | None:
    """The checkpoint whose step and optimizer this run takes over, checked against the recipe."""
    recipe, path = plan.recipe, own_checkpoint
    if path is None and recipe.load_path and not recipe.load_weights_only:
        path = Path(recipe.load_path)
    if path is None:
        return None
    state = read_checkpoint(path, trusted=recipe.load_trusted and own_checkpoint is None)
    if "signature" not in state:
        raise RecipeError(
            f"{path} was not written by a recipe, so only its weights load. Set load_weights_only=true."
        )
    for key, value in signature(plan).items():
        if state["signature"][key] != value and (own_checkpoint or key not in _MAY_CHANGE_ON_LOAD):
            raise RecipeError(
                f"{path} was written with another `{key}`{' or other data' * (key == 'train_loader')}. "
                "Put it back, or start a new run from these weights: "
                "set `load_path` and `load_weights_only: true`."
            )
    if state["step"] > plan.schedule.steps:
        raise RecipeError(
            f"{path} is at step {state['step']}, past the end of this run. Raise `max_duration`."
        )
    return state | {"path": path}


def build_trainee(plan: Plan, progress: dict[str, Any] | None) -> tuple[torch.nn.Module, ShardedModel | None]:
    """The model with its adapters and starting weights, and its shards if it has any."""
    if plan.shards == 1:
        return _for_training(plan, _build(plan, progress, plan.ranks.device)), None
    built = []
    plan.ranks.on_main(lambda: built.append(_build(plan, progress, torch.device("cpu"))))
    sharded = ShardedModel(_for_training(plan, built.pop() if built else copy.deepcopy(plan.skeleton)), plan)
    return sharded.module, sharded


def _for_training(plan: Plan, model: Any) -> torch.nn.Module:
    if plan.checkpoints_activations:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def _build(plan: Plan, progress: dict[str, Any] | None, device: torch.device) -> torch.nn.Module:
    recipe = plan.recipe
    torch.manual_seed(recipe.seed)
    base = models.build_model(recipe.model, plan.config, device)
    loaded = {}
    if recipe.load_path and recipe.load_weights_only:
        loaded = stored_weights(read_checkpoint(Path(recipe.load_path), recipe.load_trusted))
    holds_adapters = any("lora_" in name for name in loaded)
    if loaded and not holds_adapters:
        load_weights(base, loaded, Path(str(recipe.load_path)))
    model = models.add_adapters(base, recipe.model.peft_config)
    if holds_adapters:
        load_weights(model, loaded, Path(str(recipe.load_path)))
    if progress:
        load_weights(model, progress["weights"], progress["path"])
    return model
