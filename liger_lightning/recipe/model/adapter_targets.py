"""Holds LoRA's targets to the model: each must match something, and the MLP's names reach the experts."""

import copy
import difflib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..config.parse import Notices
from ..config.schema import Model, Recipe
from ..errors import RecipeError
from ..ranks import Ranks
from ..storage.reading import read_checkpoint, stored_weights
from .adapters import lora_config, stacked_experts
from .models import errors_as
from .spec import holds_adapters

if TYPE_CHECKING:
    from peft import LoraConfig

# What a stacked parameter's matrices are called where each is a linear layer.
_USUAL_NAMES = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "gate_proj": ("w1",),
    "up_proj": ("w3",),
    "down_proj": ("w2",),
}


def keep_adapters(recipe: Recipe, checkpoint: Path | str | None, ranks: Ranks) -> None:
    """Leaves `peft_config` as it is written if the adapters in `checkpoint` were made that way."""

    def were_as_written() -> bool:
        with suppress(RecipeError):  # Whatever loads the checkpoint says what is wrong with it.
            state = read_checkpoint(Path(str(checkpoint)), trusted=False)
            return holds_adapters(stored_weights(state)) and not state.get("complete_peft_config")
        return False

    if checkpoint and recipe.model.peft_config is not None and ranks.on_main(were_as_written):
        recipe.model.complete_peft_config = False


def complete_targets(base: nn.Module, model: Model, notices: Notices) -> None:
    """Refuses a name that matches nothing in `base`, and adds the experts that the targets stand for."""
    if model.peft_config is None or not model.complete_peft_config:
        return
    config, experts = lora_config(model.peft_config), stacked_experts(base)
    with errors_as("model.peft_config", "Mend the pattern."):
        _refuse_unmatched(base, model.peft_config, experts)
        reached = [name for name in experts if _is_targeted(config, name)]
    if reached and model.peft_config.get("target_parameters") is None:
        endings = sorted({".".join(name.split(".")[-2:]) for name in reached})
        names = endings if reached == [name for name in experts if name.endswith(tuple(endings))] else reached
        model.peft_config = model.peft_config | {"target_parameters": names}
        notices.add(
            "model.peft_config.target_modules", f"each expert gets adapters too, on {' and '.join(endings)}"
        )
    if model.peft_config.get("target_parameters") and config.lora_dropout:
        notices.add("model.peft_config.lora_dropout", "the experts' adapters run without it")


def _as_layers(expert: str) -> list[str]:
    """Returns what a stacked parameter would be called as a layer of one expert, of all, or of the MLP."""
    path, _, own = expert.rpartition(".")
    holders = (f"{path}.0", path, path.rpartition(".")[0])
    return [f"{holder}.{name}" for holder in holders for name in (own, *_USUAL_NAMES.get(own, ()))]


def _is_targeted(config: "LoraConfig", expert: str) -> bool:
    """Returns whether peft would adapt `expert` if it were linear layers."""
    from peft.tuners.tuners_utils import check_target_module_exists

    if not config.target_modules:
        return False
    names, everything = _as_layers(expert), copy.copy(config)
    everything.target_modules = ".*"
    if not all(check_target_module_exists(everything, name) for name in (*names, expert.rpartition(".")[0])):
        return False  # `exclude_modules` or `modules_to_save` names it.
    is_all = str(config.target_modules).lower() == "all-linear"
    return is_all or any(check_target_module_exists(config, name) for name in names)


def _refuse_unmatched(base: nn.Module, settings: dict[str, Any], experts: list[str]) -> None:
    modules = [name for name, _ in base.named_modules(remove_duplicate=False)]
    weights = [name for name, _ in base.named_parameters(remove_duplicate=False)]
    layers = [*modules, *(name for expert in experts for name in _as_layers(expert))]
    # For each key: the names that it chooses from, and the pattern that peft matches an entry as.
    rules = {
        "target_modules": (layers, lambda entry: rf"(.*\.)?{re.escape(entry)}"),
        "target_parameters": (weights, lambda entry: rf"(.*\.)?{re.escape(entry)}"),
        "modules_to_save": (modules, lambda entry: f".*{re.escape(entry)}"),
        "rank_pattern": (layers + weights, lambda entry: rf"(.*\.)?({entry})"),
        "alpha_pattern": (layers + weights, lambda entry: rf"(.*\.)?({entry})"),
    }
    for key, (names, pattern) in rules.items():
        entries = settings.get(key)
        for entry in map(str, entries if isinstance(entries, list | dict) else ()):
            if not any(map(re.compile(pattern(entry)).fullmatch, names)):
                owners = [name.removesuffix(".weight") for name in weights if not name.endswith("bias")]
                raise _unmatched(key, entry, weights if key == "target_parameters" else owners)


def _unmatched(key: str, entry: str, names: Iterable[str]) -> RecipeError:
    depth = entry.count(".") + 1
    endings = {".".join(name.split(".")[-depth:]) for name in names}
    nearest = ", ".join(difflib.get_close_matches(entry, sorted(endings), n=4, cutoff=0))
    everything = ", or set `target_modules: all-linear`" if key == "target_modules" else ""
    return RecipeError(
        f"`model.peft_config.{key}`: `{entry}` matches nothing in this model. The nearest names are "
        f"{nearest}. Mend or remove it{everything}."
    )
