"""Distillation in a recipe, from a teacher that runs beside the student or from stored outputs."""

from functools import partial
from typing import Any

import torch

from ... import losses
from ..data.feed import Batch
from ..plan import Plan
from .base import Cohort, backend, frozen
from .holder import Holder
from .settings import keywords
from .teachers import first_classes


class Distillation:
    def __init__(self, plan: Plan) -> None:
        assert plan.recipe.objective
        self._settings = keywords(plan.recipe.objective) | {"backend": backend(plan)}
        self._teacher = frozen(plan, plan.teacher.build, plan.teacher.skeleton) if plan.teacher else None
        self._classes = plan.classes

    def __call__(self, holder: Holder, batch: Batch, cohort: Cohort) -> losses.Outcome:
        teacher: Any
        if self._teacher is None:
            teacher = losses.TopK(batch["teacher_logits"], batch["teacher_indices"])
        else:
            with torch.no_grad():
                teacher = first_classes(self._teacher(partial(Holder.read, batch=batch))[0], self._classes)
        inputs, target = holder.read(batch)
        return losses.distill(inputs.rows, inputs.head, target, teacher, **self._settings)
