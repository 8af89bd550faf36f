"""Finds a model's layers, and chooses which of them are FSDP units."""

from collections import Counter

from torch import nn


def layer_lists(root: nn.Module, in_model: bool = False) -> list[nn.ModuleList]:
    """Returns the outermost lists of composite modules in each Hugging Face model."""
    in_model = in_model or hasattr(type(root), "get_input_embeddings")
    if in_model and isinstance(root, nn.ModuleList) and all(list(member.children()) for member in root):
        return [root]
    return [found for child in root.children() for found in layer_lists(child, in_model)]


def units(root: nn.Module) -> list[nn.Module]:
    """Returns each layer that shares no weight with the rest.

    All else forms the root's unit. So tied weights stay together, and the head is gathered once a step.
    """

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(root)
    layers = [(layer, uses(layer)) for members in layer_lists(root) for layer in members]
    return [layer for layer, own in layers if own and all(everywhere[key] == own[key] for key in own)]
