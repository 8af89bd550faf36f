"""Builds what a run trains: on its device or in shards, with its adapters and starting weights."""

from collections.abc import Callable

import torch
from torch import nn

from ..storage.reading import load_weights
from . import offloading
from .in_parts import place_in_parts, place_unread, to_be_filled
from .models import LanguageModel
from .placed import PlacedModel
from .placement import Placement
from .spec import ModelSpec
from .weight_groups import freeze


def place(spec: ModelSpec, hold: Callable[[LanguageModel], nn.Module], placement: Placement) -> PlacedModel:
    """Returns the model on this rank's device, or its shards.

    `hold` puts an objective's own parts round it.
    """

    def build(device: torch.device) -> nn.Module:
        loaded = spec.starting_weights()
        has_heads = any(name.startswith("medusa.") for name in loaded)
        if not (has_heads and hasattr(hold(spec.on_meta()), "medusa")):
            return hold(spec.build(device, loaded))
        held = hold(spec.build(device, {}))
        load_weights(held, loaded, spec.weights_from)
        return held

    ranks = placement.ranks
    if placement.offloads_weights:
        layers = offloading.FrozenLayers.of(hold(spec.on_meta()), spec)
        if share := offloading.share_for(layers, placement):
            offloading.require_host_room(layers.on_host(share))
            if isinstance(found := place_unread(spec, hold, placement), str):
                offloading.prepare_to_build_whole(spec, layers, found)
                found = PlacedModel(build(torch.device("cpu")), placement), {}
            return offloading.stream(*found, share, spec.base_skeleton.dtype)
    if not placement.is_sharded:
        return PlacedModel(build(ranks.device), placement)
    if isinstance(outcome := place_in_parts(spec, hold, placement), PlacedModel):
        return outcome
    if ranks.is_main:
        print(f"Notice: rank 0 builds the whole model in host memory, since {outcome}", flush=True)
    built = []
    ranks.on_main(lambda: built.append(build(torch.device("cpu"))))
    return PlacedModel(built.pop() if built else hold(to_be_filled(spec)), placement)


def build_trainee(
    spec: ModelSpec, hold: Callable[[LanguageModel], nn.Module], placement: Placement
) -> PlacedModel:
    """Returns the model as it is before a run's first step."""
    frozen: set[str] = set()

    def for_training(model: LanguageModel) -> nn.Module:
        if placement.checkpoints_activations:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        held = hold(model).train()
        frozen.update(freeze(held, spec.disable_grad))
        return held

    placed = place(spec, for_training, placement)
    # Checkpoints hold what `disable_grad` froze, so each loads into a recipe that freezes other weights.
    placed.trained = {
        name: x for name, x in placed.weights.items() if name in placed.trained or name in frozen
    }
    return placed
