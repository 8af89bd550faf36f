"""Says when a run's evaluations are due, and gives their batches and their means."""

import math

import numpy as np

from ..batching import Batching
from ..config.schedule import Interval
from ..objectives.base import GlobalBatch
from .loader import RunLoader
from .means import MeanTracker


class Evaluation:
    def __init__(self, batching: Batching, interval: Interval, first: bool, is_cross_entropy: bool) -> None:
        self._batching, self._interval, self._first = batching, interval, first
        self._is_cross_entropy = is_cross_entropy
        self._global_batch: GlobalBatch | None = None
        self.means = MeanTracker()

    def is_due(self, step: int) -> bool:
        """Returns whether an evaluation follows `step`. Step 0 is before training."""
        return self._batching.eval is not None and (self._interval.is_due(step) if step else self._first)

    def batches(self) -> RunLoader | None:
        batching, feed = self._batching, self._batching.eval
        if feed is None:
            return None
        rows = batching.eval_rows()
        return RunLoader(lambda index: feed.collate(batching.own_eval_rows(rows[index])), len(rows))

    @property
    def global_batch(self) -> GlobalBatch:
        if self._global_batch is None:
            assert self._batching.eval is not None
            self._global_batch = GlobalBatch(self._batching.eval, np.concatenate(self._batching.eval_rows()))
        return self._global_batch

    def end(self) -> dict[str, float]:
        """Returns the mean loss and terms over all ranks."""
        self._global_batch = None
        return self.means.send(self._batching.ranks).read()[0]

    def for_loggers(self, means: dict[str, float]) -> dict[str, float]:
        """Returns the means under llm-foundry's names."""
        if self._is_cross_entropy:
            loss = means["loss"]
            means = {"LanguageCrossEntropy": loss, "LanguagePerplexity": math.exp(min(loss, 700))}
        return {f"metrics/eval/{name}": mean for name, mean in means.items()}
