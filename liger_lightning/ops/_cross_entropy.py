"""This module computes the cross-entropy of logits that the caller already holds."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ._autograd import Context, FusedFunction, Gradients
from ._backend import (
    Backend,
    Implementation,
    OnTriton,
    fused_backend,
)
from ._chunked_head import score_by_definition
from ._criterion import Criterion, count_targets


class TorchCrossEntropy(Implementation):
    def score_chunk(
        self,
        criterion: Criterion,
        logits: Tensor,
        target: Tensor,
        loss: Tensor,
        prediction: Tensor | None,
        upstream: Tensor | None,
    ) -> None:
        """Fills `loss` and `prediction`. Given the losses' gradient, it replaces the logits by theirs."""
        if prediction is not None:
            prediction.copy_(criterion.predictions(logits, target))
        score_by_definition(partial(criterion.definition, target=target), logits, loss, upstream)


class TritonCrossEntropy(OnTriton, TorchCrossEntropy):
    def forward(
        self, criterion: Criterion, logits: Tensor, target: Tensor, prediction: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns each row's loss and its statistics for `backward`, and fills `prediction`."""
        loss = logits.new_empty(target.shape, dtype=torch.float32)
        stats = loss.new_empty((len(target), 3))
        _launch(criterion, logits, target, stats, loss, prediction, None, None)
        return loss, stats

    def backward(
        self, criterion: Criterion, upstream: Tensor, logits: Tensor, target: Tensor, stats: Tensor
    ) -> Tensor:
        grad = logits.new_empty(logits.shape)
        _launch(criterion, logits, target, stats, None, None, upstream, grad)
        return grad

    def score_chunk(
        self,
        criterion: Criterion,
        logits: Tensor,
        target: Tensor,
        loss: Tensor,
        prediction: Tensor | None,
        upstream: Tensor | None,
    ) -> None:
        stats, grad = loss.new_empty((len(loss), 3)), None if upstream is None else logits
        _launch(criterion, logits, target, stats, loss, prediction, upstream, grad)


BACKENDS = (TritonCrossEntropy(), TorchCrossEntropy())


def _launch(
    criterion: Criterion,
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    loss: Tensor | None,
    prediction: Tensor | None,
    upstream: Tensor | None,
    grad: Tensor | None,
) -> None:
    kernels.cross_entropy.run(
        logits,
        target,
        stats,
        loss=loss,
        prediction=prediction,
        upstream=upstream,
        grad=grad,
        class_weight=None if criterion.class_weight is None else criterion.class_weight.contiguous(),
        ignore_index=criterion.ignore_index,
        label_smoothing=float(criterion.label_smoothing),
        z_loss=float(criterion.z_loss),
        logit_scale=float(criterion.logit_scale),
        softcap=None if criterion.softcap is None else float(criterion.softcap),
    )


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context,
        logits: Tensor,
        target: Tensor,
        criterion: Criterion,
        prediction: Tensor | None,
        fused: TritonCrossEntropy,
    ) -> Tensor:
        loss, stats = fused.forward(criterion, logits, target, prediction)
        ctx.save_for_backward(logits, target, stats)
        ctx.criterion, ctx.fused = criterion, fused
        return loss

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> Gradients:
        fused: TritonCrossEntropy = ctx.fused
        return fused.backward(ctx.criterion, upstream, *ctx.saved_tensors), None, None, None, None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_accuracy: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Returns the fp32 cross-entropy of `logits` (..., classes) against `target` (...).

    The logits are unchanged.

    Logits are multiplied by `logit_scale`, then capped to `softcap * tanh(z / softcap)`. `z_loss` adds that
    multiple of each row's squared log-sum-exp. The mean over no targets is zero. With `return_accuracy`,
    returns `(loss, share of the counted targets that are their row's argmax)`.
    """
    criterion = Criterion(weight, ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    criterion.check_shapes(logits.shape[:-1], logits.shape[-1], target)
    rows, flat = logits.reshape(target.numel(), logits.shape[-1]), target.contiguous().view(-1)
    if fused := fused_backend(BACKENDS, logits, backend):
        count_targets(flat, rows.shape[1], ignore_index)
        prediction = torch.empty_like(flat) if return_accuracy else None
        loss = _Fused.apply(kernels.launch.dense_last(rows), flat, criterion, prediction, fused)
    else:
        prediction = criterion.shaped(rows.detach()).argmax(-1) if return_accuracy else None
        loss = criterion.definition(rows, flat)
    loss = loss.view(target.shape) if reduction == "none" else loss.sum() * criterion.share(flat, loss.dtype)
    return loss if prediction is None else (loss, criterion.accuracy(prediction, flat))
