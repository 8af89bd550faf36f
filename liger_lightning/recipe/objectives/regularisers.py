"""Turns off what a model adds in training, where a score has to be exact: dropout and auxiliary losses.

Families keep these as modules, as numbers on a module, or as numbers in a config, under names of their own.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn
from transformers import PretrainedConfig

_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_DROPOUT, _JITTER, _LOSS_WEIGHT = (re.compile(word) for word in ("drop", "jitter", "_loss_coef"))


class ModelSetting(NamedTuple):
    """This is a number above zero that a module or a config holds."""

    owner: nn.Module | PretrainedConfig
    name: str
    value: float


def _settings(model: nn.Module, pattern: re.Pattern[str]) -> list[ModelSetting]:
    owners = {id(module): module for module in model.modules()}
    configs: dict[int, PretrainedConfig] = {}
    waiting = [vars(module).get("config") for module in owners.values()]
    while waiting:
        if isinstance(config := waiting.pop(), PretrainedConfig) and id(config) not in configs:
            configs[id(config)] = config
            waiting += vars(config).values()
    return [
        ModelSetting(owner, name, value)
        for owner in (*owners.values(), *configs.values())
        for name, value in vars(owner).items()
        if type(value) in (float, int) and value > 0 and pattern.search(name)
    ]


def dropout_rates(model: nn.Module) -> list[ModelSetting]:
    """Returns every rate at which the model drops something in training."""
    modules = [ModelSetting(x, "p", x.p) for x in model.modules() if isinstance(x, _DROPOUT_MODULES) and x.p]
    return modules + [setting for setting in _settings(model, _DROPOUT) if setting.value < 1]


def turn_off_dropout(model: nn.Module) -> None:
    """Sets each rate to zero. Evaluation mode would do that too, but also end gradient checkpointing."""
    for owner, name, _ in dropout_rates(model):
        setattr(owner, name, 0.0)


def jittering_modules(model: nn.Module) -> list[nn.Module]:
    """Returns the routers that add noise in training. Some also route by that number, so it must stay."""
    return [owner for owner, _, _ in _settings(model, _JITTER) if isinstance(owner, nn.Module)]


def auxiliary_loss_weights(model: nn.Module) -> list[ModelSetting]:
    """Returns the weights of what the model adds to its cross-entropy, such as a router's loss."""
    return _settings(model, _LOSS_WEIGHT)


@contextmanager
def zeroed(settings: list[ModelSetting]) -> Iterator[None]:
    try:
        for owner, name, _ in settings:
            setattr(owner, name, 0.0)
        yield
    finally:
        for owner, name, value in settings:
            setattr(owner, name, value)
