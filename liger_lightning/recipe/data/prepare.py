"""Turns a recipe's loaders into the feeds of training and of evaluation."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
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
from .images.processor import RowProcessor
from .sources import open_source
from .tokens.cache import TokenisedSet, hash_rows, tokenise
from .tokens.encoding import ImagesFound
from .tokens.keys import HashedRecords


@dataclass
class FeedBuilder:
    """Builds a run's feeds. `reading` is the version of the rules for rows, an earlier one if it resumes.

    `processor` loads the model's processor, or is the reason why this recipe takes no images.
    """

    read: Reader
    feed_class: type[Feed]
    tokenizer: PreTrainedTokenizerBase
    seed: int
    recipe_folder: Path
    notices: Notices
    ranks: Ranks
    reading: int
    processor: Callable[[], RowProcessor] | str
    fetches: bool  # Whether the addresses of images may be fetched.
    _rows: dict[str, list[HashedRecords]] = field(default_factory=dict, init=False)

    @property
    def is_legacy(self) -> bool:
        return self.reading <= resuming.LEGACY_VERSION

    def feeds(self, train: Loader, evaluation: Loader | None) -> tuple[Feed, Feed | None]:
        if self.is_legacy:
            self.notices.add("train_loader", resuming.LEGACY_NOTICE)
            train = resuming.with_legacy_defaults(train)
            evaluation = evaluation and resuming.with_legacy_defaults(evaluation)
        with contextlib.ExitStack() as stack:
            for key, loader in (("train_loader", train), ("eval_loader", evaluation)):
                if loader:
                    self.ranks.on_all(partial(self._open, key, loader, stack), interruptible=True)
            # One image changes how all conversations are read, and text alone pays nothing to find that out.
            try:
                return self._feeds(train, evaluation, None)
            except ImagesFound as place:
                if isinstance(self.processor, str):
                    raise RecipeError(f"{place}: the row has images, and {self.processor}") from None
            except RecipeError:  # The processor's chat template may suit a row that the tokenizer's does not.
                if isinstance(self.processor, str) or not any(
                    self.ranks.on_all(self._has_images, interruptible=True)
                ):
                    raise
            return self._feeds(train, evaluation, self.processor())

    def _open(self, key: str, loader: Loader, stack: contextlib.ExitStack) -> None:
        opened = [
            open_source(
                source,
                f"{key}.dataset",
                self.recipe_folder,
                self.seed,
                self.notices,
                self.is_legacy,
                self.fetches,
            )
            for source in loader.dataset.sources
        ]
        self._rows[key] = [hash_rows(source, self.read, self.is_legacy, stack) for source in opened]

    def _has_images(self) -> bool:
        streams = (rows.stream()[0] for sources in self._rows.values() for rows in sources)
        return any(record and record.has_images for records in streams for _, record in records)

    def _feeds(
        self, train: Loader, evaluation: Loader | None, processor: RowProcessor | None
    ) -> tuple[Feed, Feed | None]:
        sets, held_out = self._sets("train_loader", train, processor), []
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
        return trained, self._feed(
            "eval_loader", self._sets("eval_loader", evaluation, processor), evaluation
        )

    def _sets(self, key: str, loader: Loader, processor: RowProcessor | None) -> list[TokenisedSet]:
        sources, key = self._rows[key], f"{key}.dataset"
        sets: list[TokenisedSet] = []

        def read() -> tuple[str, ...]:
            sets.extend(tokenise(rows, loader.dataset, self.tokenizer, processor) for rows in sources)
            return tuple(tokenised.digest for tokenised in sets)

        digests = self.ranks.on_all(read, interruptible=True)
        for source, tokenised in zip(loader.dataset.sources, sets, strict=True):
            if source.columns and source.columns.images and not tokenised.images.any():
                raise RecipeError(
                    f"`{key}.columns.images` is `{source.columns.images}`, and no row of {tokenised.name} "
                    "that is trained on has an image there. Mend the name, or remove it."
                )
        if len(set(digests)) > 1:
            raise RecipeError(
                f"`{key}.preprocessing_fn` gave the ranks different rows. Make it repeatable (seed its "
                "generators, and sort its sets), or save its rows to a file and train on that."
                if any(source.preprocessing_fn for source in loader.dataset.sources)
                else f"`{key}` gave the ranks different tokens. Give every node the same data files, "
                "tokenizer and package versions."
            )
        return sets

    def _feed(self, key: str, sets: list[TokenisedSet], loader: Loader) -> Feed:
        # Padding is masked out, so any real token will do, and every tokenizer here has this one.
        feed = self.feed_class(sets, loader, self.seed, pad_id=self.tokenizer.eos_token_id)
        if feed.packed and feed.images:
            raise RecipeError(
                f"rows with images cannot be packed. Remove `{key}.dataset.packing_ratio` and any rows that "
                "came packed, and raise the batch size: with `algorithms.liger`, padding costs nothing."
            )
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
