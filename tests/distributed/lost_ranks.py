"""A rank that fails takes the other with it, and is named. No launcher is there to end the survivor."""

import multiprocessing
import os
import signal
import sys
from functools import partial

import torch

from liger_lightning.cli import main
from liger_lightning.recipe.ranks import leave_process_group
from liger_lightning.recipe.run.training_run import TrainingRun
from tests.distributed.ranks import environment
from tests.distributed.recipes import TRAINERS
from tests.recipe.support import SHORT, SMOKE


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def _rank(rank, victim, fault, trainer, folder, variables):
    os.environ.update(variables, RANK=str(rank), NODE_RANK=str(rank), HF_DATASETS_CACHE=str(folder / "cache"))
    log = os.open(folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    loss = TrainingRun.loss
    TrainingRun.loss = lambda self, *args: fault() if (rank, self.step) == (victim, 2) else loss(self, *args)
    settings = [f"trainer={trainer}", "fsdp_config.version=2", "dist_timeout=600", f"run_dir={folder}/run"]
    sys.exit(main(["train", str(SMOKE), *SHORT, *settings]))


def lose(victim, fault, trainer, folder):
    context, variables = multiprocessing.get_context("fork"), environment()
    ranks = [
        context.Process(target=_rank, args=(n, victim, fault, trainer, folder, variables)) for n in (0, 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    logs, survivor = [(folder / f"{rank}.txt").read_text() for rank in (0, 1)], 1 - victim
    assert ranks[survivor].exitcode == 1 and f"rank {victim} stopped" in logs[survivor], logs[survivor][
        -2000:
    ]
    if fault is run_out_of_memory:
        message = logs[victim].partition(f"liger-lightning (rank {victim}):")[2]
        assert ranks[victim].exitcode == 1 and "out of memory" in message, logs[victim][-2000:]


def _broadcast_and_leave(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = environment()["GLOO_SOCKET_IFNAME"]
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.distributed.broadcast_object_list([rank])
    leave_process_group()


def end_after_a_broadcast(folder):
    """On torch 2.7, one in six of these deadlocks if the group is destroyed at once."""
    context = multiprocessing.get_context("fork")
    for attempt in range(20):
        ranks = [
            context.Process(target=_broadcast_and_leave, args=(n, folder / str(attempt))) for n in (0, 1)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(30)
            process.kill()
        assert [process.exitcode for process in ranks] == [0, 0]


FORKING_CASES = {
    "the last collective is a broadcast": end_after_a_broadcast,
    "rank 0 is killed": partial(lose, 0, die, "lightning"),
    "rank 1 runs out of memory": partial(lose, 1, run_out_of_memory, TRAINERS[-1]),
}
