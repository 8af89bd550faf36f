"""Runs GRPO in a recipe: its keys, the sampling and scoring of replies, and the loss on them."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

import liger_lightning

from .... import losses
from ...._compat.host_copies import on_host
from ...batching import Batching
from ...config.data import Dataset
from ...config.parse import Notices, Within
from ...config.schema import Model, Recipe
from ...config.values import Count, NonNegative, Positive
from ...data.feed import IGNORED, Batch, Feed
from ...data.formats import Reader
from ...data.preprocessing import seeded
from ...data.prompt_rows import PromptFeed, PromptReader
from ...model.spec import ModelSpec
from ..base import GlobalBatch, Objective, RunContext, refuse, refuse_other_targets
from ..objective_model import ObjectiveModel
from ..reference import WithReference
from ..regularisers import dropout_rates
from .batching import GroupBatching
from .groups import Group, Scaling, figures
from .reward_functions import RewardFunctions, SamplingError, TrainerState

_FOR_RATIOS = ("epsilon", "epsilon_high", "importance_sampling_level")


@dataclass
class StepTotals:
    """Holds what a step's microbatches have in common. `scored` collects their log-probabilities."""

    tokens_per_reply: float
    scored: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class Grpo(WithReference):
    terms = ("reward", "reward_std", "equal_rewards", "length", "cut_off")

    @dataclass(kw_only=True)
    class Keys(Objective.Keys):
        rewards: list[str] | str
        reward_weights: list[float] | None = None
        generations: Annotated[int, Within("a whole number from 2 to 4096", 2, 4096)] = 8
        max_new_tokens: Count = 256
        temperature: Positive = 1.0
        top_p: Annotated[float, Within("a number above 0, up to 1", 1e-300, 1)] = 1.0
        top_k: Annotated[int, Within("a whole number from 0", 0)] = 0
        scale_rewards: Scaling = "group"
        loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
        mask_truncated_completions: bool = False
        beta: NonNegative = 0.0
        reference: Literal["copy", "adapters_off"] | None = None
        iterations: Count = 1
        epsilon: Positive | None = None
        epsilon_high: Positive | None = None
        importance_sampling_level: Literal["token", "sequence"] | None = None

    def settle(self, model: Model, locate: Callable[[str | None], str | None]) -> None:
        keys = self.keys
        names = keys.rewards = [keys.rewards] if isinstance(keys.rewards, str) else keys.rewards
        refuse(
            not names or not all(all(name.partition(":")) for name in names),
            "`objective.rewards` needs one function or more, each written as package.module:function.",
        )
        refuse(
            len(set(names)) < len(names),
            "`objective.rewards` names a function twice. Name it once, and see `reward_weights`.",
        )
        refuse(
            keys.reward_weights is not None and len(keys.reward_weights) != len(names),
            f"`objective.reward_weights` needs one number for each of the {len(names)} `rewards`.",
        )
        refuse(keys.top_k == 1, "`objective.top_k: 1` makes all replies equal. Raise it, or set it to 0.")
        if keys.beta:
            super().settle(model, locate)
        else:  # A stored recipe names its reference, and an override may set `beta` to 0.
            self._names_reference, keys.reference = bool(keys.reference), None

    def check_recipe(self, recipe: Recipe, folder: Path, notices: Notices) -> None:
        self._folder, self._seed = folder, recipe.seed
        refuse(
            recipe.algorithms.neftune,
            "`algorithms.neftune` would train another model than the one that samples. Remove it.",
        )
        if not self.keys.beta and self._names_reference:
            notices.add("objective.reference", "no effect: `objective.beta` is 0")
        for key in self.given(*_FOR_RATIOS) if self.keys.iterations == 1 else ():
            notices.add(f"objective.{key}", "no effect: with `objective.iterations: 1`, every ratio is 1")
        replies = recipe.global_train_batch_size * self.keys.generations
        microbatch = recipe.device_train_microbatch_size
        refuse(
            recipe.optimizer.in_backward and microbatch != "auto" and microbatch < replies,
            f"`optimizer.in_backward` cannot accumulate microbatches, and a step has {replies} replies. "
            f"Set device_train_microbatch_size={replies}, or optimizer.in_backward=false.",
        )

    def check_dataset(self, dataset: Dataset, key: str) -> None:
        super().check_dataset(dataset, key)
        refuse_other_targets("grpo", "each sampled reply", dataset, key)
        refuse(
            dataset.overflow == "truncate",
            f"`grpo` never cuts a prompt: it drops one that fills `max_seq_len`. Remove `{key}.overflow`.",
        )
        for source in dataset.sources:
            named = {role for role, name in vars(source.columns).items() if name} if source.columns else set()
            refuse(
                named - {"prompt", "messages"},
                f"`grpo` reads only a prompt. In `{key}.columns`, name `prompt` alone: reward functions get "
                "the other columns by their own names.",
            )

    def plan_models(
        self, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, notices: Notices
    ) -> None:
        self._tokenizer = tokenizer
        if self.keys.beta:
            super().plan_models(policy, tokenizer, precision, notices)
        elif dropout_rates(policy.skeleton):
            notices.add("objective", "replies are sampled with no dropout, so it is off, LoRA's too")

    def rows(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Reader, type[Feed]]:
        return PromptReader(), PromptFeed

    @property
    def batching_class(self) -> Callable[..., Batching]:
        return functools.partial(GroupBatching, **self.given("generations", "max_new_tokens", "iterations"))

    def import_code(self, batching: Batching) -> None:
        weights = self.keys.reward_weights or [1.0] * len(self.keys.rewards)
        self.rewards = RewardFunctions(self.keys.rewards, weights, self._folder, self._tokenizer)
        for feed in (batching.train, batching.eval):
            if isinstance(feed, PromptFeed):
                self.rewards.check(feed)

    def prepare(self, context: RunContext) -> None:
        self.context, self._ends = context, context.reply_ends()
        if self.keys.beta:
            super().prepare(context)

    def sample(self, trainee: nn.Module, feed: Feed, rows: Sequence[int], step: int) -> list[list[Group]]:
        """Returns each rank's scored groups, from this rank's `rows`. Evaluations all count as step 0."""
        assert isinstance(feed, PromptFeed)
        placement, keys, context = self.context.placement, self.keys, self.context
        ids = [torch.tensor(feed.prompt_ids(row), dtype=torch.long) for row in rows]
        padded = [
            pad_sequence(x, batch_first=True) if x else torch.zeros(0, 1, dtype=torch.long)
            for x in (ids, list(map(torch.ones_like, ids)))
        ]
        # Each prompt has its own seed, so neither a resume nor the number of ranks changes its replies.
        seeds = [int(np.random.SeedSequence([self._seed, step, row]).generate_state(1)[0]) for row in rows]
        drawn = None
        # The fault may be one rank's alone, so it is raised below, where all ranks hear of it.
        with torch.inference_mode(False), placement.autocast(), suppress(FloatingPointError):
            drawn = liger_lightning.generate(
                trainee,
                *(x.to(placement.ranks.device) for x in padded),
                **self.given("max_new_tokens", "temperature", "top_p", "top_k"),
                num_return_sequences=keys.generations,
                eos_token_id=self._ends,
                generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            )
        done, schedule = context.steps_done, context.schedule
        state = TrainerState(done, schedule.steps, done / schedule.steps_per_epoch)

        def scored() -> list[Group]:
            if drawn is None:
                raise SamplingError(
                    "the model's logits are not finite, so no reply can be sampled. Lower `optimizer.lr`, "
                    "or if `precision` is amp_fp16, use amp_bf16."
                )
            lengths = drawn.mask.sum(1).tolist()
            replies = [row[:length] for row, length in zip(drawn.tokens.tolist(), lengths, strict=True)]
            groups = []
            for number, row in enumerate(rows):
                own = replies[number * keys.generations :][: keys.generations]
                groups.append(Group(row, own, [reply[-1] not in self._ends for reply in own]))
            # A trainer has other modes on in an evaluation than before a step.
            no_autocast = torch.autocast(placement.ranks.device.type, enabled=False)
            with seeded(seeds[0] if seeds else 0), torch.inference_mode(False), torch.no_grad(), no_autocast:
                self.rewards.score(feed, groups, state)
            return groups

        return placement.ranks.on_all(scored)

    def held_out_loss(self, trainee: nn.Module, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        """Returns minus the mean reward. The policy's loss is near 0 however good the replies are."""
        ranks, rows = self.context.placement.ranks, on_host(batch["row"])[0].tolist()
        by_rank = self.sample(trainee, global_batch.feed, [row for row in rows if row >= 0], 0)
        own, names = figures(by_rank[ranks.rank]), figures([x for groups in by_rank for x in groups])
        as_tensor = functools.partial(torch.tensor, dtype=torch.float64, device=ranks.device)
        values = {name: own.get(name, []) for name in names}
        return losses.Outcome(
            as_tensor(-sum(values["reward"]) / max(len(values["reward"]), 1)),
            {name: as_tensor(sum(x) / max(len(x), 1)) for name, x in values.items()},
            {name: as_tensor(len(x)) for name, x in values.items()},
        )

    def held_out_means(self, means: dict[str, float]) -> dict[str, float]:
        """Ties the loss to the reward. A mean of the batches' losses would count replies that have none."""
        return means | {"loss": -means.get("reward", math.nan)}

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> losses.Outcome:
        keys, totals, reference = self.keys, global_batch.summary, None
        if keys.beta:
            reference = self._under_reference(holder, functools.partial(self._logprobs, batch=batch))
        logprobs, entropies = self._logprobs(holder, batch, return_entropy=True)
        in_reply = torch.nn.functional.pad(batch["labels"][:, 1:] != IGNORED, (0, 1))
        if keys.iterations > 1 and "old_logprobs" not in batch:
            totals.scored.append((logprobs.detach(), in_reply))
        # Trainers weigh a microbatch by its replies, so `dapo` divides by their share of the step's tokens.
        divisor = {
            "dapo": {"num_items_in_batch": totals.tokens_per_reply * len(logprobs)},
            "dr_grpo": {"max_completion_length": keys.max_new_tokens},
        }.get(keys.loss_type, {})
        mask = in_reply & batch["is_learned"][:, None]
        settings = self.given("beta", "loss_type", *_FOR_RATIOS) | divisor
        outcome = losses.grpo(
            logprobs, mask, batch["advantages"], batch.get("old_logprobs"), reference, **settings
        )
        return outcome._with_sum("entropy", (entropies * in_reply).sum(), in_reply.sum())

    def _logprobs(self, holder: ObjectiveModel, batch: Batch, return_entropy: bool = False) -> Tensor:
        """Returns them at the temperature that the replies were drawn with."""
        (_, rows, head), target = holder.read(batch)
        cooling = 1 / self.keys.temperature
        head = head._replace(
            logit_scale=head.logit_scale * cooling, softcap=head.softcap and head.softcap * cooling
        )
        return losses.token_logprobs(
            rows, head, target, return_entropy=return_entropy, backend=self.context.backend
        )

    def _under_reference(self, holder: ObjectiveModel, score: Callable[[ObjectiveModel], Tensor]) -> Tensor:
        if self._copy is not None:
            with torch.no_grad():
                return self._copy(score)
        with holder.at_rest(adapters=False):
            return score(holder)
