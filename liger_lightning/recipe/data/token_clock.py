"""Counts the tokens of a run's steps ahead of time, so that all ranks and every resume get the same count."""

import bisect
from functools import lru_cache

import numpy as np

from ..errors import RecipeError
from .feed import Feed

# Where epochs differ, each is shuffled to be counted. Shuffling a small set costs as much as 1,000 rows.
_MOST_ROWS_COUNTED, _LEAST_ROWS_AN_EPOCH = 10**9, 1000
_MOST_EPOCHS = 2**32  # An epoch's number seeds its order.


class TokenClock:
    """Counts real tokens, over all ranks: prompts and targets, but no padding."""

    def __init__(self, feed: Feed, batch_size: int) -> None:
        self._feed, self._size, self._steps = feed, batch_size, feed.steps_per_epoch(batch_size)
        # `drop_last` leaves out other rows in each epoch.
        self._epochs_differ = bool(feed.dataset.shuffle) and self._steps * batch_size < len(feed)
        self._epoch_starts = [0]
        self._within = lru_cache(maxsize=4)(self._count_epoch)

    def after(self, step: int) -> int:
        epoch, index = divmod(step, self._steps)
        return self._start_of(epoch) + (int(self._within(epoch)[index]) if index else 0)

    def step_reaching(self, reading: int) -> int:
        epoch = reading // int(self._within(0)[-1])
        if epoch >= _MOST_EPOCHS:
            raise RecipeError(f"{reading:,} tokens are {epoch:,} epochs of this data. Shorten that duration.")
        if self._epochs_differ:
            self._start_of(epoch)  # It refuses at once what is too far.
            while self._epoch_starts[-1] <= reading:
                self._start_of(len(self._epoch_starts))
            epoch = bisect.bisect_right(self._epoch_starts, reading) - 1
        return epoch * self._steps + int(
            np.searchsorted(self._within(epoch), reading - self._start_of(epoch))
        )

    def _start_of(self, epoch: int) -> int:
        if not self._epochs_differ:
            return epoch * int(self._within(0)[-1])
        if epoch * max(len(self._feed), _LEAST_ROWS_AN_EPOCH) > _MOST_ROWS_COUNTED:
            raise RecipeError(
                f"a duration spans {epoch:,} epochs, whose tokens take too long to count. "
                "Shorten it, give it in steps, or set `train_loader.drop_last: false`."
            )
        while len(starts := self._epoch_starts) <= epoch:
            starts.append(starts[-1] + int(self._within(len(starts) - 1)[-1]))
        return starts[epoch]

    def _count_epoch(self, epoch: int) -> np.ndarray:
        """Returns the epoch's tokens before its first step, and after each."""
        order = self._feed.rows(epoch + 1, len(self._feed))  # At this size, a step is an epoch.
        sums = np.concatenate([[0], self._feed.row_lengths[order].cumsum()])
        return sums[np.minimum(np.arange(self._steps + 1) * self._size, len(order))]


class NoTokenClock:
    """Stands for the clock of a run that samples its replies."""

    def after(self, step: int) -> int:
        raise RecipeError(
            "the tokens of sampled replies are not known ahead. "
            "Give durations in steps (100ba) or epochs (2ep)."
        )

    def step_reaching(self, reading: int) -> int:
        return self.after(reading)
