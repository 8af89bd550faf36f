"""Medusa's heads in a recipe."""

from contextlib import nullcontext
from typing import Any

from ... import losses
from ..data.feed import IGNORED, Batch
from ..plan import Plan
from .base import Cohort, backend
from .holder import Holder
from .settings import keywords


class Medusa:
    def __init__(self, plan: Plan) -> None:
        assert plan.recipe.objective
        self._objective, self._backend = plan.recipe.objective, backend(plan)

    def __call__(self, holder: Holder, batch: Batch, cohort: Cohort) -> losses.Outcome:
        objective = self._objective
        with nullcontext() if objective.train_backbone else holder.at_rest():
            inputs, target = holder.read(batch)
        heads: Any = holder.medusa
        weights = [output.weight for _, output in heads]
        hiddens = [block(inputs.hidden.to(weights[0].dtype)) for block, _ in heads]
        outcome = losses.medusa(hiddens, weights, target, backend=self._backend, **keywords(objective))
        if not objective.heads_weight:
            return outcome
        total = -losses.token_logprobs(inputs.rows, inputs.head, target, backend=self._backend).sum()
        count = (target != IGNORED).sum()
        loss = total / count + objective.heads_weight * outcome.loss
        return losses.Outcome(loss, outcome.terms, outcome.counts)._with_sum("lm_loss", total, count)
