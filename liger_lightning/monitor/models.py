"""Finds the Hugging Face model, and its parameters, inside whatever a trainer holds."""

import re
import sys
from collections.abc import Iterable
from typing import Any, Protocol, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat.training import sparse_values
from .._compat.wrappers import local_part, plain_name

_NOT_CAUSAL = re.compile(r"For(MaskedLM|TokenClassification|SequenceClassification|QuestionAnswering)")


class Config(Protocol):
    """This is the part of a transformers config that every family has."""

    name_or_path: str

    def get_text_config(self) -> "Config": ...


def trained_model(root: nn.Module) -> nn.Module | None:
    """Returns the outermost transformers model with a trainable parameter, which a teacher has not."""
    for module in root.modules():
        is_hugging_face = any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
        if is_hugging_face and any(parameter.requires_grad for parameter in module.parameters()):
            return module
    return None


def config_of(model: nn.Module) -> Config:
    return cast(Config, model.config)


def layer_configs(config: Config) -> list[Config]:
    """Returns a config for each layer. Where layers differ, transformers gives no one value for them all."""
    config = config.get_text_config()
    if getattr(config, "is_heterogeneous", False):
        return list(first_setting(config, "per_layer_config"))
    count = first_setting(config, "num_hidden_layers", "n_layers", "n_layer")
    return [config] * count if isinstance(count, int) else []


def is_causal(model: nn.Module | None) -> bool:
    """Returns whether each token sees only those before it, and predicts the next one's label."""
    if model is None:
        return True
    return not (
        getattr(model.config, "is_encoder_decoder", False) or _NOT_CAUSAL.search(type(model).__name__)
    )


def first_setting(config: object, *names: str) -> Any:
    """Returns the first of `names` that the config sets. Families name one thing in several ways."""
    return next((value for name in names if (value := getattr(config, name, None))), None)


def put_back_shards(root: nn.Module) -> None:
    """Frees what FSDP2 left gathered after an evaluation. Until then, modules hold copies of weights."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in root.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def named_parameters(root: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in root.named_parameters()}


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Returns `.grad`, unless an update in the backward pass has applied and freed it."""
    gradient = parameter.grad
    return None if getattr(gradient, "is_applied", False) else gradient


def local_values(tensor: Tensor) -> Tensor:
    """Returns the numbers that this rank holds."""
    tensor = local_part(tensor)
    return sparse_values(tensor) if tensor.is_sparse else tensor
