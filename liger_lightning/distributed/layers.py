"""Finds a model's layers, and chooses which of them are FSDP units."""

from collections import Counter

from torch import nn

from .unused_weights import tower_weights


def layer_lists(root: nn.Module, in_model: bool = False) -> list[nn.ModuleList]:
    """Returns the outermost lists of composite modules in each Hugging Face model."""
    in_model = in_model or hasattr(type(root), "get_input_embeddings")
    if in_model and isinstance(root, nn.ModuleList) and all(list(member.children()) for member in root):
        return [root]
    return [found for child in root.children() for found in layer_lists(child, in_model)]


def largest_list(root: nn.Module) -> nn.ModuleList:
    """Returns the list of layers that has the most weights outside any tower."""
    tower = tower_weights(root)
    return max(
        layer_lists(root),
        key=lambda x: sum(weight.numel() for weight in x.parameters() if weight not in tower),
        default=nn.ModuleList(),
    )


def units(root: nn.Module) -> list[nn.Module]:
    """Returns each layer that shares no weight with the rest.

    All else forms the root's unit. So tied weights stay together, and the head is gathered once a step.
    """

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(root)
    layers = [(layer, uses(layer)) for members in layer_lists(root) for layer in members]
    return [layer for layer, own in layers if own and all(everywhere[key] == own[key] for key in own)]


def text_units(root: nn.Module) -> list[nn.Module]:
    """Returns FSDP2's units: those that every rank runs, whether or not it has images."""
    tower = tower_weights(root)
    return [layer for layer in units(root) if tower.isdisjoint(layer.parameters())]


def head_unit(root: nn.Module) -> tuple[nn.Module, nn.Module] | None:
    """Returns a language model's head and the backbone that feeds it, if the head can be a unit.

    It must be a plain linear layer whose weight nothing else shares.
    """
    models = [x for x in root.modules() if hasattr(type(x), "get_output_embeddings")]
    heads = {x.get_output_embeddings() for x in models} - {None}  # type: ignore[operator]
    lists = layer_lists(root)
    if len(heads) != 1 or len(lists) != 1 or type(head := heads.pop()) is not nn.Linear:
        return None
    if sum(weight is head.weight for _, weight in root.named_parameters(remove_duplicate=False)) > 1:
        return None
    return head, next(x for x in root.modules() if any(child is lists[0] for child in x.children()))
