"""Defines what stands in `.grad` between a weight's update in the backward pass and `step`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import NO_TORCH_FUNCTION, wrapper_tensor

_aten = torch.ops.aten
ONE_PASS = "Run each step's batch in one backward pass"


def refusal(what: str, mend: str) -> str:
    return (
        f"AdamW(in_backward=True) updates each weight as its gradient arrives, so {what}. "
        f"{mend}, or use in_backward=False."
    )


_READING = refusal(
    "the gradient is gone, and cannot be read, changed or sent. This step has been applied without that",
    "Leave .grad alone until step(), and use no DistributedDataParallel",
)
_REFUSALS = {
    "add": refusal("it cannot accumulate. The last backward pass has been applied", ONE_PASS),
    "mul": refusal("it cannot clip or scale. This step has been applied unchanged", "Turn clipping off"),
    "norm": refusal(
        "it cannot clip, and has kept no such norm. This step has been applied unclipped",
        "Turn clipping off, and pass max_grad_norm=float('inf') to AdamW if the 2-norm is logged",
    ),
    "unscale": refusal("a GradScaler comes too late. This step has run on scaled gradients", "Train in bf16"),
}


class AppliedGradient(Tensor):
    """This is a gradient that has been applied and freed. It has no storage, and every use of it is an error.

    Only its 2-norm can be read, if that was measured, and it may be multiplied by 1. transformers' Trainer
    does both in order to log the norm.
    """

    __torch_function__ = NO_TORCH_FUNCTION
    is_applied = True  # The monitors go by this.
    _squares: Tensor | None

    @staticmethod
    def __new__(cls: type["AppliedGradient"], like: Tensor, squares: Tensor | None) -> "AppliedGradient":
        """`squares` add up to the square of the norm."""
        self = wrapper_tensor(cls, like.shape, dtype=like.dtype, device=like.device)
        self._squares = squares
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AppliedGradient(shape={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        own, *rest = args
        if func is _aten.detach.default:
            return cls(own, own._squares)
        if func is _aten.linalg_vector_norm.default and rest in ([], [2]) and own._squares is not None:
            return own._squares.sum().sqrt().to((kwargs or {}).get("dtype") or own.dtype)
        if func is _aten.mul_.Tensor and not isinstance(rest[0], cls):
            factor = torch.as_tensor(rest[0])
            if ((factor == 1) | factor.isnan()).all():  # A norm that is not finite is the guard's to report.
                return own
        words = func.__name__.partition(".")[0].split("_")
        raise RuntimeError(next((_REFUSALS[word] for word in words if word in _REFUSALS), _READING))


def clear(params: Iterable[Tensor]) -> None:
    for param in params:
        if isinstance(param.grad, AppliedGradient):
            param.grad = None
