"""Holds LoRA's targets to the model: each must match something, and the MLP's names reach the experts."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from ..config.parse import Notices
from ..config.schema import Model, Recipe
from ..errors import RecipeError
from ..ranks import Ranks
from ..storage.reading import read_checkpoint, stored_weights
from .adapter_experts import (
    LAYER_NUMBER,
    as_layers,
    is_targeted,
    replicated,
    spell_out,
    stacked_experts,
    unfit_for_experts,
)
from .adapters import lora_config
from .models import errors_as
from .spec import holds_adapters

if TYPE_CHECKING:
    from peft import LoraConfig

_CHOICE = re.compile(r"(?<!\\)\((?:\?:)?([\w.\\]+(?:\|[\w.\\]+)+)\)")  # Such as (q_proj|v_proj).
_MENDS = {
    "target_modules": ", or set `target_modules: all-linear`",
    "exclude_modules": ". For all that is inside a module, write one pattern, such as `.*vision_tower.*`",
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


def complete_targets(base: PreTrainedModel, model: Model, notices: Notices) -> None:
    """Refuses a name that matches nothing in `base`, and says what becomes of the experts."""
    if model.peft_config is None or not model.complete_peft_config:
        return
    config = lora_config(model.peft_config)
    experts = replicated(stacked_experts(base), config)
    with errors_as("model.peft_config", "Mend the pattern."):
        _refuse_unmatched(base, model.peft_config, config, experts, model.trains_tower)
        reached = sorted({".".join(name.split(".")[-2:]) for name in experts if is_targeted(config, name)})
        has_bare_targets = spell_out(base, config).get("target_parameters", config.target_parameters)
    if reached and config.target_parameters is None:
        fate = f"each expert gets adapters too, on {' and '.join(reached)}"
        if setting := unfit_for_experts(config):
            fate = f"the experts stay frozen, since peft cannot adapt them with this `{setting}`"
        notices.add("model.peft_config.target_modules", fate)
    if has_bare_targets and config.lora_dropout:
        notices.add("model.peft_config.lora_dropout", "the experts' adapters run without it")


def _refuse_unmatched(
    base: PreTrainedModel,
    settings: dict[str, Any],
    config: "LoraConfig",
    experts: Iterable[str],
    trains_tower: bool,
) -> None:
    modules = list(replicated(dict(base.named_modules(remove_duplicate=False)), config))
    weights = list(replicated(dict(base.named_parameters(remove_duplicate=False)), config))
    of_experts = [name for expert in experts for name in as_layers(expert)]
    layers, holders = modules + of_experts, sorted({name.rpartition(".")[0] for name in weights})
    # For each key: the names that it chooses from, and the pattern that peft matches an entry as.
    rules = {
        "target_modules": (layers, lambda entry: rf"(.*\.)?{re.escape(entry)}"),
        "exclude_modules": (holders + of_experts, lambda entry: rf"(.*\.)?{re.escape(entry)}"),
        "target_parameters": (weights, lambda entry: rf"(.*\.)?{re.escape(entry)}"),
        "modules_to_save": (modules, lambda entry: f".*{re.escape(entry)}"),
        "rank_pattern": (layers + weights, lambda entry: rf"(.*\.)?({entry})"),
        "alpha_pattern": (layers + weights, lambda entry: rf"(.*\.)?({entry})"),
    }
    towers = _outside_the_language_model(base)
    for key, (names, pattern_of) in rules.items():
        for entry, pattern in _patterns(settings.get(key), pattern_of):
            if not (found := list(filter(re.compile(pattern).fullmatch, names))):
                owners = [name.removesuffix(".weight") for name in weights if not name.endswith("bias")]
                raise _unmatched(key, entry, weights if key == "target_parameters" else owners)
            if (
                key != "exclude_modules"
                and not trains_tower
                and all(f"{name}.".startswith(towers) for name in found)
            ):
                raise RecipeError(
                    f"`model.peft_config.{key}`: `{entry}` matches only what text never trains, such as "
                    f"{found[0]}. Remove it, or with images set `images.train_tower: true`."
                )
    numbers = (LAYER_NUMBER.search(name) for name in modules if not name.startswith(towers))
    depth = max((int(number[0]) + 1 for number in numbers if number), default=0)
    asked = config.layers_to_transform
    for layer in [asked] if isinstance(asked, int) else asked or ():
        if layer not in range(depth):
            raise RecipeError(
                f"`model.peft_config.layers_to_transform`: the layers are 0 to {depth - 1}, so {layer!r} "
                "matches nothing. Mend or remove it."
            )


def _patterns(setting: object, pattern_of: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Yields each name in a setting, with a pattern that has to match something.

    A pattern with a choice of plain words is tried with each of them alone.
    """
    if isinstance(setting, str):
        entries = {} if setting.lower() == "all-linear" else {setting: setting}
    else:
        entries = {str(x): pattern_of(str(x)) for x in (setting if isinstance(setting, list | dict) else ())}
    for entry, pattern in entries.items():
        for choice in _CHOICE.finditer(pattern):
            for word in choice[1].split("|"):
                yield word, f"{pattern[: choice.start(1)]}{word}{pattern[choice.end(1) :]}"
        if "|" in pattern and not {"(", "["} & set(pattern):
            yield from ((part, part) for part in pattern.split("|"))
        yield entry, pattern


def _outside_the_language_model(base: PreTrainedModel) -> tuple[str, ...]:
    """Returns how the names start of a wrapper's towers and projectors."""
    if base.config.get_text_config() is base.config:
        return ()
    parts = (base.get_decoder(), base.get_input_embeddings(), base.get_output_embeddings())
    names = {module: f"{name}." for name, module in base.named_modules() if name}
    used = tuple(names[part] for part in parts if part in names)
    if parts[0] not in names:  # The wrapper is all language model.
        return ()
    outside = [x for x in names.values() if not (x.startswith(used) or any(y.startswith(x) for y in used))]
    return tuple(outside)


def _unmatched(key: str, entry: str, names: Iterable[str]) -> RecipeError:
    depth = entry.count(".") + 1
    endings = {".".join(name.split(".")[-depth:]) for name in names}
    nearest = ", ".join(difflib.get_close_matches(entry, sorted(endings), n=4, cutoff=0))
    return RecipeError(
        f"`model.peft_config.{key}`: `{entry}` matches nothing in this model. The nearest names are "
        f"{nearest}. Mend or remove it{_MENDS.get(key, '')}."
    )
