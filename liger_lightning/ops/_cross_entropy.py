"""Cross-entropy of logits that the caller already holds."""

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ._autograd import Context, FusedFunction, Gradients
from ._backend import Backend, launch_directly
from ._criterion import Criterion, count_targets


class _Fused(FusedFunction):
    @staticmethod
    def forward(
        ctx: Context, logits: Tensor, target: Tensor, criterion: Criterion, prediction: Tensor | None
    ) -> Tensor:
        loss = logits.new_empty(target.shape, dtype=torch.float32)
        stats = loss.new_empty((len(target), 3))
        criterion.run_kernel(logits, target, stats, loss, prediction)
        ctx.save_for_backward(logits, target, stats)
        ctx.criterion = criterion
        return loss

    @staticmethod
    def backward(ctx: Context, upstream: Tensor) -> Gradients:
        logits, target, stats = ctx.saved_tensors
        grad = logits.new_empty(logits.shape)
        ctx.criterion.run_kernel(logits, target, stats, upstream=upstream, grad=grad)
        return grad, None, None, None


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
    """Cross-entropy, in fp32, of `logits` (..., classes) against `target` (...). The logits are unchanged.

    Logits are multiplied by `logit_scale`, then capped to `softcap * tanh(z / softcap)`. `z_loss` adds that
    multiple of each row's squared log-sum-exp. The mean over no targets is zero. With `return_accuracy`,
    returns `(loss, share of the counted targets that are their row's argmax)`.
    """
    criterion = Criterion(weight, ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap)
    criterion.check_shapes(logits.shape[:-1], logits.shape[-1], target)
    rows, flat = logits.reshape(target.numel(), logits.shape[-1]), target.contiguous().view(-1)
    if launch_directly(backend, logits):
        count_targets(flat, rows.shape[1], ignore_index)
        prediction = torch.empty_like(flat) if return_accuracy else None
        loss = _Fused.apply(kernels.launch.dense_last(rows), flat, criterion, prediction)
    else:
        prediction = criterion.shaped(rows.detach()).argmax(-1) if return_accuracy else None
        loss = criterion.definition(rows, flat)
    loss = loss.view(target.shape) if reduction == "none" else loss.sum() * criterion.share(flat, loss.dtype)
    return loss if prediction is None else (loss, criterion.accuracy(prediction, flat))
