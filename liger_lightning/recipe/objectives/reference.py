"""Log-probabilities under the reference model, which is the policy as it started."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import tqdm
from torch import Tensor, nn

from ... import losses
from ..config.parse import Notices
from ..config.schema import Model
from ..data.feed import Batch
from ..data.objective_feeds import AnswerFeed
from ..model.blueprint import Blueprint
from .base import Cohort, Objective, Stage, refuse
from .holder import Holder
from .regularisers import dropout_rates, jittering_modules, turn_off_dropout

Source = Literal["copy", "adapters_off", "precomputed"]


def logprobs(holder: Holder, sequences: Batch, backend: Any) -> Tensor:
    inputs, target = holder.read(sequences)
    return losses.token_logprobs(inputs.rows, inputs.head, target, backend=backend)


class WithReference(Objective):
    """The part of an objective that has the key `reference`.

    The policy has no dropout, as the reference has none: noise in one score would pass for a reward.
    """

    _jittering: list[nn.Module] | None = None

    def settle(self, model: Model, locate: Callable[[Any], Any]) -> None:
        # Trained biases would stay as they are with the adapters off.
        separable = model.peft_config is not None and model.peft_config.get("bias", "none") == "none"
        self.keys.reference = self.keys.reference or ("adapters_off" if separable else "copy")
        refuse(
            self.keys.reference == "adapters_off" and not separable,
            "`objective.reference: adapters_off` needs a `model.peft_config` with no `bias`. Use `copy`.",
        )

    def plan_models(self, policy: Blueprint, tokenizer: Any, precision: str, notices: Notices) -> None:
        self._policy = policy
        if dropout_rates(policy.skeleton):
            notices.add("objective.reference", "the model is compared with it, so dropout is off, LoRA's too")
        if self.keys.reference == "adapters_off" and not policy.starts_as_its_base:
            notices.add(
                "objective.reference", "the adapters do not start at zero, so the reference is a `copy`"
            )
            self.keys.reference = "copy"
        self.frozen_model = policy if self.keys.reference == "copy" else None

    def prepare(self, stage: Stage) -> None:
        super().prepare(stage)
        self.precomputed: dict[AnswerFeed, Tensor] = {}
        is_apart = self.keys.reference != "adapters_off"
        self._copy: Any = stage.frozen(self._policy, rounds_alike=True) if is_apart else None
        if self.keys.reference == "precomputed":
            self._precompute()
            self._copy = None
            gc.collect()  # A sharded model refers to itself.

    def hold(self, model: Any) -> nn.Module:
        turn_off_dropout(model)
        return super().hold(model)

    def loss(self, trainee: nn.Module, batch: Batch, cohort: Cohort) -> losses.Outcome:
        if self._jittering is None:
            self._jittering = jittering_modules(trainee)
        for module in self._jittering:  # Each time, since a trainer sets the mode of every module.
            module.training = False
        return super().loss(trainee, batch, cohort)

    def reference_logprobs(self, holder: Any, sequences: Batch) -> Tensor:
        score = partial(logprobs, sequences=sequences, backend=self.stage.backend)
        if self._copy is not None:
            with torch.no_grad():
                return self._copy(score)
        with holder.at_rest(adapters=False):
            return score(holder)

    def sums(
        self,
        score: Callable[[Batch], Tensor],
        feed: AnswerFeed,
        rows: np.ndarray,
        second: bool,
        title: str = "",
    ) -> Tensor:
        """The summed `score` of each row's first or second sequence. The ranks share the work, in step."""
        ranks = self.stage.placement.ranks
        sums, size = torch.zeros(len(rows), device=ranks.device), self.stage.batching.microbatch * ranks.count
        hidden = not (title and ranks.is_main and self.stage.progress_bar)
        for start in tqdm.trange(0, len(rows), size, desc=title, disable=hidden, delay=1, mininterval=1):
            own = slice(start + ranks.rank, start + size, ranks.count)
            sequences = {name: x.to(ranks.device) for name, x in feed.sequences(rows[own], second).items()}
            sums[own] = score(sequences).sum(1)[: len(rows[own])]
        return ranks.total(sums)

    def _precompute(self) -> None:
        """For the rows that the remaining steps read. A resumed run does it again, from the same weights."""
        stage, batching, schedule = self.stage, self.stage.batching, self.stage.schedule
        last = min(schedule.steps, stage.steps_done + 2 * schedule.steps_per_epoch)
        wanted: dict[Any, Any] = {batching.train: np.arange(len(batching.train))}
        if last == schedule.steps:
            steps = [batching.step_rows(step) for step in range(stage.steps_done + 1, last + 1)]
            wanted[batching.train] = np.unique(np.concatenate([np.zeros(0, dtype=np.int64), *steps]))
        if batching.eval is not None:
            wanted[batching.eval] = np.concatenate(batching.eval_rows())
        score = partial(self.reference_logprobs, None)
        for feed, rows in wanted.items():
            self.precomputed[feed] = table = torch.zeros(2, len(feed), device=batching.ranks.device)
            with stage.placement.autocast():
                for second in (False, True):
                    table[int(second), rows] = self.sums(score, feed, rows, second, "Reference")
