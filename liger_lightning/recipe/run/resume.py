"""Decides where a run starts: fresh, from `load_path`, or from its own last checkpoint."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.schema import Recipe
from ..config.stored import resolved
from ..data import resuming
from ..errors import RecipeError
from ..model.fingerprint import Fingerprint, first_difference
from ..model.spec import ModelSpec
from ..plan import Plan
from ..ranks import Ranks
from ..storage.checkpoints import refuse_damaged
from ..storage.reading import read_checkpoint
from .starting_weights import exact_tolerance, refuse_other_scale

# A run continued under `load_path` may change its rates, but not what it has seen.
_MAY_CHANGE_ON_LOAD = ("optimizer", "scheduler", "model")


def signature(plan: Plan) -> dict[str, Any]:
    """Returns what must be the same for a run to carry on where it stopped."""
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
        objective["reference"] = "start"
        objective["start"] = [start, recipe["load_path"] if plan.recipe.starts_from_weights else None]
    return {
        "model": start,
        "objective": objective,
        "train_loader": [sets, len(plan.train), order, loader["drop_last"]],
        "reading": resuming.LEGACY_VERSION if plan.train.is_legacy else resuming.READING_VERSION,
        "images.train_tower": plan.recipe.model.trains_tower or None,
        "optimizer.name": recipe["optimizer"]["name"],
        **{key: recipe[key] for key in ("seed", "global_train_batch_size", "optimizer", "scheduler")},
    }


def resumed_checkpoint(recipe: Recipe, own_checkpoint: Path | None) -> Path | None:
    """Returns the checkpoint that the run goes on from: its own, or a `load_path` that is loaded whole."""
    return own_checkpoint or (
        Path(recipe.load_path) if recipe.load_path and not recipe.load_weights_only else None
    )


def reading_version(checkpoint: Path | None, trusted: bool = False) -> int:
    """Returns the version of the rules that a run's rows are read by: its checkpoint's, or else today's."""
    if checkpoint:
        with suppress(RecipeError, KeyError):  # `read_own` says what is wrong with it.
            return read_checkpoint(checkpoint, trusted)["signature"].get("reading", 1)
    return resuming.READING_VERSION


def read_progress(plan: Plan, own_checkpoint: Path | None) -> dict[str, Any] | None:
    """Returns the checkpoint whose step and optimizer this run takes over, checked against the recipe."""
    recipe, path = plan.recipe, resumed_checkpoint(plan.recipe, own_checkpoint)
    if plan.model.weights_from:
        refuse_damaged(plan.model.weights_from, plan.ranks)
    if recipe.load_path and own_checkpoint is None:
        refuse_other_scale(plan.model, Path(recipe.load_path), plan.ranks)
    if path is None:
        return None
    state = read_own(path, plan.ranks, trusted=recipe.load_trusted and own_checkpoint is None)
    current = signature(plan)
    del current["reading"]
    if state["frozen"].get("model"):  # The base may have moved, since its frozen weights are compared.
        current["model"][0] = state["signature"]["model"][0]
    if resuming.is_reread(state["signature"], current, plan.train):
        del current["train_loader"]
        if plan.ranks.is_main:
            print(resuming.NOTICE, flush=True)
    for key, value in current.items():
        if not _agrees(state["signature"].get(key), value) and (
            own_checkpoint or key not in _MAY_CHANGE_ON_LOAD
        ):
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
    return state | {"is_own": own_checkpoint is not None}


def _agrees(stored: object, current: object) -> bool:
    """Returns whether two settings are equal.

    Early releases stored `***` for a name that looked like a token.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(_agrees(stored[key], current[key]) for key in stored)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_agrees, stored, current))
    if isinstance(stored, str) and isinstance(current, str):
        return bool(re.fullmatch(".+".join(map(re.escape, stored.split("***"))), current))
    return stored == current


def read_own(path: Path, ranks: Ranks, trusted: bool = False) -> dict[str, Any]:
    """Returns a checkpoint that a recipe wrote, with what older versions left out filled in."""
    refuse_damaged(path, ranks)
    state = read_checkpoint(path, trusted)
    if "signature" not in state:
        raise RecipeError(
            f"{path} was not written by a recipe, so only its weights load. Set load_weights_only=true."
        )
    if "reference" in (objective := state["signature"]["objective"]):
        objective["reference"] = "start"
    return {"weights_only": False, "frozen": {}} | state | {"path": path}


def refuse_other_model(progress: dict[str, Any], plan: Plan) -> None:
    """Refuses a checkpoint of other adapters or overrides. The base may move, as its weights are compared."""
    if progress["signature"]["model"][1:] != signature(plan)["model"][1:]:
        raise RecipeError(
            f"{progress['path']} was written with other `config_overrides` or `peft_config`. Put them back."
        )


def refuse_other_frozen_weights(
    progress: dict[str, Any], found: dict[str, Fingerprint], model: ModelSpec
) -> None:
    for role in progress["frozen"].keys() & found.keys():
        if name := first_difference(progress["frozen"][role], found[role], exact_tolerance(model)):
            raise RecipeError(
                f"{progress['path']} was trained beside other frozen weights: the {role}'s {name} differs. "
                "Put back the files, `revision`, `master_weights_dtype` and `load_in_4bit` that the run "
                "started with. To change only the last two, start a new run from these weights: "
                "set `load_path` and `load_weights_only: true`."
            )
