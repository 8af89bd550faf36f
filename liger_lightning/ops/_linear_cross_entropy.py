"""This module fuses a linear layer with its cross-entropy, without full logits."""

from typing import Any

import torch
from torch import Tensor

from ._backend import Backend
from ._criterion import Criterion
from ._opaque_loss import opaque_score
from ._scores import score


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_accuracy: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Returns `cross_entropy(F.linear(hidden, weight, bias), target)` without the full logits.

    Rows whose target is ignored cost no matrix product. The keywords are `cross_entropy`'s, with
    `class_weight` for its `weight`.
    """
    criterion = Criterion(
        class_weight, ignore_index, reduction, label_smoothing, z_loss, logit_scale, softcap
    )
    prediction: Any
    if torch.compiler.is_compiling():
        loss, prediction = opaque_score(hidden, weight, bias, target, criterion, backend)
    else:
        loss, _, prediction = score(hidden, weight, bias, target, criterion, backend, return_accuracy)
    return (loss, criterion.accuracy(prediction, target)) if return_accuracy else loss
