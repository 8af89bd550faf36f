"""Lets ranks wait for each other's work for as long as it goes on, and no longer.

Ranks meet in rounds of one small collective, until a round finds nobody at work. A thread attends for each
rank that is still working. So no collective waits for long, and a rank that died or froze fails one as usual.
"""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

import torch
import torch.distributed as dist

from .errors import RecipeError

# Work that stays on one line for this many timeouts has hung. One call, such as an fsync, can outlast one.
_TIMEOUTS_TO_HANG = 5
_MOST_SECONDS_BETWEEN_ROUNDS = 1.0


@contextlib.contextmanager
def waited_for(device: torch.device, timeout: float, interruptible: bool) -> Iterator[None]:
    """Ends once every rank has left the block, which must run no collective.

    If another rank is lost meanwhile, the block runs to its end unless it is `interruptible`.
    """
    deputy = _Deputy(device, timeout, interruptible)
    with deputy.attending():
        yield
    deputy.raise_failure()
    while _round(device, is_working=False, has_hung=False):
        pass


def _round(device: torch.device, is_working: bool, has_hung: bool) -> bool:
    """Returns whether any rank is still working."""
    answers = torch.tensor([int(is_working), dist.get_rank() if has_hung else -1], device=device)
    dist.all_reduce(answers, dist.ReduceOp.MAX)
    working, hung = answers.tolist()
    if hung >= 0:
        raise RecipeError(
            f"rank {hung} hangs: it has stayed on one line for {_TIMEOUTS_TO_HANG} times `dist_timeout`. "
            "Its log shows where. If that line is only slow, raise `dist_timeout`."
        )
    return bool(working)


class _Deputy:
    """Attends the rounds for the thread that made it, and watches that this thread moves on."""

    def __init__(self, device: torch.device, timeout: float, interruptible: bool) -> None:
        self._device, self._timeout, self._interruptible = device, timeout, interruptible
        self._worker, self._done = threading.get_ident(), threading.Event()
        self._hears_signals = threading.current_thread() is threading.main_thread()
        self._failure: Exception | None = None
        self._moved_at = time.monotonic()
        self._place: tuple[FrameType, int] | None = None

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._hears_signals:
                stack.callback(
                    signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self.raise_failure)
                )
            thread = threading.Thread(target=self._attend, name="Deputy", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._done.set)
            yield

    def raise_failure(self, *_: object) -> None:
        if self._failure:
            raise self._failure

    def _attend(self) -> None:
        has_hung = False
        try:
            while not self._done.wait(min(self._timeout / 4, _MOST_SECONDS_BETWEEN_ROUNDS)):
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)  # Each thread has its own.
                if has_hung := self._has_hung():
                    print(f"Rank {dist.get_rank()} hangs here:", file=sys.stderr)
                    traceback.print_stack(sys._current_frames()[self._worker])
                _round(self._device, is_working=True, has_hung=has_hung)
        except (RuntimeError, RecipeError) as error:
            self._failure = error
            if self._hears_signals and (self._interruptible or has_hung):
                signal.pthread_kill(self._worker, signal.SIGALRM)
        finally:
            self._place = None

    def _has_hung(self) -> bool:
        still = time.monotonic() - self._moved_at
        if still < self._timeout:  # A frame that is held keeps its tensors alive, so it is taken seldom.
            return False
        frame = sys._current_frames()[self._worker]
        before, self._place = self._place, (frame, frame.f_lineno)
        # The wait for a lock is no hang: the rank that holds the lock is watched itself.
        awaits_lock = frame.f_globals.get("__name__", "").startswith("filelock")
        if awaits_lock or before not in (None, self._place):
            self._moved_at, self._place = time.monotonic(), None
            return False
        return before is not None and still > _TIMEOUTS_TO_HANG * self._timeout
