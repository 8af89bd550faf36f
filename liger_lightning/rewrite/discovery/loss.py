"""This module learns whether a language model's own forward, round its backbone, reads pad positions."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..core.calls import map_output, tensors_in
from ..core.declined import Declined
from ..modules.registry import mixers_as_defined
from ..probing import limits
from ..probing.code import first_foreign
from ..probing.probe import any_failure_declines, keeping_nothing
from ..probing.trace import SHAPE, DeterministicDropout, probe_mask
from .backbone import probe_inputs, stand_in_for


def has_a_value_for_each_token(x: Tensor, shape: tuple[int, ...]) -> bool:
    """Returns whether `x` is laid out by the batch's rows and length, or as router logits are."""
    return x.is_floating_point() and (x.shape[:2] == shape or (x.ndim == 2 and len(x) == shape[0] * shape[1]))


def outside_of(model: nn.Module, backbone_path: str) -> list[nn.Module]:
    """Returns the model's modules that are not in its backbone."""
    inside = set(model.get_submodule(backbone_path).modules())
    return [module for module in model.modules() if module not in inside]


def label_shift(model: nn.Module, backbone_path: str) -> int | None:
    """Returns how far ahead of a position its label lies, or None if the model reads pad positions.

    It may hand them on, in an output that has a value for each token: those can be computed on demand.
    """
    twin, maker = stand_in_for(model)
    limits.shrink([*maker.configs, *twin.modules()])
    mask, leaves, zeroes_padding = probe_mask(False), list[Tensor](), False

    def as_leaf(x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.numel() % mask.numel():
            return x
        if zeroes_padding:
            return (x.reshape(*SHAPE, -1) * mask[..., None]).view(x.shape)
        leaves.append(x.detach().requires_grad_())
        return leaves[-1].clone()

    twin.get_submodule(backbone_path).register_forward_hook(lambda _, __, output: map_output(as_leaf, output))
    arguments = probe_inputs(twin, mask, False)
    foreign = [module for module in outside_of(twin, backbone_path) if first_foreign([module]) is not None]
    with (
        mixers_as_defined(twin, in_a_probe=True),
        keeping_nothing(twin, foreign),
        any_failure_declines(),
        DeterministicDropout(),
    ):
        for shift in (1, 0):
            leaves.clear()
            labels = arguments["input_ids"].masked_fill(mask.roll(shift, 1) == 0, -100)
            random_state, output = torch.get_rng_state(), arguments.pass_to(twin, labels=labels)
            if not isinstance(output, Mapping | tuple):
                return None
            loss = output.loss if hasattr(output, "loss") else _values(output)[0]
            grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
            if grads[0].any() and not any(x.reshape(*SHAPE, -1)[mask == 0].any() for x in grads):
                zeroes_padding = True
                torch.set_rng_state(random_state)
                is_unread = not foreign or _agree(output, arguments.pass_to(twin, labels=labels), mask != 0)
                return shift if is_unread else None
    return None


def _values(output: object) -> list[Tensor]:
    if not isinstance(output, Mapping | tuple):
        raise Declined("its output is neither a mapping nor a tuple")
    return tensors_in(list(output.values()) if isinstance(output, Mapping) else output)


def _agree(first: object, second: object, real: Tensor) -> bool:
    """Returns whether two outputs are equal but for their pad positions."""
    for a, b in zip(_values(first), _values(second), strict=True):
        if has_a_value_for_each_token(a, SHAPE):
            a, b = a.reshape(*SHAPE, -1)[real], b.reshape(*SHAPE, -1)[real]
        if not torch.equal(a, b):
            return False
    return True
