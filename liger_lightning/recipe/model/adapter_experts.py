"""Carries LoRA's settings over to stacked experts, as if each expert's matrices were linear layers.

peft does that for a few families only, and in every layer, whatever the settings say. So it is given names
that leave it nothing to interpret.
"""

import copy
import math
import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import RecipeError

if TYPE_CHECKING:
    from peft import LoraConfig

# What a stacked parameter's matrices are called where each is a linear layer.
_OTHER_NAMES = {"gate_proj": ("w1",), "up_proj": ("w3",), "down_proj": ("w2",)}
_HALVES = {"gate_up_proj": (("gate_proj", "w1"), ("up_proj", "w3"))}
# peft takes these for the experts or the router, unless the name of their holder comes first.
_AMBIGUOUS = ("gate", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3", "weight")
_ONLY_FOR_LAYERS = (
    *("use_dora", "lora_bias", "alora_invocation_tokens", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "nora")
LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


def stacked_experts(model: nn.Module) -> list[str]:
    """Returns the names of the parameters that hold one matrix for each expert."""
    return [name for name, weight in model.named_parameters() if weight.ndim == 3 and "expert" in name]


def replicated(names: Iterable[str], config: "LoraConfig") -> dict[str, str]:
    """Returns the names that `layer_replication` makes, each with the one that it comes from."""
    order = [layer for start, end in config.layer_replication or () for layer in range(start, end)]
    found: dict[str, str] = {}
    for name in names:
        if order and (number := LAYER_NUMBER.search(name)):
            places = (place for place, layer in enumerate(order) if layer == int(number[0]))
            found |= {LAYER_NUMBER.sub(str(place), name, count=1): name for place in places}
        else:
            found[name] = name
    return found


def as_layers(expert: str) -> list[str]:
    """Returns every name that stands for a stacked parameter, or for a half of it."""
    return _whole(expert) + [name for half in _halves(expert) for name in half]


def _whole(expert: str) -> list[str]:
    own = expert.rpartition(".")[2]
    return _in_holders(expert, (own, *_OTHER_NAMES.get(own, ())))


def _halves(expert: str) -> list[list[str]]:
    return [_in_holders(expert, names) for names in _HALVES.get(expert.rpartition(".")[2], ())]


def _in_holders(expert: str, names: Iterable[str]) -> list[str]:
    """Returns the names as those of layers of one expert, of all, or of the MLP."""
    path = expert.rpartition(".")[0]
    return [f"{holder}.{name}" for name in names for holder in (f"{path}.0", path, path.rpartition(".")[0])]


def unfit_for_experts(config: "LoraConfig") -> str | None:
    """Returns a setting with which peft adapts layers only."""
    if config.init_lora_weights not in _PLAIN_STARTS:
        return "init_lora_weights"
    return next((key for key in _ONLY_FOR_LAYERS if getattr(config, key, None)), None)


def _matches(config: "LoraConfig", targets: Collection[str] | str | None, names: Iterable[str]) -> bool:
    """Returns whether peft would adapt a layer of any of these names, if it were given `targets`."""
    from peft.tuners.tuners_utils import check_target_module_exists

    config = copy.copy(config)
    config.target_modules = ".*" if _is_all(targets) else targets
    return bool(targets) and any(check_target_module_exists(config, name) for name in names)


def _is_all(targets: object) -> bool:
    return isinstance(targets, str) and targets.lower() == "all-linear"


def is_targeted(config: "LoraConfig", expert: str) -> bool:
    """Returns whether `target_modules` would reach `expert` if it were linear layers."""
    names = as_layers(expert)
    if not all(_matches(config, ".*", [name]) for name in (*names, expert.rpartition(".")[0])):
        return False  # `exclude_modules` or `modules_to_save` names it.
    return _matches(config, config.target_modules, names)


def spell_out(base: PreTrainedModel, config: "LoraConfig") -> dict[str, Any]:
    """Returns the settings that name exactly what `config` means in a model with stacked experts."""
    if not (experts := replicated(stacked_experts(base), config)):
        return {}
    modules = dict(base.named_modules())
    modules = {name: modules[origin] for name, origin in replicated(modules, config).items()}
    weights = list(replicated(dict(base.named_parameters()), config))
    targets, head = config.target_modules, base.get_output_embeddings()

    layers = [name for name in modules if name and _matches(config, targets, [name])]
    # transformers 5 has made routers bare weights too.
    routers = [x for x in layers if x.endswith(".gate") and f"{x}.weight" in weights]
    routers = [name for name in routers if not isinstance(modules[name], nn.Linear)]
    layers = [name for name in layers if name not in routers]
    if _is_all(targets):
        layers = [x for x in layers if isinstance(modules[x], nn.Linear) and modules[x] is not head]

    bare = [name for name in weights if _matches(config, config.target_parameters, [name])]
    shapes = {name: _shape(config, name, name in experts, False) for name in bare}
    if not unfit_for_experts(config):
        shapes |= {f"{name}.weight": _rank_and_alpha(config, [name]) for name in routers}
        for name in experts if config.target_parameters is None else ():
            if is_targeted(config, name):
                shapes[name] = _shape(config, name, True, _targets_halves(config, name))
    settings: dict[str, Any] = {"target_parameters": _endings(shapes, weights)}
    if targets is not None:  # Otherwise peft chooses the layers.
        shapes |= {name: _rank_and_alpha(config, [name]) for name in layers}
        settings |= dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
        settings["target_modules"] = _endings(layers, modules)
    for place, (key, usual) in enumerate((("rank_pattern", config.r), ("alpha_pattern", config.lora_alpha))):
        settings[key] = {
            re.escape(ending): value
            for value in sorted({shape[place] for shape in shapes.values()} - {usual})
            for ending in _endings([name for name in shapes if shapes[name][place] == value], shapes)
        } | (getattr(config, key) if targets is None else {})
    return settings


def _targets_halves(config: "LoraConfig", expert: str) -> bool:
    """Returns whether the targets name the gate and up matrices apart."""
    named = [_matches(config, config.target_modules, half) for half in _halves(expert)]
    if any(named) and not all(named) and not _matches(config, config.target_modules, [expert]):
        raise RecipeError(
            f"`model.peft_config.target_modules` names one half of {expert}, whose gate and up matrices "
            "share one adapter. Name both `gate_proj` and `up_proj`, or neither."
        )
    return bool(named) and all(named)


def _shape(config: "LoraConfig", name: str, is_expert: bool, by_halves: bool) -> tuple[int, float]:
    """Returns a bare weight's rank and alpha. Two halves add their ranks up, and keep their scale."""
    whole, halves = (_whole(name), _halves(name)) if is_expert else ([name], [])
    patterns = config.rank_pattern | config.alpha_pattern
    has_own_halves = any(_look_up(patterns, half) is not None for half in halves)
    if not (has_own_halves or (by_halves and _look_up(patterns, whole) is None)):
        return _rank_and_alpha(config, whole)
    gate, up = (_rank_and_alpha(config, half + whole) for half in halves)
    if gate != up:
        raise RecipeError(
            f"`model.peft_config`: the gate and up matrices of {name} share one adapter. Give `gate_proj` "
            "and `up_proj` the same values in `rank_pattern` and `alpha_pattern`."
        )
    return 2 * gate[0], gate[1] * (math.sqrt(2) if config.use_rslora else 2)


def _rank_and_alpha(config: "LoraConfig", names: list[str]) -> tuple[int, float]:
    rank, alpha = _look_up(config.rank_pattern, names), _look_up(config.alpha_pattern, names)
    return config.r if rank is None else int(rank), config.lora_alpha if alpha is None else alpha


def _look_up(patterns: dict[str, float], names: list[str]) -> float | None:
    """Returns the value of the first pattern that ends one of the names."""
    found = (key for key in patterns for name in names if re.fullmatch(rf"(.*\.)?({key})", name))
    return next(map(patterns.get, found), None)


def _endings(chosen: Collection[str], among: Iterable[str]) -> list[str]:
    """Returns the shortest endings of names that choose `chosen`, and no others."""

    def endings_of(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[start:]) for start in reversed(range(len(parts)))]

    others = {ending for name in {*among} - {*chosen} for ending in endings_of(name)} | {*_AMBIGUOUS}
    return sorted({next((x for x in endings_of(name) if x not in others), name) for name in chosen})
