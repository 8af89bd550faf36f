"""Finds vision and audio wrappers, of which transformers loads only the language model for some families."""

import copy
from dataclasses import dataclass

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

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
