"""This module learns whether a language model's own forward, round its backbone, reads pad positions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..core.calls import map_output, tensors_in
from ..core.declined import Declined
from ..modules.registry import mixers_as_defined
from ..probing import limits
from ..probing.branches import require_no_branch
from ..probing.code import first_foreign
from ..probing.probe import any_failure_declines, keeping_nothing, set_mode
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
    backbone, mask, leaves = twin.get_submodule(backbone_path), probe_mask(False), list[Tensor]()

    def as_leaf(x: Tensor) -> Tensor:
        leaves.append(x.detach().requires_grad_())
        return leaves[-1].clone()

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
            with _changing(backbone, as_leaf):
                output = arguments.pass_to(twin, labels=labels)
            if not isinstance(output, Mapping | tuple):
                return None
            loss = output.loss if hasattr(output, "loss") else _values(output)[0]
            grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
            if grads[0].any() and not any(x.reshape(*SHAPE, -1)[mask == 0].any() for x in grads):
                is_unread = not foreign or _never_reads_padding(
                    twin, backbone, {**arguments, "labels": labels}
                )
                return shift if is_unread else None
    return None


def _changing(backbone: nn.Module, change: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Changes each of the backbone's outputs that has a value for each token."""

    def if_for_tokens(x: Tensor) -> Tensor:
        return change(x) if x.is_floating_point() and x.numel() % math.prod(SHAPE) == 0 else x

    return backbone.register_forward_hook(lambda _, __, output: map_output(if_for_tokens, output))


def _never_reads_padding(twin: nn.Module, backbone: nn.Module, given: dict[str, Any]) -> bool:
    """Returns whether foreign code has no branch, and ignores NaNs and large values at pad positions."""
    real = given["attention_mask"] != 0

    def run(filler: float) -> object:
        torch.default_generator.manual_seed(0)
        with _changing(
            backbone, lambda x: x.reshape(*SHAPE, -1).where(real[..., None], filler).view(x.shape)
        ):
            return twin(**given)

    for training in (True, False):
        set_mode(twin, training)
        with torch.set_grad_enabled(training):
            require_no_branch(twin, (), given, SHAPE, [backbone], is_a_loss=True, is_replaced=False)
            if not all(_agree(run(0.0), run(filler), real) for filler in (math.nan, 1e4)):
                return False
    return True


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
