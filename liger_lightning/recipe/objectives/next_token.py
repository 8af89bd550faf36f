"""Computes next-token cross-entropy, the objective of a recipe that names none."""

from torch import nn
from transformers import PreTrainedTokenizerBase

from ...losses import Outcome
from ..config.data import Dataset
from ..data.feed import Batch, Feed, NextTokenFeed
from ..data.formats import Reader, TextReader
from ..model.forward import mean_loss
from ..model.models import LanguageModel
from .base import GlobalBatch, Objective
from .regularisers import ModelSetting, auxiliary_loss_weights, zeroed


class NextToken(Objective):
    """Takes the model's own loss, so it needs no `ObjectiveModel`, and its rows may be packed."""

    takes_images = True
    _auxiliary: list[ModelSetting] | None = None

    def check_dataset(self, dataset: Dataset, key: str) -> None:
        """Accepts every key of a dataset."""

    def rows(self, tokenizer: PreTrainedTokenizerBase) -> tuple[Reader, type[Feed]]:
        return TextReader(), NextTokenFeed

    def hold(self, model: LanguageModel) -> nn.Module:
        return model

    def loss(self, trainee: nn.Module, batch: Batch, global_batch: GlobalBatch) -> Outcome:
        placement = self.context.placement
        batch = batch | global_batch.feed.image_inputs(batch, batch["input_ids"])
        in_step_with = placement.ranks if placement.is_sharded else None
        if self._auxiliary is None:
            self._auxiliary = auxiliary_loss_weights(trainee)
        # The held-out loss is reported as a cross-entropy and a perplexity, so nothing is added to it.
        with zeroed(self._auxiliary if global_batch.feed is self.context.batching.eval else []):
            return Outcome(mean_loss(trainee, batch, self.context.isolates(), in_step_with), {}, {})
