"""Makes a step's batch from replies that the model samples, for a run that trains on no stored reply."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.feed import IGNORED, Batch
from ..data.prompt_rows import PromptFeed
from ..objectives.grpo.groups import Group, advantages, figures
from ..objectives.grpo.objective import Grpo, StepTotals
from ..plan import Plan
from .loader import training_batch


class SampledBatches:
    """Every rank holds all of a step's groups, and trains on those that it sampled.

    `equal_steps` counts the latest steps in a row in which no group had two different rewards, and
    `masked_steps` those in which every reply was cut off and left out of the loss.
    """

    def __init__(self, plan: Plan, model: nn.Module) -> None:
        assert isinstance(plan.objective, Grpo) and isinstance(plan.train, PromptFeed)
        self._plan, self._model, self._objective, self._feed = plan, model, plan.objective, plan.train
        self._keys, self._ranks = plan.objective.keys, plan.ranks
        self._groups: list[Group] = []
        self.equal_steps = self.masked_steps = 0

    def begin(self, step: int) -> StepTotals:
        """Samples and scores the step's replies, unless it trains on the last step's again."""
        if self._samples(step):
            rows = self._plan.batching.own_step_rows(step).tolist()
            by_rank = self._objective.sample(self._model, self._feed, rows, step)
            self._groups = [group for turn in itertools.zip_longest(*by_rank) for group in turn if group]
        groups, masks_cut_off = self._groups, self._keys.mask_truncated_completions
        self.equal_steps = self.equal_steps + 1 if all(x.has_equal_rewards for x in groups) else 0
        self._replies = [
            _Reply(group, number, advantage, not (masks_cut_off and group.cut_off[number]))
            for group, own in zip(groups, advantages(groups, self._keys.scale_rewards), strict=True)
            for number, advantage in enumerate(own)
        ]
        tokens = sum(len(reply.tokens) for reply in self._replies if reply.is_learned)
        self.masked_steps = 0 if tokens else self.masked_steps + 1
        self._totals = StepTotals(max(tokens, 1) / len(self._replies))
        own = {id(group) for group in self._own_groups}
        self._replies = [reply for reply in self._replies if id(reply.group) in own]
        return self._totals

    def _samples(self, step: int) -> bool:
        return (step - 1) % self._keys.iterations == 0

    @property
    def _own_groups(self) -> list[Group]:
        return self._groups[self._ranks.rank :: self._ranks.count]

    def batch(self, start: int = 0, size: int | None = None) -> Batch:
        """Returns some of this rank's replies, each after its prompt. With none, the batch has weight 0."""
        replies, contents = self._replies[start:][:size], []
        for reply in replies:
            ids = np.concatenate([self._feed.prompt_ids(reply.group.row), reply.tokens])
            contents.append([(ids, np.arange(len(ids)) >= len(ids) - len(reply.tokens))])
        batch = self._feed.pad(contents) if replies else training_batch(self._feed, [])
        batch |= {
            "supervised": torch.tensor([1] * len(replies) or [0]),
            "advantages": torch.tensor([reply.advantage for reply in replies] or [0.0], dtype=torch.float32),
            "is_learned": torch.tensor([reply.is_learned for reply in replies] or [False]),
        }
        if self._groups[0].logprobs is not None:
            batch["old_logprobs"] = old = torch.zeros(batch["labels"].shape, dtype=torch.float32)
            if values := [x for reply in replies for x in (reply.group.logprobs or ())[reply.number]]:
                old[:, :-1][batch["labels"][:, 1:] != IGNORED] = torch.tensor(values, dtype=torch.float32)
        return batch

    def end(self, step: int) -> dict[str, float]:
        """Returns the step's figures. It keeps the log-probabilities, if later steps need them."""
        if self._keys.iterations > 1 and self._samples(step):
            # Microbatches ran in the replies' order, and any of weight 0 came last.
            values = iter(torch.cat([x[in_reply] for x, in_reply in self._totals.scored]).tolist())
            own = [
                [list(itertools.islice(values, len(x))) for x in group.replies] for group in self._own_groups
            ]
            for rank, found in enumerate(self._ranks.on_all(lambda: own)):
                for group, logprobs in zip(self._groups[rank :: self._ranks.count], found, strict=True):
                    group.logprobs = logprobs
        return {name: sum(values) / len(values) for name, values in figures(self._groups).items() if values}

    def shown(self, step: int) -> dict[str, object] | None:
        """Returns a record of the step's first group, unless an earlier step sampled it."""
        if not self._samples(step):
            return None
        group = self._groups[0]
        replies = [
            {"reply": self._objective.rewards.spell(reply), "reward": reward, "cut_off": is_cut_off}
            for reply, reward, is_cut_off in zip(group.replies, group.rewards, group.cut_off, strict=True)
        ]
        prompt = self._plan.tokenizer.decode(self._feed.prompt_ids(group.row).tolist())
        return {"step": step, "prompt": prompt, "replies": replies, "extras": group.extras}

    def state_dict(self, step: int) -> dict[str, object]:
        """Returns what the steps after `step` need. The weights that drew replies in use are gone by then."""
        groups = [] if self._samples(step + 1) else self._groups
        counts = {"equal_steps": self.equal_steps, "masked_steps": self.masked_steps}
        return {**counts, "groups": list(map(dataclasses.asdict, groups))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.equal_steps, self.masked_steps = state["equal_steps"], state["masked_steps"]
        self._groups = [Group(**group) for group in state["groups"]]


@dataclasses.dataclass(frozen=True)
class _Reply:
    group: Group
    number: int
    advantage: float
    is_learned: bool

    @property
    def tokens(self) -> list[int]:
        return self.group.replies[self.number]
