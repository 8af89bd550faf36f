"""Kills, signals and a second run, in real processes. LIGER_KILLS=50 makes a soak of the first test."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch

from liger_lightning.recipe.export.weight_files import WeightFiles
from liger_lightning.recipe.run.saving import CheckpointSaver
from tests.recipe.processes import Launch, command, finish, group
from tests.recipe.support import SHORT, SMOKE, column, pretrained, weights

TRAIN = ["train", SMOKE, *SHORT]
SHARDED = ["fsdp_config={version: 2, state_dict_type: sharded}", "device_train_microbatch_size=4"]
# What is there while a run saves, trains on, exports midway and exports at the end.
MOMENTS = [
    "checkpoints/ba[23].*partial",
    "checkpoints/ba2.*",
    "huggingface/ba2.partial",
    "huggingface/ba4.partial",
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_killed_at_any_moment_resumes_to_the_same_weights(work, llama, ranks):
    settings = [*TRAIN, *pretrained(llama), "max_duration=4ba", "autoresume=true", "save_interval=1ba"]
    settings += ["save_num_checkpoints_to_keep=2", "callbacks.hf_checkpointer.save_interval=2ba"]
    settings += ["algorithms.liger=false", *SHARDED * (ranks > 1)]
    finish(work.path, group(ranks), command, *settings, "run_dir=straight")
    chance, kills = random.Random(ranks), int(os.environ.get("LIGER_KILLS", 1))
    for attempt in range(kills):
        run = work.path / f"killed{attempt}"
        # First while it saves or trains, then while it exports.
        for pattern in (chance.choice(MOMENTS[:2]), chance.choice(MOMENTS[2:])):
            with Launch(work.path, group(ranks), command, *settings, f"run_dir={run}") as launch:
                launch.wait_for(lambda: any(run.glob(pattern)) or (run / "hf").exists())  # noqa: B023
                time.sleep(chance.uniform(0, 0.03))
        finish(work.path, group(ranks), command, *settings, f"run_dir={run}")
        assert column(run, "loss") == column(work.path / "straight", "loss")
        for export in ("hf", "huggingface/ba2"):
            torch.testing.assert_close(
                weights(run, export), weights(work.path / "straight", export), rtol=0, atol=0
            )


def waiting_in(owner, method, *arguments):
    """Runs a command, which waits in the method for as long as the file `wait` is there."""
    original = getattr(owner, method)

    def wait(*args, **kwargs):
        Path("waiting").touch()
        while Path("wait").exists():
            time.sleep(0.01)
        return original(*args, **kwargs)

    setattr(owner, method, wait)
    return command(*arguments)


def held_up(work, owner, method, *settings):
    work.write("wait", "")
    launch = Launch(work.path, [{}], waiting_in, owner, method, *TRAIN, "run_dir=run", *settings)
    launch.wait_for(Path("waiting").exists)
    return launch


def test_a_second_ctrl_c_leaves_at_once_and_no_other_run_shares_the_save_folder(work):
    with held_up(work, CheckpointSaver, "_write", "save_interval=1ba", "save_folder=saves") as launch:
        message = work.refusal("run_dir=other", "save_folder=saves", "save_overwrite=true")
        assert "another run is writing" in message and "`save_folder`" in message
        launch.signal(signal.SIGINT)
        launch.wait_for(lambda: "saving after this step" in launch.output)
        launch.signal(signal.SIGINT)
        assert launch.statuses() == [-signal.SIGINT]


def test_sigterm_during_an_export_says_at_once_what_is_kept(work):
    with held_up(work, WeightFiles, "add") as launch:
        launch.signal(signal.SIGTERM)
        launch.wait_for(lambda: f"kept in {work.path}/run/checkpoints/ba3.pt" in launch.output)
        Path("wait").unlink()
        assert launch.statuses() == [143] and "liger-lightning export" in launch.output
    assert not list(Path("run").glob("hf*"))
    assert "no optimizer state" in work.refusal("run_dir=run", "autoresume=true", "max_duration=4ba")
    assert work.command("export", "run") == 0
    torch.testing.assert_close(weights(Path("run")), weights(work.train()))
