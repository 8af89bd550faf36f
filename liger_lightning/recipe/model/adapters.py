"""Puts a recipe's LoRA adapters on a model, through peft."""

import dataclasses
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ..._compat.peft import refuses_lora
from ..config.schema import Model
from ..errors import RecipeError, require, unknown_key
from .adapter_experts import spell_out
from .models import errors_as
from .towers import freeze_tower, without_tower

if TYPE_CHECKING:
    from peft import LoraConfig

_MEND = "`target_modules: all-linear` fits every model."
_MEND_FOR_EXPERTS = (
    "The targets reach this model's experts. Remove that setting, or name only attention's projections."
)


def adapts_experts(model: nn.Module) -> bool:
    """Returns whether peft has put an adapter on a bare parameter, as `target_parameters` asks."""
    return any(hasattr(module, "parameter_name") for module in model.modules())


def lora_config(peft_config: dict[str, Any]) -> "LoraConfig":
    """Returns peft's `LoraConfig` for a recipe's `model.peft_config`."""
    require("peft", "`model.peft_config`", "pip install peft")
    import peft

    settings = dict(peft_config)
    for key, only in (("peft_type", "LORA"), ("task_type", "CAUSAL_LM")):
        if str(given := settings.pop(key, only)).upper() != only:
            raise RecipeError(f"`model.peft_config.{key}: {given}` is not supported. Use {only}.")
    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    for key in settings.keys() - known:
        raise unknown_key(f"model.peft_config.{key}", known)
    with errors_as("model.peft_config", _MEND):
        return peft.LoraConfig(task_type="CAUSAL_LM", **settings)


def add_adapters(base: PreTrainedModel, settings: Model) -> nn.Module:
    """Returns `base` inside peft's wrapper, or `base` itself if there is no `peft_config`."""
    if (peft_config := settings.peft_config) is None:
        freeze_tower(base, settings)
        return base
    if settings.complete_peft_config:
        peft_config = _without_refused(base, peft_config | without_tower(base, settings))
    with errors_as("model.peft_config", _MEND):
        exact = spell_out(base, lora_config(peft_config)) if settings.complete_peft_config else {}
    config = lora_config(peft_config | exact)
    import peft

    targets_experts = bool(config.target_parameters)
    dropout = config.lora_dropout
    if targets_experts:  # peft has no dropout for them, and would refuse it for the whole model.
        config.lora_dropout = 0.0
    with errors_as("model.peft_config", _MEND_FOR_EXPERTS if targets_experts else _MEND):
        if ranges := peft_config.get("layer_replication"):
            _repeat_layer_settings(
                base.config, [layer for start, end in ranges for layer in range(start, end)]
            )
        model = peft.get_peft_model(base, config)
        if "target_modules" in exact:  # peft shortens a long list, to names that it would later misread.
            model.active_peft_config.target_modules = set(exact["target_modules"])
        for layer in model.modules() if targets_experts and dropout else ():
            if isinstance(layer, peft.tuners.lora.LoraLayer) and not hasattr(layer, "parameter_name"):
                layer.lora_dropout[model.active_adapter] = nn.Dropout(dropout).train(layer.training)
    _refuse_misread(model, exact.get("target_modules", ()))
    freeze_tower(base, settings)  # Adapters that are taken as they were written may lie in it.
    return model


def _refuse_misread(model: Any, targets: Iterable[str]) -> None:
    """Refuses a model in which peft has taken the name of a dense MLP's layer for the experts'."""
    adapted = [f".{name}" for name in model.base_model.targeted_module_names]
    for target in targets:
        if not any(name.endswith(f".{target}") for name in adapted):
            raise RecipeError(
                f"`model.peft_config.target_modules`: this version of peft takes the layer `{target}` for "
                "the experts, and would adapt other weights than those named. Run "
                '`pip install "peft>=0.22"`, or name only attention\'s projections.'
            )


def _without_refused(base: PreTrainedModel, peft_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings, in which `all-linear` leaves out the layers that peft refuses in this model."""
    if str(lora_config(peft_config).target_modules).lower() != "all-linear":
        return peft_config
    names = {name.rpartition(".")[2] for name, x in base.named_modules() if isinstance(x, nn.Linear)}
    if not (refused := sorted(name for name in names if refuses_lora(base, name))):
        return peft_config
    given = peft_config.get("exclude_modules") or []
    if isinstance(given, str):
        patterns = [f"(?:{given})", *(rf".*\.{re.escape(name)}" for name in refused)]
        return peft_config | {"exclude_modules": "|".join(patterns)}
    return peft_config | {"exclude_modules": [*given, *refused]}


def _repeat_layer_settings(config: PretrainedConfig, layers: list[int]) -> None:
    """Repeats what the config lists for each layer, such as a window, since peft repeats only the layers."""
    for name, value in list(vars(config).items()):
        if "layer" in name and isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(config, name, [value[layer] for layer in layers])
