"""Where a run starts: fresh, from `load_path`, or from its own last checkpoint."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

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
    start = [model.get(key) for key in ("pretrained_model_name_or_path", "config_overrides", "peft_config")]
    objective = dict(recipe.get("objective", {}))
    if objective.get("reference"):  # It is built again from where the run first started.
        objective["reference"] = "adapters_off" if objective["reference"] == "adapters_off" else "start"
        objective["start"] = [start, recipe["load_path"] if _starts_from_weights(plan) else None]
    return {
        "model": start,
        "objective": objective,
        "train_loader": [sets, len(plan.train), order, loader["drop_last"]],
        "optimizer.name": recipe["optimizer"]["name"],
        **{key: recipe[key] for key in ("seed", "global_train_batch_size", "optimizer", "scheduler")},
    }


def _starts_from_weights(plan: Plan) -> bool:
    return bool(plan.recipe.load_path and plan.recipe.load_weights_only)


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
            also = {"train_loader": " or other data", "objective": " or other starting weights"}.get(key, "")
            raise RecipeError(
                f"{path} was written with another `{key}`{also}. "
                "Put it back, or start a new run from these weights: "
                "set `load_path` and `load_weights_only: true`."
            )
    if state["step"] > plan.schedule.steps:
        raise RecipeError(
            f"{path} is at step {state['step']}, past the end of this run. Raise `max_duration`."
        )
    return state | {"path": path}


def place(
    plan: Plan, build: Callable[[torch.device], nn.Module], hollow: Callable[[], nn.Module]
) -> tuple[nn.Module, ShardedModel | None]:
    """A module on this rank's device. If it is sharded, rank 0 builds it and the others start hollow."""
    if plan.shards == 1:
        return build(plan.ranks.device), None
    built = []
    plan.ranks.on_main(lambda: built.append(build(torch.device("cpu"))))
    sharded = ShardedModel(built.pop() if built else hollow(), plan)
    return sharded.module, sharded


def build_trainee(plan: Plan, progress: dict[str, Any] | None) -> tuple[nn.Module, ShardedModel | None]:
    """What is trained, with its adapters and starting weights, and its shards if it has any."""

    def for_training(model: Any) -> nn.Module:
        if plan.checkpoints_activations:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return plan.held(model).train()

    def build(device: torch.device) -> nn.Module:
        loaded = _starting_weights(plan)
        has_heads = bool(plan.recipe.objective and plan.recipe.objective.heads)
        whole = has_heads and any(name.startswith("medusa.") for name in loaded)
        trainee = for_training(initial_model(plan, device, {} if whole else loaded))
        if whole:
            load_weights(trainee, loaded, Path(str(plan.recipe.load_path)))
        if progress:
            load_weights(trainee, progress["weights"], progress["path"])
        return trainee

    return place(plan, build, lambda: for_training(copy.deepcopy(plan.skeleton)))


def _starting_weights(plan: Plan) -> dict[str, Any]:
    if not _starts_from_weights(plan):
        return {}
    return stored_weights(read_checkpoint(Path(str(plan.recipe.load_path)), plan.recipe.load_trusted))


def initial_model(plan: Plan, device: torch.device, loaded: dict[str, Any] | None = None) -> nn.Module:
    """The model before the run's first step."""
    recipe, loaded = plan.recipe, _starting_weights(plan) if loaded is None else loaded
    torch.manual_seed(recipe.seed)
    base = models.build_model(recipe.model, plan.config, device)
    holds_adapters = any("lora_" in name for name in loaded)
    if loaded and not holds_adapters:
        load_weights(base, loaded, Path(str(recipe.load_path)))
    model = models.add_adapters(base, recipe.model.peft_config)
    if holds_adapters:
        load_weights(model, loaded, Path(str(recipe.load_path)))
    return model
