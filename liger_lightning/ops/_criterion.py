"""Both cross-entropy ops share this: the loss of each row, its gradient, and the checks on targets."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ._autograd import refuse_trained
from ._precision import widened
from ._rows import on_the_host


def shaped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    z = widened(logits) if scale == 1 else widened(logits) * scale
    return z if softcap is None else softcap * torch.tanh(z / softcap)


@dataclass(frozen=True)
class Criterion:
    class_weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction={self.reduction!r} is unknown. Use 'mean', 'sum' or 'none'.")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"label_smoothing={self.label_smoothing} is out of range. Give 0 to 1.")
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap={self.softcap} is not positive. Give None for no cap.")
        if self.class_weight is not None and self.class_weight.requires_grad:
            raise ValueError("Class weights get no gradient. Detach them.")
        refuse_trained(label_smoothing=self.label_smoothing, z_loss=self.z_loss)
        refuse_trained(logit_scale=self.logit_scale, softcap=self.softcap)

    def shaped(self, logits: Tensor) -> Tensor:
        return shaped(logits, self.logit_scale, self.softcap)

    def definition(self, logits: Tensor, target: Tensor) -> Tensor:
        """Returns each row's loss, which is zero where the target is ignored."""
        z = self.shaped(logits)
        weight = None if self.class_weight is None else self.class_weight.to(z.dtype)
        loss = F.cross_entropy(
            z,
            target,
            weight,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        if self.z_loss:
            loss = loss + self.z_loss * self.row_weights(target) * z.logsumexp(-1).square()
        return loss

    def row_weights(self, target: Tensor) -> Tensor:
        counted = target != self.ignore_index
        return counted if self.class_weight is None else self.class_weight[target * counted] * counted

    def share(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns what the reduction multiplies each row's loss by. A mean over nothing is zero, not NaN."""
        if self.reduction != "mean":
            return torch.ones((), dtype=dtype, device=target.device)
        total = self.row_weights(target).sum(dtype=dtype)
        return torch.where(total != 0, total.reciprocal(), 0)

    def predictions(self, logits: Tensor, target: Tensor) -> Tensor:
        """Returns each row's argmax, and -1 where the target is ignored."""
        return self.shaped(logits.detach()).argmax(-1).masked_fill(target == self.ignore_index, -1)

    def accuracy(self, prediction: Tensor, target: Tensor) -> Tensor:
        counted = target != self.ignore_index
        return ((prediction == target) & counted).sum() / counted.sum().clamp_min(1)

    def check_shapes(self, rows: torch.Size, classes: int, target: Tensor) -> None:
        if target.dtype != torch.int64:
            raise TypeError(f"target is {target.dtype}. Give class indices as torch.int64.")
        if target.shape != rows:
            raise ValueError(
                f"target has shape {tuple(target.shape)}, but the rows to score have {tuple(rows)}. "
                "Give one target a row; classes are the last dimension."
            )
        if self.class_weight is not None and self.class_weight.shape != (classes,):
            raise ValueError(
                f"The class weights have shape {tuple(self.class_weight.shape)}. Give {classes}."
            )


def count_targets(target: Tensor, classes: int, ignore_index: int) -> int:
    """Returns how many targets are not ignored, and refuses one that is no class.

    It waits for the device once.
    """
    counted = target != ignore_index
    bad = counted & ((target < 0) | (target >= classes))
    count, faults = on_the_host(torch.stack((counted.sum(), bad.sum())))
    if faults:
        raise IndexError(
            f"Target {target[bad][0].item()} is out of bounds for {classes} classes. Use {ignore_index} for "
            "positions to ignore, and check that the tokenizer belongs to the model."
        )
    return count
