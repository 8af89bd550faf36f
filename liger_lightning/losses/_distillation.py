"""This module holds divergences between a student and a teacher, and the distillation loss."""

from typing import Literal

import torch
from torch import Tensor

from .._compat.tensors import not_compiled
from ..ops._autograd import refuse_trained
from ..ops._backend import Backend
from ..ops._criterion import Criterion, count_targets
from ..ops._divergence import KINDS, Teacher, diverge
from ..ops._head import Head, TopK, checked_head
from ..ops._rows import ScoredRows, on_the_host
from ._outcome import Outcome, require_positive

Kind = Literal["forward_kl", "reverse_kl", "jsd", "tv"]


def _checked_settings(kind: str, temperature: float, beta: float | None) -> dict:
    if kind not in KINDS:
        raise ValueError(f"kind={kind!r} is unknown. Use one of {KINDS}.")
    refuse_trained(temperature=temperature, beta=beta)
    require_positive(temperature=temperature)
    if beta is not None and kind != "jsd":
        raise ValueError(f"kind={kind!r} takes no beta. Remove it, or use kind='jsd'.")
    if beta is not None and not 0 < beta < 1:
        raise ValueError(
            f"beta={beta} is not between 0 and 1. For the ends, use 'forward_kl' or 'reverse_kl'."
        )
    return {"kind": kind, "temperature": float(temperature), "beta": 0.5 if beta is None else float(beta)}


def _teacher_rows(
    teacher: tuple[Tensor, Tensor | Head] | TopK, rows: ScoredRows, classes: int, kind: str
) -> Teacher:
    if teacher[0].shape[:-1] != rows.shape:
        raise ValueError(
            f"The teacher has rows of shape {tuple(teacher[0].shape[:-1])} and the student "
            f"{tuple(rows.shape)}. Run both on the same tokens."
        )
    if isinstance(teacher, TopK):
        if teacher.indices.shape != teacher.logits.shape or teacher.indices.is_floating_point():
            raise ValueError("TopK's indices must be integers, in the shape of its logits.")
        if kind == "reverse_kl":
            raise ValueError(
                "The reverse KL from top-k outputs is infinite. Use 'forward_kl', 'jsd' or 'tv'."
            )
        return TopK(*map(rows.take, teacher))
    head, theirs = checked_head(*teacher, "teacher_")
    if theirs != classes:
        raise ValueError(
            f"The teacher has {theirs} classes and the student {classes}. Use a teacher with the same "
            "vocabulary."
        )
    return rows.take(teacher[0].detach()), head


@not_compiled
def divergence(
    hidden: Tensor,
    weight: Tensor | Head,
    teacher_hidden: Tensor,
    teacher_weight: Tensor | Head,
    kind: Kind = "forward_kl",
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    beta: float | None = None,
    reduction: str = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """Returns the divergence between two heads' softmaxes at `temperature`, over the rows that `mask` marks.

    "forward_kl" is KL(teacher || student). `beta` (0.5) is the teacher's share of the mixture in "jsd". The
    two may differ in width. The teacher gets no gradient.
    """
    settings = _checked_settings(kind, temperature, beta)
    head, classes = checked_head(hidden, weight)
    Criterion(reduction=reduction)  # Refuses an unknown one.
    if mask is not None and (mask.dtype != torch.bool or mask.shape != hidden.shape[:-1]):
        raise ValueError(
            f"The mask is {mask.dtype} {tuple(mask.shape)}. Give booleans of {tuple(hidden.shape[:-1])}."
        )
    count = hidden.shape[:-1].numel() if mask is None else on_the_host(mask.sum()[None])[0]
    rows = ScoredRows(hidden[..., 0] if mask is None else mask, False, count)
    teacher = _teacher_rows((teacher_hidden, teacher_weight), rows, classes, kind)
    shares = {"mean": (1 / max(count, 1), 0.0), "sum": (1.0, 0.0), "none": None}[reduction]
    result, _ = diverge(rows.take(hidden), head, teacher, None, shares, backend=backend, **settings)
    return result if shares else rows.spread(result[:, 0])


@not_compiled
def distill(
    hidden: Tensor,
    weight: Tensor | Head,
    target: Tensor,
    teacher: tuple[Tensor, Tensor | Head] | TopK,
    *,
    lm_loss_weight: float = 0.5,
    kind: Kind = "forward_kl",
    temperature: float = 1.0,
    beta: float | None = None,
    backend: Backend = "auto",
) -> Outcome:
    """Returns the mean of `w * cross-entropy + (1 - w) * temperature**2 * divergence` over targets not -100.

    `teacher` is `(teacher_hidden, teacher_weight)` or `TopK`. Both terms share one pass over the logits.
    """
    settings = _checked_settings(kind, temperature, beta)
    refuse_trained(lm_loss_weight=lm_loss_weight)
    if not 0 <= lm_loss_weight < 1:
        raise ValueError(f"lm_loss_weight={lm_loss_weight} is out of range. Give 0 to below 1.")
    head, classes = checked_head(hidden, weight)
    Criterion().check_shapes(hidden.shape[:-1], classes, target)
    count = count_targets(target, classes, -100)
    rows = ScoredRows(target, -100, count)
    theirs = _teacher_rows(teacher, rows, classes, kind)
    shares = (1 - lm_loss_weight) * temperature**2 / max(count, 1), lm_loss_weight / max(count, 1)
    loss, values = diverge(
        rows.take(hidden), head, theirs, rows.take(target), shares, backend=backend, **settings
    )
    return Outcome(loss)._with_means(divergence=values[:, 0], lm_loss=values[:, 1])
