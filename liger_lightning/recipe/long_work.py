"""Lets ranks wait for each other's work for as long as it goes on, and no longer.

Ranks meet in rounds, until a round finds nobody at work. A thread attends for each rank that is still
working. A rank that died or froze misses a round, and that ends the others.

Rounds go through the rendezvous store. A collective from a second thread could cross the main thread's, or
wait behind its kernels until NCCL's watchdog ends the process. A gloo group beside NCCL's would need
a network setting that many clusters lack.
"""

import contextlib
import secrets
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from types import FrameType
from typing import TypeVar

import torch.distributed as dist

from .._compat.distributed import rendezvous_store
from .errors import RecipeError

T = TypeVar("T")
# Work that stays on one line for this many timeouts has hung. One call, such as an fsync, can outlast one.
_TIMEOUTS_TO_HANG = 5
_MOST_SECONDS_BETWEEN_ROUNDS = 1.0
_MOST_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_THE_STORE = 1.0


class Rounds:
    """Holds this rank's place in the rounds. Every rank makes it at the same point, in its main thread."""

    def __init__(self, timeout: float) -> None:
        name = [secrets.token_hex(8)]  # A launcher's store outlives ranks that it restarts.
        dist.broadcast_object_list(name)
        self._store = rendezvous_store(f"liger_lightning/rounds/{name[0]}")
        self.timeout, self.rank, self._count = timeout, dist.get_rank(), dist.get_world_size()
        self._number = 0

    @contextlib.contextmanager
    def waited_for(self, interruptible: bool) -> Iterator[None]:
        """Ends once every rank has left the block, which must run no collective.

        If another rank is lost meanwhile, the block runs to its end unless it is `interruptible`.
        """
        deputy = _Deputy(self, interruptible)
        with deputy.attending():
            try:
                yield
            except BaseException:
                self.give_up("left")
                raise
        deputy.raise_failure()
        while self.attend(is_working=False):
            pass

    def attend(self, is_working: bool) -> bool:
        """Returns, once all ranks have come, whether any is still working."""
        self._number += 1
        return _within(self.timeout + _SECONDS_FOR_THE_STORE, partial(self._meet, self._number, is_working))

    def give_up(self, how: str) -> None:
        """Tells the others that this rank has `left` with an error, or has `hung`."""
        with contextlib.suppress(RuntimeError):
            _within(_SECONDS_FOR_THE_STORE, partial(self._store.set, how, str(self.rank)))

    def _meet(self, number: int, is_working: bool) -> bool:
        # No rank is two rounds ahead of another, so two keys serve all rounds.
        store, working, start = self._store, f"working{number % 2}", time.monotonic()
        if is_working:
            store.set(working, str(number))
        arrivals = store.add("arrivals", 1)
        while arrivals < number * self._count:
            if store.check(["hung"]):
                raise _has_hung(int(store.get("hung")))
            if store.check(["left"]):
                raise dist.DistStoreError("a rank left with an error")
            if (waited := time.monotonic() - start) > self.timeout:
                raise dist.DistStoreError(f"not all ranks came in {waited:.0f} s")
            time.sleep(min(waited / 8, _MOST_SECONDS_BETWEEN_LOOKS))
            arrivals = store.add("arrivals", 0)
        return store.check([working]) and int(store.get(working)) == number


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Makes a call to the store in a thread, since a store whose host has frozen never answers."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="Rounds", daemon=True).start()
    if not wait([answer], seconds).done:
        raise dist.DistStoreError(f"the rendezvous store gave no answer in {seconds:.0f} s")
    return answer.result()


def _has_hung(rank: int) -> RecipeError:
    return RecipeError(
        f"rank {rank} hangs: it has stayed on one line for {_TIMEOUTS_TO_HANG} times `dist_timeout`. "
        "Its log shows where. If that line is only slow, raise `dist_timeout`."
    )


class _Deputy:
    """Attends the rounds for the thread that made it, and watches that this thread moves on."""

    def __init__(self, rounds: Rounds, interruptible: bool) -> None:
        self._rounds, self._timeout, self._interruptible = rounds, rounds.timeout, interruptible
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
                if has_hung := self._stands_still():
                    print(f"Rank {self._rounds.rank} hangs here:", file=sys.stderr)
                    traceback.print_stack(sys._current_frames()[self._worker])
                    self._rounds.give_up("hung")
                    time.sleep(_SECONDS_FOR_THE_STORE)  # The others read it before the store's host exits.
                    raise _has_hung(self._rounds.rank)
                self._rounds.attend(is_working=True)
        except (RuntimeError, RecipeError) as error:
            self._failure = error
            if self._hears_signals and (self._interruptible or has_hung):
                signal.pthread_kill(self._worker, signal.SIGALRM)
        finally:
            self._place = None

    def _stands_still(self) -> bool:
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
