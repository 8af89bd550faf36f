"""Prints each rank's Python stack when no step ends for too long."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable

from .._compat.distributed import rendezvous_store
from . import exchange

_SECONDS_TO_HEAR_FROM_OTHERS = 10
_TIMEOUTS_FOR_A_SAVE = 5


class Watchdog:
    """It prints once for each stall. `relay` has rank 0 print the other ranks' stacks too."""

    def __init__(self, timeout: float, relay: bool, on_stall: Callable[[str], None]) -> None:
        self._timeout, self._relay, self._on_stall = timeout, relay, on_stall
        self._rank, self._world_size = exchange.rank(), exchange.world_size()
        self._trainer_thread = threading.get_ident()
        self._started_in_fit = self._is_in_fit()
        self._beats = 0
        self.is_saving: Callable[[], bool] = bool
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="TrainingGuard", daemon=True).start()

    def heartbeat(self) -> None:
        self._beats += 1

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        seen, since, reported = (self._beats, False), time.monotonic(), False
        while not self._stopped.wait(min(self._timeout / 10, 1.0)):
            saving = self.is_saving()
            limit = self._timeout * (_TIMEOUTS_FOR_A_SAVE if saving else 1)
            if seen != (self._beats, saving):
                seen, since, reported = (self._beats, saving), time.monotonic(), False
            elif not reported and time.monotonic() - since >= limit:
                # Composer tells no callback that an error ended the fit.
                if self._started_in_fit and not self._is_in_fit():
                    return
                reported = True
                problem = f"{'A save has lasted' if saving else 'No step has ended'} for {limit:g} s."
                stacks = self._stacks(problem)
                print(stacks, file=sys.stderr, flush=True)
                self._on_stall(problem)
                if self._relay and self._world_size > 1:
                    with contextlib.suppress(RuntimeError, ValueError):  # The store goes when a rank does.
                        self._pass_to_rank_zero(stacks)

    def _is_in_fit(self) -> bool:
        frame = sys._current_frames().get(self._trainer_thread)
        return frame is not None and any(f.f_code.co_name == "fit" for f, _ in traceback.walk_stack(frame))

    def _stacks(self, problem: str) -> str:
        frames = sys._current_frames()
        lines = [f"TrainingGuard: {problem} Stack of rank {self._rank}:"]
        # The trainer's thread last, where the eye lands. A hang in backward shows in autograd's thread.
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        for ident in sorted(frames.keys() - {threading.get_ident()}, key=lambda i: i == self._trainer_thread):
            lines.append(f" Thread {names.get(ident, ident)}:")
            lines += "".join(traceback.format_stack(frames[ident])).splitlines()
        return "\n".join(f"[rank {self._rank}] {line}" for line in lines)

    def _pass_to_rank_zero(self, stacks: str) -> None:
        # Through the rendezvous store, because a collective would queue behind the one that hangs.
        store = rendezvous_store("liger_lightning/stack")
        if self._rank:
            store.set(str(self._rank), stacks)
            return
        silent = [str(rank) for rank in range(1, self._world_size)]
        for _ in range(_SECONDS_TO_HEAR_FROM_OTHERS * 10):
            for rank in [rank for rank in silent if store.check([rank])]:
                print(store.get(rank).decode(), file=sys.stderr, flush=True)
                store.delete_key(rank)
                silent.remove(rank)
            if not silent or self._stopped.wait(0.1):
                return
        print(f"TrainingGuard: no stack came from rank {', '.join(silent)}.", file=sys.stderr, flush=True)
