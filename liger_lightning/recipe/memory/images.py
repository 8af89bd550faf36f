"""Estimates what a microbatch's images add to a step's memory: their pixel values, and the tower's work."""

from typing import NamedTuple

from torch import nn

from ... import distributed

_PIXEL_BYTES = 4


class ImageBytes(NamedTuple):
    kept: int  # Until the backward pass.
    working: int  # While one of the tower's layers runs, before the language model has started.


def image_bytes(model: nn.Module, values: int, work: int, recomputes: bool) -> ImageBytes:
    """Returns the bytes for `values` pixel values. `work` is the size of a value in the matrix products.

    A layer holds about what its linear layers read and write, for each patch.
    """
    if not values:
        return ImageBytes(0, 0)
    tower = distributed.tower_weights(model)
    own = [
        (name, x) for name, x in model.named_modules() if not tower.isdisjoint(x.parameters(recurse=False))
    ]
    # The first layer that reads its input is the one that embeds a patch. Audio towers are listed apart.
    seeing = [(name, x) for name, x in own if "audio" not in name]
    readers = [x for _, x in seeing if isinstance(x, nn.Linear | nn.Conv2d | nn.Conv3d)]
    if not readers:
        return ImageBytes(0, 0)
    patches = values // readers[0].weight[0].numel()
    layers: dict[str, int] = {}
    for name, module in seeing:
        if isinstance(module, nn.Linear) and (layer := _layer_of(name)) and ".lora_" not in name:
            layers[layer] = layers.get(layer, 0) + patches * work * (module.in_features + module.out_features)
    pixels, largest = values * _PIXEL_BYTES, max(layers.values(), default=0)
    if not any(weight.requires_grad for weight in tower):
        return ImageBytes(pixels, largest)
    if recomputes:
        return ImageBytes(pixels + len(layers) * patches * work * len(readers[0].weight), largest)
    return ImageBytes(pixels + sum(layers.values()), largest)


def _layer_of(name: str) -> str:
    """Returns a module's name up to its first number, or nothing if it lies in no list."""
    parts = name.split(".")
    return next((".".join(parts[: n + 1]) for n, part in enumerate(parts) if part.isdigit()), "")
