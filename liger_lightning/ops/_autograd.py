"""This module holds the base class of every autograd function in the package.

A backward pass that runs kernels records nothing, so autograd would take its results for constants, and a
second derivative would silently lack their terms. `once_differentiable` does not prevent that: it acts only
if the incoming gradient needs a gradient, and `torch.autograd.grad` never visits the node that it adds.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from .._compat.tensors import apply_with_weights, is_batched_gradient, is_transformed, versions_of

_ADVICE = (
    "For a rewritten model, call liger_lightning.revert(model) first. For an op, a module or a loss, pass "
    "backend='torch'."
)

Gradients = tuple[Tensor | None, ...]


class Context(Protocol):
    """This is autograd's `ctx`. A function may keep its own settings on it, as attributes."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError(f"liger_lightning's fused code has no second derivative. {_ADVICE}")


def refuse_transform() -> NoReturn:
    raise RuntimeError(
        "liger_lightning's fused code supports neither torch.func, forward-mode AD nor batched gradients, "
        f"and has no second derivative. {_ADVICE}"
    )


def refuse_trained(**settings: object) -> None:
    """Kernels take these settings as plain numbers, so a tensor among them would silently go untrained."""
    for name, value in settings.items():
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(
                f"{name} is a tensor that requires a gradient, and fused ops give it none. Pass a number. To "
                "train a scale or a temperature, multiply the op's input by it."
            )


class Unchanged:
    """It holds weights that a backward pass reads, and that autograd has not saved."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self._versions = weights, versions_of(weights)

    def check(self) -> None:
        if versions_of(self.weights) != self._versions:
            raise RuntimeError(
                "A layer's weight was modified by an inplace operation between a forward pass and its "
                "backward pass. Step the optimizer, or load weights, after the backward pass."
            )


def pull_back(function: Callable[..., Tensor], dy: Tensor, *inputs: Tensor | None) -> list[Any]:
    """Returns `function`'s output, and then each input's gradient. That of None is None."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        y = function(*leaves).to(dy.dtype)
    grads = iter(torch.autograd.grad(y, [x for x in leaves if x is not None], dy))
    return [y.detach(), *(None if x is None else next(grads) for x in leaves)]


class FusedFunction(torch.autograd.Function):
    """This is an autograd function whose higher derivatives are right, or else an error that says what to do.

    `create_graph=True` works if every input that is not a leaf is saved as it was given, or an output is
    saved. The error then waits until the gradients are differentiated. Otherwise it comes at once.
    """

    # A subclass sets this if its backward pass is made of operations that autograd and vmap can follow.
    has_second_derivative = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "backward" in vars(cls) and not cls.has_second_derivative:
            cls.backward = staticmethod(_guarded(cls.backward))  # type: ignore[method-assign]

    @classmethod
    def apply(cls, *args: object) -> Any:
        if is_transformed():
            refuse_transform()
        return super().apply(*args)

    @classmethod
    def apply_with(cls, inputs: tuple[object, ...], weights: list[Tensor]) -> Any:
        """Does `apply(*inputs, *weights)`, which would take the host a microsecond for each weight."""
        if is_transformed():
            refuse_transform()
        return apply_with_weights(cls, inputs, weights)

    @classmethod
    def run(cls, *args: object) -> Any:
        """Does what `apply` does, but skips autograd where no argument needs a gradient.

        It is for a `forward` that launches kernels on its arguments, and only stores things in `ctx`.
        """
        for x in args:
            if isinstance(x, Tensor) and x.requires_grad:
                return cls.apply(*args)
        return cls.forward(_Unrecorded(), *args)


class _Unrecorded:
    """This stands for the `ctx` of a call that has no backward pass."""

    def save_for_backward(self, *_: Tensor | None) -> None:
        pass


def _guarded(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    @wraps(backward)
    def guarded(ctx: Context, *grads: Tensor | None) -> Gradients:
        if is_transformed() or any(map(is_batched_gradient, grads)):
            refuse_transform()
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        unpacked = _Unpacked(ctx)
        sources = [x for x in (*grads, *_links_to_inputs(unpacked)) if x is not None and x.requires_grad]
        with torch.no_grad():
            results = backward(unpacked, *grads)
        results = results if isinstance(results, tuple) else (results,)
        return tuple(None if x is None else _Undifferentiable.apply([x], *sources) for x in results)

    return guarded


class _Unpacked:
    """This stands for a `ctx` whose saved tensors have been read. A checkpoint allows only one reading."""

    def __init__(self, ctx: Context) -> None:
        vars(self).update(_ctx=ctx, saved_tensors=ctx.saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)


def _links_to_inputs(ctx: _Unpacked) -> Sequence[Tensor]:
    """Returns tensors from which autograd reaches every input, so that no second pass skips the error."""
    links = [x for x in ctx.saved_tensors if x is not None and x.requires_grad]
    nodes = [x.grad_fn for x in links if x.grad_fn is not None]
    # A saved output leads to all inputs, and a saved cast or copy leads to its original.
    reached = {*nodes, *(earlier for node in nodes for earlier, _ in node.next_functions)}
    for node, _ in ctx.next_functions:
        if hasattr(node, "variable"):
            links.append(node.variable)
        elif node is not None and node not in reached:
            refuse_second_derivative()
    return links


class _Undifferentiable(FusedFunction):
    """This passes a gradient on, and raises an error if it is differentiated with respect to `sources`."""

    has_second_derivative = True  # Its backward pass refuses for itself.

    @staticmethod
    def forward(ctx: Context, gradient: list[Tensor], *sources: Tensor) -> Tensor:
        return gradient[0].detach()

    @staticmethod
    def backward(ctx: Context, _: Tensor) -> NoReturn:
        refuse_second_derivative()
