"""This module gives each row's divergence from a teacher (or its entropy), and its target's cross-entropy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ._backend import (
    Implementation,
    OnTriton,
    first_supported,
)
from ._chunked_head import Job, run_in_chunks, score_by_definition
from ._criterion import shaped
from ._head import Head, TopK, dense_logprobs, unshaped_logits
from ._precision import matmul_dtype, without_autocast

KINDS = ("forward_kl", "reverse_kl", "jsd", "tv")
Teacher = tuple[Tensor, Head] | TopK | None


def _expected(probability: Tensor, x: Tensor) -> Tensor:
    """A token of probability 0 adds nothing, even where its logarithm is minus infinity."""
    return (probability * x.masked_fill(probability == 0, 0)).sum(-1)


def definition(s: Tensor, t: Tensor, kind: str, beta: float) -> Tensor:
    """Returns the divergence, from the student's and the teacher's log-probabilities."""
    p, q = s.exp(), t.exp()
    if kind == "forward_kl":
        return _expected(q, t - s)
    if kind == "reverse_kl":
        return _expected(p, s - t)
    if kind == "tv":
        return (p - q).abs().sum(-1) / 2
    if kind == "entropy":
        return -_expected(p, s)
    gap = (t - s).masked_fill((p == 0) & (q == 0), 0)
    smaller = torch.where(gap > 0, -gap, gap).exp()
    # The mixture's logarithm, less the larger of s and t.
    mixed = torch.where(gap > 0, (1 - beta) * (smaller - 1), beta * (smaller - 1)).log1p()
    to_teacher, to_student = gap.masked_fill(gap > 0, 0) - mixed, -gap.masked_fill(gap <= 0, 0) - mixed
    return beta * _expected(q, to_teacher) + (1 - beta) * _expected(p, to_student)


@dataclass(frozen=True)
class _Scorer:
    """It holds no tensor: autograd keeps those, and frees them after the backward pass."""

    kind: str
    beta: float
    shaping: tuple[float, float | None, float]  # The logit scale, the soft cap and the temperature.
    teacher_shaping: tuple[float, float | None, float]
    stored: bool

    def teacher_logits(self, part: slice, classes: int, teacher: tuple[Any, ...]) -> Tensor | None:
        room = part.stop - part.start
        if self.stored:
            return dense_logprobs(room, TopK(*(x[part] for x in teacher)), classes, self.shaping[2])
        return unshaped_logits(room, teacher[0][part], *teacher[1:]) if teacher else None

    def values(self, teacher: Tensor | None, target: Tensor | None, logits: Tensor) -> Tensor:
        z = shaped(logits, *self.shaping[:2])
        t = s = F.log_softmax(z / self.shaping[2], -1)
        if teacher is not None:
            t = F.log_softmax(shaped(teacher, *self.teacher_shaping[:2]) / self.teacher_shaping[2], -1)
        first = definition(s, t.to(s.dtype), self.kind, self.beta)
        second = torch.zeros_like(first) if target is None else F.cross_entropy(z, target, reduction="none")
        return torch.stack([first, second], -1)

    def whole(self, logits: Tensor, target: Tensor | None, *teacher: Tensor | None) -> Tensor:
        """Returns the values of all rows at once."""
        return self.values(
            self.teacher_logits(slice(0, len(logits)), logits.shape[1], teacher), target, logits
        )


class TorchDivergence(Implementation):
    def score_chunk(
        self,
        scorer: _Scorer,
        logits: Tensor,
        teacher: Tensor | None,
        target: Tensor | None,
        values: Tensor,
        upstream: Tensor | None,
    ) -> None:
        """Fills `values`. Given their gradient, it replaces the logits by theirs."""
        score_by_definition(partial(scorer.values, teacher, target), logits, values, upstream)


class TritonDivergence(OnTriton, TorchDivergence):
    def score_chunk(
        self,
        scorer: _Scorer,
        logits: Tensor,
        teacher: Tensor | None,
        target: Tensor | None,
        values: Tensor,
        upstream: Tensor | None,
    ) -> None:
        kernels.divergence.run(
            logits,
            teacher,
            target,
            values,
            upstream,
            kind=scorer.kind,
            beta=scorer.beta,
            shaping=scorer.shaping,
            teacher_shaping=scorer.teacher_shaping,
        )


BACKENDS = (TritonDivergence(), TorchDivergence())


def _score_chunk(
    implementation: TorchDivergence,
    scorer: _Scorer,
    logits: Tensor,
    part: slice,
    values: Tensor,
    upstream: Tensor | None,
    targets: Tensor | None,
    *teacher: Tensor | None,
) -> None:
    theirs, target = (
        scorer.teacher_logits(part, logits.shape[1], teacher),
        None if targets is None else targets[part],
    )
    implementation.score_chunk(scorer, logits, theirs, target, values, upstream)


def diverge(
    hidden: Tensor,
    head: Head,
    teacher: Teacher,
    target: Tensor | None,
    shares: tuple[float, float] | None,
    *,
    kind: str,
    beta: float = 0.5,
    temperature: float = 1.0,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Scores every row of the matrix `hidden`. The teacher gets no gradient.

    Returns the sum of the two values times their `shares`, or with no shares the values themselves as
    (rows, 2); and the values again, with no gradient.
    """
    constants: tuple[Tensor | None, ...] = ()
    teacher_shaping: tuple[float, float | None, float] = (1.0, None, 1.0)
    beside = 0
    if isinstance(teacher, TopK):
        constants, beside = tuple(teacher), 4
    elif teacher is not None:
        rows, (weight, bias, scale, softcap) = teacher
        dtype = matmul_dtype(rows)
        constants = rows, None if weight is None else weight.detach().to(dtype), bias
        teacher_shaping, beside = (scale, softcap, temperature), dtype.itemsize
    constants = tuple(None if x is None else x.detach() for x in constants)
    shaping = head.logit_scale, head.softcap, temperature
    scorer = _Scorer(kind, beta, shaping, teacher_shaping, isinstance(teacher, TopK))
    target = None if target is None else target.contiguous()
    # Filled on the device, since a copy from the host would wait for it.
    share = hidden.new_empty(2, dtype=torch.promote_types(hidden.dtype, torch.float32))
    for place, value in zip(share, shares or (1.0, 1.0), strict=True):
        place.fill_(value)
    implementation = first_supported(BACKENDS, hidden, backend)
    if head.weight is None:
        with without_autocast(hidden):
            values = scorer.whole(hidden, target, *constants)
        return values if shares is None else (values * share).sum(), values.detach()
    score_chunk = partial(_score_chunk, implementation, scorer)
    job = Job(
        score_chunk, scorer.whole, implementation.is_fused, shares is not None, (2,), beside, teacher is None
    )
    return run_in_chunks(job, share, hidden, head.weight, head.bias, target, *constants)
