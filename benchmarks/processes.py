"""A process for each measurement, so that none inherits another's patches, memory or compiled code.

Importing torch and transformers takes longer than most measurements, so workers are forked from a parent
that has imported them and has never touched CUDA.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from .machine import describe

Result = dict[str, Any]
# A job may be a generator. Each `yield` then hands a result over and waits for the job's next turn.
Job = Callable[[], Result | Iterator[Result]]
USABLE_SHARE = 0.9  # Of the card's memory, for workers that run together.


def _die_with_parent() -> None:
    """An orphan would hold its share of the card."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(job: Job, pipe: Connection, log: Path) -> None:
    os.setsid()  # So that stopping this worker stops its compilers too.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        results = job()
        for result in [results] if isinstance(results, dict) else results:
            pipe.send(result)
            pipe.recv()
    except (Exception, SystemExit) as error:
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        pipe.send({"error": summary, "details": traceback.format_exc(limit=-6)[-2000:]})


class Worker:
    def __init__(self, job: Job, method: str, log: Path, timeout: float) -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self._log, self._timeout, self.deadline = log, timeout, time.monotonic() + timeout
        self._result: Result | None = None
        self._process = context.Process(target=_serve, args=(job, theirs, log))
        self._process.start()
        theirs.close()

    def result(self) -> Result:
        """Waits for what the job gives in its present turn. A failure gives an `error`, from then on."""
        if self._result is None:
            self._result = self._receive()
            if "error" in self._result:
                self.stop()
        return self._result

    def _receive(self) -> Result:
        wait([self.pipe, self._process.sentinel], max(self.deadline - time.monotonic(), 0))
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return self.pipe.recv()
        late = time.monotonic() >= self.deadline
        output = self._log.read_text(errors="replace")[-2000:] if self._log.exists() else ""
        return {"error": f"no result in {self._timeout:g} s" if late else "crashed", "details": output}

    def resume(self) -> None:
        """Starts the job's next turn, once the present one has ended well."""
        if "error" not in self.result():
            self._result, self.deadline = None, time.monotonic() + self._timeout
            with contextlib.suppress(OSError):
                self.pipe.send(None)

    def finish(self) -> Result:
        """Gives a waiting job its last turn, and returns once its memory is free."""
        self.resume()
        result = self.result()
        self.stop()
        return result

    def stop(self) -> None:
        if not self.pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
            self.pipe.close()


class Workers:
    """Starts jobs, and stops whichever are left when the `with` block ends."""

    def __init__(self, imports: Sequence[str], timeout: float) -> None:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Then asking for a GPU does not start CUDA.
        for name in imports:
            with contextlib.suppress(ImportError):  # The job that needs it will say so.
                importlib.import_module(name)
        self._scratch = tempfile.TemporaryDirectory(prefix="liger-benchmark-", ignore_cleanup_errors=True)
        self.scratch, self.timeout = Path(self._scratch.name), timeout
        self.caches = self.scratch
        self._started: list[Worker] = []
        for method in ("fork", "spawn"):  # An import may have started CUDA after all.
            self._method = method
            self.machine = self.run(describe)
            if "error" not in self.machine:
                return
            print(f"A worker started by {method} failed: {self.machine['error']}", flush=True)
        raise SystemExit(self.machine["details"])

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._started:
            worker.stop()
        self._scratch.cleanup()

    def start(self, job: Job) -> Worker:
        sys.stdout.flush()
        log = self.scratch / f"{len(self._started)}.log"
        self._started.append(Worker(job, self._method, log, self.timeout))
        return self._started[-1]

    def run(self, job: Job) -> Result:
        worker = self.start(job)
        result = worker.result()
        worker.stop()
        return result

    def in_turn(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """For jobs that yield twice: all get ready together, and then each has the machine to itself."""
        workers = [self.start(job) for job in jobs]
        for worker in workers:
            worker.result()
        for worker in workers:
            yield worker.finish()

    def together(self, jobs: Sequence[Job], gibs: Sequence[float]) -> list[Result]:
        """As many at a time as the card's memory allows, given each job's need. On a CPU, one a core."""
        waiting, running, results = list(range(len(jobs))), {}, {}
        card = self.machine["gib"]
        while waiting or running:
            for index in list(waiting):
                need = gibs[index] + sum(gibs[other] for other in running)
                fits = need <= USABLE_SHARE * card if card else len(running) < self.machine["cores"]
                if not running or fits:
                    waiting.remove(index)
                    running[index] = self.start(jobs[index])
            ready = wait([worker.pipe for worker in running.values()], 1)
            for index, worker in list(running.items()):
                if worker.pipe in ready or worker.deadline < time.monotonic():
                    results[index] = worker.result()
                    running.pop(index).stop()
        return [results[index] for index in range(len(jobs))]
