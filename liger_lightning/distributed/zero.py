"""Has DeepSpeed's ZeRO-3 gather each layer's weights at once, which a block needs."""

import inspect

import torch
from torch import Tensor, nn

from .._compat.modules import is_gathered_by_zero
from .._compat.tensors import backward_id
from .layers import text_units

Call = tuple[tuple[object, ...], dict[str, object]]


def gather_by_layer(model: nn.Module) -> None:
    """Makes each layer one of ZeRO-3's leaf modules, so that it can run as a block.

    Call it after adding adapters, and before `deepspeed.initialize`. Each backward pass may then go through
    only one forward pass of the model.
    """
    from deepspeed.utils import set_z3_leaf_modules

    if not (layers := text_units(model)):
        raise ValueError(
            f"gather_by_layer found no Hugging Face model with layers in {type(model).__name__}."
        )
    if any(is_gathered_by_zero(layer) for layer in layers):
        raise ValueError("gather_by_layer must be called before deepspeed.initialize.")
    for layer in layers:
        set_z3_leaf_modules(layer, [type(layer)])
        layer.register_forward_pre_hook(_LeafInput(), with_kwargs=True)


class _LeafInput:
    """ZeRO-3 sums a leaf's gradients as soon as a call's positional inputs have theirs.

    That is too early if no such input needs one, which this hook mends, and if the layer has been called
    twice, which it refuses.
    """

    def __init__(self) -> None:
        self._last_pass: int | None = None

    def __call__(self, layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Call:
        if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())):
            return args, kwargs
        if not args:
            args = (kwargs.pop(list(inspect.signature(type(layer).forward).parameters)[1]),)
        x = args[0]
        assert isinstance(x, Tensor)
        x = x if x.requires_grad else x.detach().requires_grad_()
        x.register_hook(self._refuse_second_call)
        return (x, *args[1:]), kwargs

    def _refuse_second_call(self, grad: Tensor) -> None:
        earlier, self._last_pass = self._last_pass, backward_id()
        if earlier == self._last_pass:
            raise RuntimeError(
                "After gather_by_layer, ZeRO-3 cannot take one backward pass through several forward passes. "
                "Join their batches, or leave gather_by_layer out."
            )
