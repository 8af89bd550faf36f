"""Defines what an objective is: its keys, its rows, the models beside the trained one, and its loss."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from ...losses import Outcome
from ...ops._backend import Backend
from ...rewrite.core.options import Options
from ...rewrite.trainers import TrainerRewrite
from ..batching import Batching
from ..config.data import Dataset
from ..config.parse import Notices, Section
from ..config.schedule import Schedule
from ..config.schema import Model, Recipe
from ..data.feed import Batch, Feed
from ..data.formats import Reader, TextReader
from ..errors import RecipeError
from ..model.fingerprint import Fingerprint, fingerprint
from ..model.models import LanguageModel
from ..model.placement import Placement
from ..model.spec import ModelSpec
from ..model.trainee import place
from .objective_model import ObjectiveModel


@dataclass
class GlobalBatch:
    """Holds the rows that one loss is a mean over: a step's, or an evaluation's, on all ranks."""

    feed: Feed
    rows: np.ndarray
    summary: Any = None  # What an objective has worked out about them all, at its first microbatch.


@dataclass
class RunContext:
    """Holds what an objective may know of the run that it is part of."""

    placement: Placement
    batching: Batching
    schedule: Schedule
    liger: dict[str, Any] | None
    progress_bar: bool
    reply_ends: Callable[[], list[int]]  # Gives the tokens on which the export will stop a reply.
    steps_done: int = 0
    # Whether the trained model keeps packed examples apart by itself, once the trainer has rewritten it.
    isolates: Callable[[], bool] = bool
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # Of each model's frozen weights.

    @property
    def backend(self) -> Backend:
        return "torch" if self.liger is None else self.liger.get("backend", "auto")

    def prefetch(self) -> None:
        """Starts to prepare the images of the steps that remain."""
        self.batching.prefetch(range(self.steps_done + 1, self.schedule.steps + 1))

    def frozen(self, spec: ModelSpec, rounds_alike: bool = False) -> nn.Module:
        """Returns a model that never trains, sharded and rewritten as the trained one is.

        It stays out of FP8, unless it `rounds_alike`: a reference must start with the policy's own scores.
        """
        placed = place(spec, lambda model: ObjectiveModel(model).requires_grad_(False).eval(), self.placement)
        module, self.fingerprints["reference or teacher"] = placed.module, fingerprint(placed)
        if self.liger is not None:
            options = Options(**self.liger)
            options = replace(options, recompute="cheap", fp8=options.fp8 and rounds_alike)
            try:
                TrainerRewrite(module, options, self.placement.ranks.device)
            except RuntimeError as error:
                raise RecipeError(f"`algorithms.liger`, on the frozen model: {error}") from None
        return module


class Objective:
    """This is the base of all objectives. A run first calls the methods from `settle` to `check_tokens`.

    It then calls `import_code`, `prepare` and `hold`, and `loss` for each microbatch.
    """

    @dataclass(kw_only=True)
    class Keys(Section):
        """This is the recipe's `objective` section.

        A key that is None takes the loss function's own default.
        """

        name: str

    keys: Any
    context: RunContext
    terms: tuple[str, ...] = ()  # What its loss always reports beside itself.
    frozen_model: ModelSpec | None = None  # A reference or a teacher that stays on the device.
    keeps_activations = True
    takes_images = False  # If it does, `rows` may be called before `plan_models`.

    def __init__(self, keys: Keys) -> None:
        self.keys = keys

    def given(self, *names: str) -> dict[str, Any]:
        """Returns the keys that are set, of `names` or of all."""
        found = vars(self.keys).items()
        return {key: value for key, value in found if value is not None and (key in names or not names)}

    def settle(self, model: Model, locate: Callable[[str | None], str | None]) -> None:
        """Fills in defaults, finds files, and refuses keys that would be ignored or wrong."""

    def check_recipe(self, recipe: Recipe, folder: Path, notices: Notices) -> None:
        """Refuses what does not go with it in the other sections of the recipe, which lies in `folder`."""

    def check_dataset(self, dataset: Dataset, key: str) -> None:
        refuse(
            dataset.packing_ratio not in (None, 1),
            f"`{key}.packing_ratio` does not go with an `objective`. Remove it and raise the batch size: "
            "with `algorithms.liger`, padding costs nothing.",
        )

    def plan_models(
        self, policy: ModelSpec, tokenizer: PreTrainedTokenizerBase, precision: str, notices: Notices
    ) -> None:
        """Checks the models that it needs beside the trained one, before any weights load."""

    def rows(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Reader, type[Feed]]:
        """Returns the reader of its rows, and the class that batches them."""
        return TextReader(), Feed

    @property
    def batching_class(self) -> Callable[..., Batching]:
        return Batching

    def check_tokens(self, feed: Feed) -> None:
        """Refuses rows whose tokens its other models would read as other tokens."""

    def import_code(self, batching: Batching) -> None:
        """Imports the user's code that it will run. An export needs none, so planning leaves this out."""

    def prepare(self, context: RunContext) -> None:
        """Builds its other models.

        The trained one is built later, so they need not share the card with it.
        """
        self.context = context
        context.prefetch()

    def hold(self, model: LanguageModel) -> nn.Module:
        """Returns the module that is trained."""
        return ObjectiveModel(model)

    def loss(self, trainee: nn.Module, batch: Batch, global_batch: GlobalBatch) -> Outcome:
        """Returns the mean over the microbatch's `supervised` items."""
        outcomes: list[Outcome] = []

        def compute(holder: ObjectiveModel) -> torch.Tensor:
            outcomes.append(self.compute(holder, batch, global_batch))
            return outcomes[0].loss

        # FSDP hangs its backward hooks on the tensors that the holder's call returns.
        return Outcome(trainee(compute), outcomes[0].terms, outcomes[0].counts)

    def held_out_loss(self, trainee: nn.Module, batch: Batch, global_batch: GlobalBatch) -> Outcome:
        """Returns what an evaluation takes the mean of."""
        return self.loss(trainee, batch, global_batch)

    def held_out_means(self, means: dict[str, float]) -> dict[str, float]:
        """Returns an evaluation's figures, from the means over all its batches."""
        return means

    def compute(self, holder: ObjectiveModel, batch: Batch, global_batch: GlobalBatch) -> Outcome:
        """Returns the loss. It runs inside the call of `holder`."""
        raise NotImplementedError


def refuse(condition: object, message: str) -> None:
    if condition:
        raise RecipeError(message)


def refuse_other_targets(name: str, scored: str, dataset: Dataset, key: str) -> None:
    refuse(
        "all" in (dataset.target_prompts, dataset.target_responses),
        f"`{name}` scores {scored}. Remove `{key}.target_prompts` and `target_responses`.",
    )
    refuse(dataset.overflow == "split", f"`{name}` scores {scored} whole. Set `{key}.overflow` to drop.")
