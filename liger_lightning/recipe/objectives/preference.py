"""Runs DPO, ORPO, SimPO, CPO and KTO in a recipe."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ... import losses
from ..config.data import Dataset
from ..config.values import NonNegative, Positive
from ..data.feed import IGNORED, PADDED_WITH, Batch, Feed
from ..data.formats import Reader
from ..data.objective_feeds import JudgedFeed, PairFeed
from ..data.objective_formats import JudgedReader, PairReader
from .base import GlobalBatch, Objective, refuse_other_targets
from .objective_model import ObjectiveModel
from .reference import ReferenceKind, WithReference, logprobs


def _both_answers(batch: Batch, feed: Feed) -> Batch:
    """Returns one batch: the chosen rows, then the rejected."""
    width = max(batch["labels"].shape[1], batch["rejected_labels"].shape[1])
    both = {
        name: torch.cat(
            [F.pad(x, (0, width - x.shape[1]), value=pad) for x in (batch[name], batch[f"rejected_{name}"])]
        )
        for name, pad in PADDED_WITH.items()
    }
    return both | feed.image_inputs(batch, both["input_ids"])


def _chosen_tokens(batch: Batch, global_batch: GlobalBatch) -> float:
    """Returns the divisor by which microbatches add up to one mean over the global batch's chosen tokens."""
    assert isinstance(global_batch.feed, PairFeed)
    global_batch.summary = global_batch.summary or global_batch.feed.chosen_targets(global_batch.rows) / len(
        global_batch.rows
    )
    return global_batch.summary * len(batch["row"])


class _Preference(Objective):
    terms = ("chosen_reward", "rejected_reward")
    takes_images = True

    @dataclass(kw_only=True)
    class Keys(Objective.Keys):
        beta: Positive | None = None

    def check_dataset(self, dataset: Dataset, key: str) -> None:
        super().check_dataset(dataset, key)
        refuse_other_targets(self.keys.name, "each row's answer", dataset, key)

    def rows(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Reader, type[Feed]]:
        return PairReader(self.keys.name), PairFeed

    def _scored(self, holder: ObjectiveModel, sequences: Batch) -> tuple[Tensor, Tensor]:
        """Returns each position's log-probability, and whether it counts."""
        mask = F.pad(sequences["labels"][:, 1:] != IGNORED, (0, 1))
        return logprobs(holder, sequences, self.context.backend), mask


class Dpo(WithReference, _Preference):
    @dataclass(kw_only=True)
    class Keys(_Preference.Keys):
        loss_type: Literal["sigmoid", "ipo", "hinge"] | None = None
        reference: ReferenceKind | None = None

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        sequences = _both_answers(batch, global_batch.feed)
        if self.precomputed:
            reference = self.precomputed[global_batch.feed][:, batch["row"]].flatten()
        else:
            reference = self.reference_logprobs(holder, sequences)
        return losses.dpo(*self._scored(holder, sequences), reference, **self.given("beta", "loss_type"))


class Orpo(_Preference):
    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        scored = self._scored(holder, _both_answers(batch, global_batch.feed))
        return losses.orpo(*scored, lm_tokens=_chosen_tokens(batch, global_batch), **self.given("beta"))


class Simpo(_Preference):
    @dataclass(kw_only=True)
    class Keys(_Preference.Keys):
        gamma: NonNegative | None = None

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        return losses.simpo(
            *self._scored(holder, _both_answers(batch, global_batch.feed)), **self.given("beta", "gamma")
        )


class Cpo(_Preference):
    @dataclass(kw_only=True)
    class Keys(_Preference.Keys):
        lm_loss_weight: NonNegative | None = None

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        scored, settings = (
            self._scored(holder, _both_answers(batch, global_batch.feed)),
            self.given("beta", "lm_loss_weight"),
        )
        return losses.cpo(*scored, lm_tokens=_chosen_tokens(batch, global_batch), **settings)


class Kto(WithReference, _Preference):
    takes_images = False  # Its baseline joins one row's prompt to another's answer.

    @dataclass(kw_only=True)
    class Keys(_Preference.Keys):
        desirable_weight: Positive | None = None
        undesirable_weight: Positive | None = None
        reference: ReferenceKind | None = None

    def rows(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Reader, type[Feed]]:
        return JudgedReader(), JudgedFeed

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        if self.precomputed:
            reference = self.precomputed[global_batch.feed][0, batch["row"]]
        else:
            reference = self.reference_logprobs(holder, batch)
        global_batch.summary = (
            self._baseline(holder, global_batch) if global_batch.summary is None else global_batch.summary
        )
        settings = self.given("beta", "desirable_weight", "undesirable_weight")
        return losses.kto(
            *self._scored(holder, batch), reference, batch["desirable"], global_batch.summary, **settings
        )

    def _baseline(self, holder: ObjectiveModel, global_batch: GlobalBatch) -> Tensor:
        """Returns the KL as estimated on the global batch, so that it does not depend on microbatches."""

        def log_ratios(sequences: Batch) -> Tensor:
            reference = 0 if self.precomputed else self.reference_logprobs(holder, sequences)
            with holder.at_rest():
                return logprobs(holder, sequences, self.context.backend) - reference

        ratios = self.sums(log_ratios, global_batch.feed, global_batch.rows, True)
        if self.precomputed:
            ratios -= self.precomputed[global_batch.feed][1, global_batch.rows]
        return ratios.mean()
