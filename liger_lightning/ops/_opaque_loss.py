"""Linear cross-entropy is one operator in torch.compile's graph, since its chunks depend on the data."""

from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import with_autograd
from ._autograd import Context, Gradients, refuse_second_derivative
from ._criterion import Criterion
from ._precision import matmul_dtype, without_autocast
from ._scores import score

_SETTINGS = "int ignore_index, str reduction, float smoothing, float z_loss, float scale, float? softcap"
_ARGUMENTS = (
    f"Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? classes, str backend, {_SETTINGS}"
)


@torch.library.custom_op(
    "liger_lightning::linear_cross_entropy", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)"
)
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Tensor | None,
    backend: str,
    *rest: Any,
) -> tuple[Tensor, Tensor | None]:
    with torch.no_grad(), without_autocast(hidden):
        loss, _, prediction = score(hidden, weight, bias, target, Criterion(classes, *rest), backend, True)
    return loss, prediction


@_forward.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    classes: Tensor | None,
    backend: str,
    *rest: Any,
) -> tuple[Tensor, Tensor | None]:
    shape = target.shape if Criterion(None, *rest).reduction == "none" else ()
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    return hidden.new_empty(shape, dtype=dtype), target.new_empty(target.shape)


@torch.library.custom_op(
    "liger_lightning::linear_cross_entropy_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, bool[] wants, {_ARGUMENTS}) -> Tensor[]",
)
def _backward(upstream: Tensor, wants: list[bool], *arguments: Any) -> list[Tensor]:
    target, classes, backend, *rest = arguments[3:]
    with with_autograd(), without_autocast(upstream):
        leaves = [
            x.detach().requires_grad_() if want else x for x, want in zip(arguments, wants, strict=False)
        ]
        loss = score(*leaves, target, Criterion(classes, *rest), backend, False).loss  # type: ignore[call-arg]
        grads = torch.autograd.grad(
            loss, [x for x, want in zip(leaves, wants, strict=True) if want], upstream
        )
    return [grad.contiguous() for grad in grads]


@_backward.register_fake
def _(upstream: Tensor, wants: list[bool], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, want in zip(arguments, wants, strict=False) if want]


def _save(ctx: Context, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.rest = inputs[5:]


def _gradients(ctx: Context, upstream: Tensor, _: Tensor) -> Gradients:
    wants = list(ctx.needs_input_grad[:3])
    grads = iter(_backward(upstream, wants, *ctx.saved_tensors, *ctx.rest))
    return *(next(grads) if want else None for want in wants), None, None, *(None for _ in ctx.rest)


_forward.register_autograd(_gradients, setup_context=_save)
_backward.register_autograd(lambda *_: refuse_second_derivative())


def opaque_score(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, criterion: Criterion, backend: str
) -> tuple[Tensor, Tensor]:
    """Returns the loss and each row's argmax. The backward pass builds each chunk of logits again."""
    c, inputs = criterion, (hidden.to(matmul_dtype(hidden)), weight.to(matmul_dtype(weight)), bias, target)
    settings = c.ignore_index, c.reduction, c.label_smoothing, c.z_loss, c.logit_scale, c.softcap
    return _forward(*inputs, c.class_weight, backend, *settings)
