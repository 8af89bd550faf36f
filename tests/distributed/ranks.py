"""Runs modules' `CASES` on two ranks, and records each one's outcome, so that one launch shows every failure.

The ranks pose as two nodes with one device each, so that with a GPU they share it, over gloo.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import time
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

ON_GPU = torch.cuda.is_available()
PASSED = "passed"
_LAUNCH_SECONDS = 150 if ON_GPU else 900
_IMPORTED_LATE = (
    "transformers.models.llama.modeling_llama",
    "transformers.models.mpt.modeling_mpt",
    "transformers.models.auto.tokenization_auto",
    "torch.distributed.checkpoint.state_dict",
    "datasets",
)


def environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    return os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }


def check(modules, pattern, folder):
    """One launch, of the cases whose names match. The failure names each that failed, with its traceback."""
    command = [sys.executable, "-m", __name__, str(folder), pattern, *modules]
    launched = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment(), capture_output=True, text=True
    )
    if not (folder / "names").exists():
        logs = [launched.stderr, *(path.read_text() for path in folder.glob("*.log"))]
        pytest.fail("\n".join(log[-2500:] for log in logs), pytrace=False)
    names = (folder / "names").read_text().splitlines()
    assert names
    failures, unfinished = [], []
    for number, name in enumerate(names):
        paths = [folder / f"{number}.{rank}" for rank in (0, 1)]
        outcomes = {path.read_text() for path in paths if path.exists()} - {PASSED}
        failures += [f"FAILED {name}\n{outcome}" for outcome in sorted(outcomes)]
        unfinished += [name] * (not all(path.exists() for path in paths))
    if unfinished:
        logs = [launched.stderr, *(path.read_text() for path in sorted(folder.glob("*.log")))]
        failures += [f"NOT FINISHED {unfinished}", *(log[-2500:] for log in logs)]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def _share_the_gpu():
    """NCCL refuses two ranks on one card, and a device mesh would ask for it."""
    from torch.distributed import device_mesh

    new_group = device_mesh.new_group
    device_mesh.new_group = lambda *args, **kwargs: new_group(*args, **kwargs | {"backend": "gloo"})
    if "composer" in sys.modules:
        sys.modules["composer"].devices.DeviceGPU.dist_backend = "gloo"


def _pass_the_cpu_off_as_a_gpu():
    """FSDP1 runs on a CPU when it is told to, but the trainers tell it to use the current GPU."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    cpu, init, to_empty = torch.device("cpu"), FullyShardedDataParallel.__init__, torch.nn.Module.to_empty
    FullyShardedDataParallel.__init__ = lambda *args, **kwargs: init(*args, **kwargs | {"device_id": cpu})
    torch.nn.Module.to_empty = lambda self, device, recurse=True: to_empty(self, device=cpu, recurse=recurse)
    torch.cuda.current_device = lambda: 0


def _cases(modules, pattern, kind="CASES"):
    return {
        f"{module}: {name}": case
        for module in modules
        for name, case in getattr(importlib.import_module(f"tests.distributed.{module}"), kind, {}).items()
        if re.search(pattern, f"{module}: {name}")
    }


def _outcome(name, case):
    outcome, start = PASSED, time.monotonic()
    try:
        with mock.patch.dict(os.environ):  # Lightning removes WORLD_SIZE when it ends.
            case()
    except (Exception, pytest.fail.Exception):
        outcome = traceback.format_exc(limit=-7)
    print(f"case {name}: {time.monotonic() - start:.1f} s", flush=True)
    return outcome


def _run_rank(rank, folder, pattern, modules):
    os.environ.update(RANK=str(rank), NODE_RANK=str(rank), GROUP_RANK=str(rank))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.chdir(folder)
    faulthandler.enable()
    faulthandler.dump_traceback_later(_LAUNCH_SECONDS - 10)
    warnings.simplefilter("ignore")
    cases = _cases(modules, pattern)
    if rank == 0:
        (folder / "names").write_text("\n".join([*cases, *_cases(modules, pattern, "FORKING_CASES")]))
    _share_the_gpu() if ON_GPU else _pass_the_cpu_off_as_a_gpu()
    for number, (name, case) in enumerate(cases.items()):
        if not dist.is_initialized():
            store = f"file://{folder}/store{number}"
            dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
        paths = [folder / f"{number}.{either}" for either in (0, 1)]
        (folder / f"new{rank}").write_text(_outcome(name, case))
        (folder / f"new{rank}").rename(paths[rank])
        while not paths[1 - rank].exists():
            time.sleep(0.005)
        if any(path.read_text() != PASSED for path in paths):  # The ranks may be out of step.
            with contextlib.suppress(Exception):
                dist.destroy_process_group()
    os._exit(0)


def main(folder, pattern, *modules):
    folder, context = Path(folder), multiprocessing.get_context("spawn" if ON_GPU else "fork")
    if not ON_GPU:  # Imports are slow, so the ranks are forked after them. CUDA forbids that.
        for module in _IMPORTED_LATE:
            importlib.import_module(module)
        first = len(_cases(modules, pattern))
        gc.freeze()
        # These start ranks of their own, and get a folder.
        for number, (name, case) in enumerate(_cases(modules, pattern, "FORKING_CASES").items(), first):
            (own := folder / f"case{number}").mkdir()
            outcome = _outcome(name, partial(case, own))
            for rank in (0, 1):
                (folder / f"{number}.{rank}").write_text(outcome)
    ranks = [context.Process(target=_run_rank, args=(rank, folder, pattern, modules)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + _LAUNCH_SECONDS
    while time.monotonic() < deadline and any(process.is_alive() for process in ranks):
        if any(process.exitcode for process in ranks):
            break
        time.sleep(0.05)
    for process in ranks:
        process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
