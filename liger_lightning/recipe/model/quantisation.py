"""Decides what a recipe makes of a quantised checkpoint or of `load_in_4bit`, before any weights load."""

import re
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from ... import distributed
from ..._compat.extras import install_command
from ..config.parse import Notices
from ..config.schema import Model
from ..errors import RecipeError, require
from . import four_bit

_DEQUANTISED = ("mxfp4", "fp8")  # transformers can load these as ordinary weights.


def stored_settings(config: PretrainedConfig) -> dict[str, Any]:
    return getattr(config, "quantization_config", None) or {}


def is_stored_packed(config: PretrainedConfig) -> bool:
    return bool(stored_settings(config).get("load_in_4bit"))


def is_dequantised(config: PretrainedConfig) -> bool:
    return stored_settings(config).get("quant_method") in _DEQUANTISED


def forget(config: PretrainedConfig) -> PretrainedConfig:
    """Makes it the config of the same model with ordinary weights."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def settle_stored(model: Model, config: PretrainedConfig, notices: Notices) -> None:
    if not model.pretrained:
        forget(config)
    if not (stored := stored_settings(config)):
        return
    source, method = model.pretrained_model_name_or_path, stored.get("quant_method", "bitsandbytes")
    if is_dequantised(config):
        config.quantization_config = stored | {"dequantize": True}
        notices.add(
            "model.pretrained_model_name_or_path",
            f"its {method} weights are dequantised to {model.master_weights_dtype} as they load",
        )
    elif not is_stored_packed(config):
        bits = " to 8 bits" if stored.get("load_in_8bit") else ""
        raise RecipeError(
            f"{source} is quantised with {method}{bits}, which is "
            "not supported. Name its unquantised original, and for QLoRA set `model.load_in_4bit: true`."
        )


def cause(model: Model, config: PretrainedConfig) -> str | None:
    """Returns what asks for 4-bit weights, if anything does."""
    if is_stored_packed(config):
        return f"the 4-bit checkpoint {model.pretrained_model_name_or_path}"
    return "`model.load_in_4bit`" if model.load_in_4bit else None


def layers_to_pack(base: PreTrainedModel, model: Model, config: PretrainedConfig) -> tuple[str, ...]:
    """Returns the layers of the dense `base` to hold in 4 bits, by their names without adapters."""
    if not (asker := cause(model, config)):
        return ()
    require("bitsandbytes", asker, install_command("qlora"))
    layers = {name.replace(".base_layer", ""): x for name, x in four_bit.linear_layers(base).items()}
    # Adapters, the head, and layers of which peft trains a copy or reads the weight itself.
    whole: list[nn.Module] = [base.get_output_embeddings()]
    for name, module in base.named_modules():
        if ".lora_" in name or hasattr(module, "original_module") or hasattr(module, "parameter_name"):
            whole.append(module)
    kept = {weight for module in whole for weight in module.parameters()}
    skipped = stored_settings(config).get("llm_int8_skip_modules") if is_stored_packed(config) else None
    if not is_stored_packed(config):
        kept |= distributed.tower_weights(
            base
        )  # Text never reaches them, so the export has them as they were.
    names = tuple(
        name
        for name, layer in layers.items()
        if layer.weight not in kept
        and not any(name.endswith(key) or re.match(rf"{key}(\.|$)", name) for key in skipped or ())
    )
    if not names:
        raise RecipeError(f"{asker} finds no linear layer to hold in 4 bits. Use an unquantised model.")
    return names
