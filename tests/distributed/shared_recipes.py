"""Recipes with `seq_parallel_world_size`, on one and two groups of two ranks, against one plain process."""

import multiprocessing
import os
import shutil
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from liger_lightning.cli import main
from liger_lightning.ops import _shared_attention
from tests.distributed import shared_rows
from tests.distributed.ranks import environment
from tests.distributed.recipes import LORA, PACKED, TRAINERS, assert_same_run, prepare, run, run_alone
from tests.recipe.support import column, weights

# With no momentum and so large an epsilon, AdamW is SGD at a rate of 0.1, which hides no factor.
SGD = ["optimizer.betas=[0, 0]", "optimizer.eps=1e3", "optimizer.lr=100", "optimizer.weight_decay=0"]
SGD += ["algorithms.gradient_clipping.clipping_threshold=1e6"]
SHARED, FSDP = "seq_parallel_world_size=2", "fsdp_config.version=2"


def settings_for(folder, *extra):
    settings = [*prepare(folder, "qwen2"), *SGD, *extra]  # It has one key head.
    return [*settings, f"eval_loader.dataset.hf_name={folder / 'rows.jsonl'}", "eval_interval=3ba"]


def straight(name, trainer, *extra, sharded=()):
    folder = Path(name).absolute()
    settings = [*settings_for(folder, *extra), "eval_first=true", "callbacks.speed_monitor={}"]
    spy = mock.Mock(wraps=_shared_attention.attention_backward)
    with mock.patch.object(_shared_attention, "attention_backward", spy):
        ours = run(folder / "shared", *settings, *sharded, SHARED, f"trainer={trainer}")
    assert spy.called
    alone = run_alone(folder / "one", *settings, "algorithms.liger=false")
    assert_same_run(folder, ours, alone, 1e-4)
    for counted in ("tokens/real", "tokens/supervised"):
        assert column(alone, counted) and column(ours, counted) == column(alone, counted)


def composers_clock():
    from composer import Trainer

    folder, fit, clocks = Path("shared-clock").absolute(), Trainer.fit, []
    with mock.patch.object(Trainer, "fit", lambda self: fit(self) or clocks.append(self.state.timestamp)):
        settings = [*settings_for(folder), "callbacks.speed_monitor={}", "max_duration=1ba"]
        ours = run(folder / "shared", *settings, SHARED, "trainer=composer")
    assert (int(clocks[0].sample), int(clocks[0].token)) == (4, column(ours, "tokens/real")[0])


def resumed():
    """The key changes at each step, and one process exports the stored recipe."""
    folder = Path("shared-resumed").absolute()
    settings = [*settings_for(folder), "save_interval=1ba"]
    expected = run_alone(folder / "one", *settings, "algorithms.liger=false")
    for step, size in enumerate((2, 1, 2), 1):
        sizes = [f"max_duration={step}ba", f"seq_parallel_world_size={size}"]
        ours = run(folder / "shared", *settings, *sizes, FSDP)
    assert column(ours, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(ours / "hf")
        with mock.patch.dict("os.environ", WORLD_SIZE="1"), mock.patch.object(dist, "is_initialized", bool):
            assert main(["export", str(ours)]) == 0
        torch.testing.assert_close(weights(ours), weights(expected), rtol=0, atol=2e-6)


def _one_of_four(rank, folder, variables):
    os.environ.update(variables, WORLD_SIZE="4", RANK=str(rank), NODE_RANK=str(rank))
    os.chdir(folder)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 4, rank)
        for case in _ON_FOUR:
            with mock.patch.dict(os.environ):  # Lightning removes WORLD_SIZE when it ends.
                case()
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.txt").write_text(traceback.format_exc(limit=-7))
        os._exit(1)
    os._exit(0)


def on_four_ranks(folder):
    context, variables = multiprocessing.get_context("fork"), environment()
    ranks = [context.Process(target=_one_of_four, args=(rank, folder, variables)) for rank in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(400)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * 4, "".join(
        map(Path.read_text, folder.glob("*.txt"))
    )


_TWO_ROWS = "device_train_microbatch_size=2"
_ON_FOUR = [
    shared_rows.CASES["three key heads"],
    partial(straight, "ddp", TRAINERS[-1]),
    partial(straight, "fsdp2", "lightning", _TWO_ROWS, sharded=[FSDP]),
]
CASES = {
    "ddp": partial(straight, "shared-ddp", "lightning", _TWO_ROWS),
    "fsdp2 packed": partial(
        straight, "shared-fsdp2", TRAINERS[-1], *PACKED, sharded=[FSDP, "algorithms.liger.recompute=full"]
    ),
    "fsdp2 lora": partial(straight, "shared-lora", TRAINERS[-1], LORA, sharded=[FSDP]),
    "resumed": resumed,
}
if "composer" in TRAINERS:
    CASES["composer's clock"] = composers_clock
FORKING_CASES = {"on four ranks": on_four_ranks}
