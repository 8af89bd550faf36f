"""Computes log-probabilities under the reference model, which is the policy as it started."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
import tqdm
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ... import losses
from ...ops._backend import Backend
from ..config.parse import Notices
from ..config.schema import Model
from ..data.feed import Batch, Feed
from ..data.objective_feeds import AnswerFeed
from ..model.models import LanguageModel
from ..model.spec import ModelSpec
from .base import GlobalBatch, Objective, RunContext, refuse
from .objective_model import ObjectiveModel
from .regularisers import dropout_rates, jittering_modules, turn_off_dropout

ReferenceKind = Literal["copy", "adapters_off", "precomputed"]


def logprobs(holder: ObjectiveModel, sequences: Batch, backend: Backend) -> Tensor:
    inputs, target = holder.read(sequences)
    return losses.token_logprobs(inputs.rows, inputs.head, target, backend=backend)


class WithReference(Objective):
    """This is the part of an objective that has the key `reference`.

    The policy has no dropout, as the reference has none: noise in one score would pass for a reward.
    """

    _jittering: list[nn.Module] | None = None

    def settle(self, model: Model, locate: Callable[[str | None], str | None]) -> None:
        # Trained biases would stay as they are with the adapters off.
        separable = model.peft_config is not None and model.peft_config.get("bias", "none") == "none"
        self.keys.reference = self.keys.reference or ("adapters_off" if separable else "copy")
        refuse(
            self.keys.reference == "adapters_off" and not separable,
            "`objective.reference: adapters_off` needs a `model.peft_config` with no `bias`. Use `copy`.",
        )

    def plan_models(
        self, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, notices: Notices
    ) -> None:
        self._policy = policy
        if dropout_rates(policy.skeleton):
            notices.add("objective.reference", "the model is compared with it, so dropout is off, LoRA's too")
        if self.keys.reference == "adapters_off" and not policy.starts_as_its_base:
            notices.add(
                "objective.reference", "the adapters do not start at zero, so the reference is a `copy`"
            )
            self.keys.reference = "copy"
        self.frozen_model = policy if self.keys.reference == "copy" else None

    def prepare(self, context: RunContext) -> None:
        super().prepare(context)
        self.precomputed: dict[Feed, Tensor] = {}
        is_apart = self.keys.reference != "adapters_off"
        self._copy: nn.Module | None = context.frozen(self._policy, rounds_alike=True) if is_apart else None
        if self.keys.reference == "precomputed":
            self._precompute()
            context.prefetch()
            self._copy = None
            gc.collect()  # A sharded model refers to itself.

    def hold(self, model: LanguageModel) -> nn.Module:
        turn_off_dropout(model)
        return super().hold(model)

    def loss(self, trainee: nn.Module, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        if self._jittering is None:
            self._jittering = jittering_modules(trainee)
        for module in self._jittering:  # Each time, since a trainer sets the mode of every module.
            module.training = False
        return super().loss(trainee, batch, global_batch)

    def reference_logprobs(self, holder: ObjectiveModel | None, sequences: Batch) -> Tensor:
        score = partial(logprobs, sequences=sequences, backend=self.context.backend)
        if self._copy is not None:
            with torch.no_grad():
                return self._copy(score)
        assert holder is not None
        with holder.at_rest(adapters=False):
            return score(holder)

    def sums(
        self,
        score: Callable[[Batch], Tensor],
        feed: Feed,
        rows: np.ndarray,
        second: bool,
        title: str = "",
    ) -> Tensor:
        """Returns the summed `score` of each row's first or second sequence.

        The ranks share the work, in step.
        """
        assert isinstance(feed, AnswerFeed)
        ranks = self.context.placement.ranks
        sums, size = (
            torch.zeros(len(rows), device=ranks.device),
            self.context.batching.microbatch * ranks.count,
        )
        hidden = not (title and ranks.is_main and self.context.progress_bar)
        shares = [slice(start + ranks.rank, start + size, ranks.count) for start in range(0, len(rows), size)]
        if feed.images:
            feed.images.expect(feed.image_numbers(rows[own], second) for own in shares)
        for own in tqdm.tqdm(shares, title, disable=hidden, delay=1, mininterval=1):
            sequences = {name: x.to(ranks.device) for name, x in feed.sequences(rows[own], second).items()}
            sequences |= feed.image_inputs(sequences, sequences["input_ids"])
            sums[own] = score(sequences).sum(1)[: len(rows[own])]
        return ranks.total(sums)

    def _precompute(self) -> None:
        """Scores the rows that the remaining steps read.

        A resumed run does it again, from the same weights.
        """
        context, batching, schedule = self.context, self.context.batching, self.context.schedule
        last = min(schedule.steps, context.steps_done + 2 * schedule.steps_per_epoch)
        wanted: dict[Feed, np.ndarray] = {batching.train: np.arange(len(batching.train))}
        if last == schedule.steps:
            steps = [batching.step_rows(step) for step in range(context.steps_done + 1, last + 1)]
            wanted[batching.train] = np.unique(np.concatenate([np.zeros(0, dtype=np.int64), *steps]))
        if batching.eval is not None:
            wanted[batching.eval] = np.concatenate(batching.eval_rows())
        score = partial(self.reference_logprobs, None)
        for feed, rows in wanted.items():
            self.precomputed[feed] = table = torch.zeros(2, len(feed), device=batching.ranks.device)
            with context.placement.autocast():
                for second in (False, True):
                    table[int(second), rows] = self.sums(score, feed, rows, second, "Reference")
