"""Lets a run go on whose rows an earlier version read in another way.

A run from reading version 2 keeps that version's rules to its end, and so its tokens: `is_legacy` selects
them. A run from version 1 moves on to those rules, with a notice if that changes its tokens.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..config.data import Loader
from .feed import Feed

# Stored with checkpoints. Version 1 stored none. Raise it when the same rows give other tokens.
READING_VERSION = 3
LEGACY_VERSION = 2
LEGACY_NOTICE = (
    "an earlier release started this run, so its rows are read by that release's rules. "
    "A new run may get other targets from them"
)
NOTICE = (
    "Notice: this version reads the training data more exactly than the one that started the run, so its "
    "tokens differ. The run goes on from the same step with the corrected tokens, and some rows of this "
    "epoch may come twice or not at all."
)


def with_legacy_defaults(loader: Loader) -> Loader:
    """Returns the loader with version 2's value for each key whose default has changed since."""
    dataset = loader.dataset
    dataset = dataclasses.replace(
        dataset, overflow=dataset.overflow or "truncate", target_responses=dataset.target_responses or "last"
    )
    return dataclasses.replace(loader, dataset=dataset)


def is_reread(stored: Mapping[str, Any], current: Mapping[str, Any], feed: Feed) -> bool:
    """Returns whether two signatures' data differ only in sets that version 1 may have read otherwise."""
    (old_sets, _, *old_order), (sets, _, *order) = stored["train_loader"], current["train_loader"]
    has_new_keys = feed.dataset.eval_fraction or feed.dataset.overflow != "truncate"
    if "reading" in stored or has_new_keys or old_order != order or len(old_sets) != len(sets):
        return False
    differing = [x for x, old, new in zip(feed.sets, old_sets, sets, strict=True) if old[0] != new[0]]
    return bool(differing) and all(tokenised.corrected for tokenised in differing)
