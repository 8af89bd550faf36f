"""Turns a recipe's loaders into the feeds of training and of evaluation."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..config.data import Loader
from ..config.parse import Notices
from ..errors import RecipeError
from ..ranks import Ranks
from . import resuming
from .feed import Feed
from .formats import Reader
from .sources import open_source
from .tokens.cache import TokenisedSet, tokenise


@dataclass
class FeedBuilder:
    """Builds a run's feeds. `reading` is the version of the rules for rows, an earlier one if it resumes."""

    read: Reader
    feed_class: type[Feed]
    tokenizer: PreTrainedTokenizerBase
    seed: int
    recipe_folder: Path
    notices: Notices
    ranks: Ranks
    reading: int

    @property
    def is_legacy(self) -> bool:
        return self.reading <= resuming.LEGACY_VERSION

    def feeds(self, train: Loader, evaluation: Loader | None) -> tuple[Feed, Feed | None]:
        if self.is_legacy:
            self.notices.add("train_loader", resuming.LEGACY_NOTICE)
            train = resuming.with_legacy_defaults(train)
            evaluation = evaluation and resuming.with_legacy_defaults(evaluation)
        sets, held_out = self._sets("train_loader", train), []
        if fraction := train.dataset.eval_fraction:
            groups = [[tokenised] for tokenised in sets] if self.is_legacy else [sets]
            masks = [mask for group in groups for mask in _held_out(group, fraction)]
            held_out = [x.part(mask) for x, mask in zip(sets, masks, strict=True) if mask.any()]
            sets = [x.part(~mask) for x, mask in zip(sets, masks, strict=True)]
            evaluation = Loader(dataset=dataclasses.replace(train.dataset, mix=[], shuffle=False))
        trained = self._feed("train_loader", sets, train)
        if evaluation is None:
            return trained, None
        if held_out:
            return trained, self.feed_class(held_out, evaluation, self.seed, self.tokenizer.eos_token_id)
        return trained, self._feed("eval_loader", self._sets("eval_loader", evaluation), evaluation)

    def _sets(self, key: str, loader: Loader) -> list[TokenisedSet]:
        dataset, key = loader.dataset, f"{key}.dataset"
        sets: list[TokenisedSet] = []

        def read() -> tuple[str, ...]:
            opened = [
                open_source(source, key, self.recipe_folder, self.seed, self.notices, self.is_legacy)
                for source in dataset.sources
            ]
            sets.extend(tokenise(x, self.read, dataset, self.tokenizer, self.is_legacy) for x in opened)
            return tuple(tokenised.digest for tokenised in sets)

        if len(set(self.ranks.on_all(read, interruptible=True))) > 1:
            raise RecipeError(
                f"`{key}.preprocessing_fn` gave the ranks different rows. Make it repeatable (seed its "
                "generators, and sort its sets), or save its rows to a file and train on that."
                if any(source.preprocessing_fn for source in dataset.sources)
                else f"`{key}` gave the ranks different tokens. Give every node the same data files, "
                "tokenizer and package versions."
            )
        return sets

    def _feed(self, key: str, sets: list[TokenisedSet], loader: Loader) -> Feed:
        # Padding is masked out, so any real token will do, and every tokenizer here has this one.
        feed = self.feed_class(sets, loader, self.seed, pad_id=self.tokenizer.eos_token_id)
        ratio, reached = loader.dataset.packing_ratio, len(feed.lengths) / len(feed)
        if isinstance(ratio, float) and len(feed) > math.ceil(len(feed.lengths) / ratio):
            self.notices.add(f"{key}.dataset.packing_ratio", f"only {reached:.1f} whole examples fit a row")
        return feed


def _held_out(sets: list[TokenisedSet], fraction: float) -> list[np.ndarray]:
    """Returns which examples of each set are held out. A row's pieces and copies stay on one side.

    Rows are chosen by fingerprint, so neither the seed nor the tokenizer has a say. Small sets choose first,
    and a larger one makes up its share from the rows that no other has placed.
    """
    held = placed = np.zeros(0, dtype=np.uint64)
    distinct = [(np.unique(tokenised.fingerprints), tokenised.name) for tokenised in sets]
    for rows, name in sorted(distinct, key=lambda item: (len(item[0]), item[0].tobytes())):
        share = min(max(round(fraction * len(rows)), 1), len(rows) - 1)
        lacking = max(share - int(np.isin(rows, held).sum()), 0)
        held = np.concatenate([held, rows[~np.isin(rows, placed)][:lacking]])
        placed = np.concatenate([placed, rows])
        if len(rows) < 2 or np.isin(rows, held).all():
            raise RecipeError(
                f"`eval_fraction` needs two different rows, one of them to train on, and {name} has too few. "
                "Add rows, or remove it."
            )
    return [np.isin(tokenised.fingerprints, held) for tokenised in sets]
