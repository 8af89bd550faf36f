"""Finds and freezes the towers of vision and audio wrappers, which transformers does not always load."""

import copy
import re
from dataclasses import dataclass

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from ... import distributed
from ..config.schema import Model
from .quantisation import forget


@dataclass
class MultimodalWrapper:
    skeleton: PreTrainedModel
    names: dict[str, str]  # The wrapper's name for each tensor of the language model.


def find_wrapper(config: PretrainedConfig, text_model: PreTrainedModel) -> MultimodalWrapper | None:
    """Returns the model that `config` describes, on the meta device, if `text_model` is only a part of it."""
    mapping = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(text_model.config) is type(config) or type(config) not in mapping:
        return None
    config, wrapper_class = forget(copy.deepcopy(config)), mapping[type(config)]
    config.text_config = copy.deepcopy(text_model.config)
    with torch.device("meta"):
        skeleton = wrapper_class(config)
    names: dict[str, str] = {}
    for child_name, child in text_model.named_children():
        is_head = child is text_model.get_output_embeddings()
        path = next(
            path
            for path, part in skeleton.named_modules()
            if (part is skeleton.get_output_embeddings() if is_head else type(part) is type(child))
        )
        names |= {f"{child_name}.{key}": f"{path}.{key}" for key in child.state_dict()}
    return MultimodalWrapper(skeleton, names)


def _frozen_weights(base: torch.nn.Module, settings: Model) -> set[torch.nn.Parameter]:
    """Text alone never reaches a tower, so only a run with images needs to freeze it."""
    return distributed.tower_weights(base) if settings.sees_images and not settings.trains_tower else set()


def freeze_tower(base: torch.nn.Module, settings: Model) -> None:
    for weight in _frozen_weights(base, settings):
        weight.requires_grad_(False)


def without_tower(base: torch.nn.Module, settings: Model) -> dict[str, str]:
    """Returns peft's `exclude_modules`, with the recipe's own, if adapters must stay out of a tower."""
    if not (frozen := _frozen_weights(base, settings)):
        return {}
    parts = [name for name, x in base.named_modules() if (own := set(x.parameters())) and own <= frozen]
    patterns = [rf"{re.escape(name)}(\..*)?" for name in parts if name.rpartition(".")[0] not in parts]
    given = (settings.peft_config or {}).get("exclude_modules") or []
    patterns += [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given]
    return {"exclude_modules": "|".join(f"(?:{pattern})" for pattern in patterns)}
