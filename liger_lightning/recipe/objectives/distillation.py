"""Distils from a teacher that runs beside the student, or from stored outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from transformers import PreTrainedTokenizerBase

from ... import losses
from ...ops._head import Head
from ..config.data import Dataset
from ..config.parse import Notices
from ..config.schema import Model
from ..config.values import NonNegative, Positive
from ..data.feed import Batch, Feed
from ..data.formats import Reader
from ..data.objective_feeds import TaughtFeed
from ..data.objective_formats import TaughtReader
from ..data.stored_teachers import StoredTeachers, vocabulary_digest
from ..model.spec import ModelSpec
from .base import GlobalBatch, Objective, RunContext, refuse, refuse_other_targets
from .objective_model import ObjectiveModel
from .teachers import Teacher, first_classes, plan_teacher


class Distillation(Objective):
    @dataclass(kw_only=True)
    class Keys(Objective.Keys):
        lm_loss_weight: NonNegative | None = None
        kind: Literal["forward_kl", "reverse_kl", "jsd", "tv"] | None = None
        temperature: Positive | None = None
        beta: Positive | None = None
        teacher: str | None = None
        combine: Literal["weighted", "lowest_ce"] | None = None
        teacher_weights: list[NonNegative] | None = None

    def settle(self, model: Model, locate: Callable[[str | None], str | None]) -> None:
        keys = self.keys
        keys.teacher = locate(keys.teacher)
        stored, weights = keys.teacher is None, keys.teacher_weights
        refuse(
            (keys.lm_loss_weight or 0) >= 1,
            "`objective.lm_loss_weight` leaves the teacher no share. Set it below 1.",
        )
        refuse(
            keys.beta is not None and not (keys.kind == "jsd" and keys.beta < 1),
            "`objective.beta` is the teacher's share in `kind: jsd`. Set it below 1 there, or remove it.",
        )
        refuse(
            stored and keys.kind == "reverse_kl",
            "`objective.kind: reverse_kl` is infinite on stored top-k outputs. "
            "Name a `teacher`, or use `jsd`.",
        )
        refuse(
            not stored and (keys.combine or weights),
            "`objective.combine` and `teacher_weights` are for stored outputs. Remove them, or `teacher`.",
        )
        refuse(
            weights is not None and (keys.combine == "lowest_ce" or not any(weights)),
            "`objective.teacher_weights` needs a weight above 0, and `combine: weighted`. Mend or remove it.",
        )

    def check_dataset(self, dataset: Dataset, key: str) -> None:
        super().check_dataset(dataset, key)
        if self.keys.teacher is None:
            refuse_other_targets("distill", "the stored `labels`", dataset, key)
            refuse(
                any(source.chat_template or source.columns for source in dataset.sources),
                f"stored teacher outputs come with their tokens. Remove `{key}.chat_template` and `columns`.",
            )

    def plan_models(
        self, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, notices: Notices
    ) -> None:
        self._classes = policy.classes
        if self.keys.teacher:
            self.frozen_model = plan_teacher(self.keys.teacher, policy, tokenizer, precision, notices)

    def check_tokens(self, feed: Feed) -> None:
        if isinstance(self.frozen_model, Teacher):
            self.frozen_model.check_tokens(feed)

    def rows(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Reader, type[Feed]]:
        keys = self.keys
        if keys.teacher:
            return super().rows(tokenizer)
        teachers = StoredTeachers(
            self._classes,
            vocabulary_digest(tokenizer),
            keys.temperature or 1.0,
            keys.combine == "lowest_ce",
            tuple(keys.teacher_weights) if keys.teacher_weights else None,
        )
        return TaughtReader(teachers), TaughtFeed

    def prepare(self, context: RunContext) -> None:
        super().prepare(context)
        self._teacher = context.frozen(self.frozen_model) if self.frozen_model else None

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        teacher: losses.TopK | tuple[torch.Tensor, Head]
        if self._teacher is None:
            teacher = losses.TopK(batch["teacher_logits"], batch["teacher_indices"])
        else:
            with torch.no_grad():
                teacher = first_classes(
                    self._teacher(partial(ObjectiveModel.read, batch=batch))[0], self._classes
                )
        inputs, target = holder.read(batch)
        settings = self.given("lm_loss_weight", "kind", "temperature", "beta")
        return losses.distill(
            inputs.rows, inputs.head, target, teacher, backend=self.context.backend, **settings
        )
