"""Builds what a run trains: on its device or in shards, with its adapters and starting weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..storage.reading import load_weights
from .blueprint import Blueprint
from .in_parts import place_in_parts
from .placed import Placed
from .placement import Placement


def place(blueprint: Blueprint, hold: Callable[[Any], nn.Module], placement: Placement) -> Placed:
    """The model on this rank's device, or its shards. `hold` puts an objective's own parts round it."""

    def build(device: torch.device) -> nn.Module:
        loaded = blueprint.starting_weights()
        has_heads = any(name.startswith("medusa.") for name in loaded)
        if not (has_heads and hasattr(hold(blueprint.hollow()), "medusa")):
            return hold(blueprint.build(device, loaded))
        held = hold(blueprint.build(device, {}))
        load_weights(held, loaded, blueprint.weights_from)
        return held

    ranks = placement.ranks
    if not placement.is_sharded:
        return Placed(build(ranks.device), placement)
    if isinstance(outcome := place_in_parts(blueprint, hold, placement), Placed):
        return outcome
    if ranks.is_main:
        print(f"Notice: rank 0 builds the whole model in host memory, since {outcome}", flush=True)
    built = []
    ranks.on_main(lambda: built.append(build(torch.device("cpu"))))
    return Placed(built.pop() if built else hold(blueprint.hollow()), placement)


def build_trainee(blueprint: Blueprint, hold: Callable[[Any], nn.Module], placement: Placement) -> Placed:
    """Returns the model as it is before a run's first step."""

    def for_training(model: Any) -> nn.Module:
        if placement.checkpoints_activations:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return hold(model).train()

    return place(blueprint, for_training, placement)
