"""Runs two ranks on the CPU, and writes what each saw for test_two_ranks.py to judge."""

import functools
import importlib
import json
import math
import multiprocessing
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from liger_lightning.monitor import stopwatch
from liger_lightning.monitor.flops import flop_costs
from liger_lightning.monitor.guard import NonFiniteError
from liger_lightning.monitor.models import trained_model
from liger_lightning.optim import AdamW
from liger_lightning.recipe.ranks import leave_process_group
from tests.monitor.harness import Bigram, Fit, batch, monitors, padded_batch, plain_loss, weights
from tests.monitor.test_counting import experts
from tests.monitor.test_guard import distil, poison_term, poisoned
from tests.monitor.test_throughput import Clock

TRAINER, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), None


def all_three(**guard_options):
    classes = monitors(TRAINER)
    return [classes.ThroughputMonitor(), classes.MemoryMonitor(), classes.TrainingGuard(**guard_options)]


def outcome(fit):
    error = None
    try:
        fit.run(TRAINER)
    except NonFiniteError as raised:
        error = str(raised)
    finite = bool(weights(fit.model).isfinite().all())
    return {"logged": fit.logged, "findings": fit.callbacks[2].findings, "error": error, "finite": finite}


def counts():
    """Rank 0 has 30 real tokens of 48, and rank 1 has 12. Only rank 1 holds 200 MB more."""
    clock = Clock()
    stopwatch.time = SimpleNamespace(perf_counter=lambda: clock.now)
    ballast = torch.ones(RANK * 5 * 10**7)
    batches = [padded_batch(real=4 if RANK else 10, rows=3)]
    options = {"accumulate": 3, "epochs": 20, "evaluate": lambda: clock.advance(100), "ranks": 2}
    result = outcome(clock.fit(batches, all_three(), **options))
    stopwatch.time = time
    del ballast
    return result


def teacher():
    batches = [batch(teacher_logits=torch.randn(2, 8, 32)) for _ in range(4)]
    if RANK:
        batches[2]["teacher_logits"][0, 0, 0] = math.inf
    return outcome(Fit(Bigram(), batches, all_three(), distil, ranks=2))


def loss_only(optimizer):
    """Rank 1's loss is infinite at step 2, and every gradient is finite: rank 0 must hold back too."""
    seen = []
    fit = Fit(Bigram(), poisoned(3, bad=[2] * RANK, value=math.inf), all_three(max_skipped_steps=1), ranks=2)
    fit.optimizer, fit.loss = optimizer, lambda model, batch: plain_loss(model, batch) + batch["poison"].sum()
    fit.on_step_end = lambda: seen.append(weights(fit.model).double().sum().item())
    return outcome(fit) | {"weight_sums": seen}


def unsupervised():
    batches = [batch() for _ in range(3)]
    if RANK:
        batches[1]["labels"][:] = -100
    return outcome(Fit(Bigram(), batches, all_three(), ranks=2))


class PoisonedBigram(Bigram):
    """FSDP gathers weights only for the model's own call, so the poison goes in there."""

    def forward(self, poison, **batch):
        return super().forward(**batch) + poison_term(self, poison)


def sharded(optimizer):
    """The NaN is in the first row of mix.weight, which only rank 0 holds."""
    batches = poisoned(8, bad=[7] * RANK)
    return outcome(Fit(PoisonedBigram(), batches, all_three(), optimizer=optimizer, ranks=2, shard=True))


def flops_under_fsdp1():
    def per_token(wrap):
        model = experts()
        model.model.layers[0].requires_grad_(False)
        return flop_costs(trained_model(wrap(model))).per_token

    def shard(model):
        policy = ModuleWrapPolicy([type(model.model.layers[0])])
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(model, device_id=cpu, auto_wrap_policy=policy, use_orig_params=True)

    return {"whole": per_token(lambda model: model), "sharded": per_token(shard)}


def stall():
    callbacks, fetches = all_three(stall_timeout=1.0), []

    def hang_on_rank_one(_):
        fetches.append(None)
        if RANK and len(fetches) == 2:
            time.sleep(3)

    return outcome(Fit(Bigram(), [batch()] * 3, callbacks, ranks=2, on_fetch=hang_on_rank_one))


def run_rank(rank):
    global RANK
    RANK = rank
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.dup2(os.open(FOLDER / f"{rank}.log", os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    ours = functools.partial(AdamW, max_grad_norm=1.0)
    scenarios = {
        "counts": counts,
        "teacher": teacher,
        "loss only, torch": functools.partial(loss_only, torch.optim.AdamW),
        "loss only, ours": functools.partial(loss_only, ours),
        "unsupervised": unsupervised,
        "sharded, torch": functools.partial(sharded, torch.optim.AdamW),
        "sharded, ours": functools.partial(sharded, ours),
        "fsdp1": flops_under_fsdp1,
        "stall": stall,
    }
    results = {}
    for name, scenario in scenarios.items():
        torch.manual_seed(0)
        results[name] = scenario()
    (FOLDER / f"{RANK}.json").write_text(json.dumps(results, default=float))
    leave_process_group()


if __name__ == "__main__":
    # Imports take longer than the scenarios, so the ranks are forked after them.
    monitors(TRAINER)
    importlib.import_module("transformers.models.mixtral.modeling_mixtral")
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=[rank]) for rank in (0, 1)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 300
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))
