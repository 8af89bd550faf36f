"""Two real ranks with a short `dist_timeout`: folders that they do not share, slow work, and lost ranks."""

import os
import signal
import time
from functools import partial

import pytest
import torch.distributed.checkpoint as dcp

from liger_lightning.recipe import long_work
from liger_lightning.recipe.data.tokens import cache
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.export import proof
from liger_lightning.recipe.ranks import Ranks
from liger_lightning.recipe.run import shared_folders
from tests.recipe.processes import Launch, command, finish, group
from tests.recipe.support import SHORT, SMOKE, data, read_jsonl

pytestmark = pytest.mark.slow
TRAIN = ["train", SMOKE, *SHORT, "max_duration=1ba"]


def _on_a_node_of_its_own(*settings):
    shared_folders._SECONDS_TO_APPEAR = 0.2
    os.chdir(f"node{os.environ['RANK']}")
    return command(*TRAIN, *settings)


@pytest.mark.parametrize("key", ["run_dir", "save_folder"])
def test_a_folder_that_one_rank_does_not_see_is_refused_before_anything_is_written(work, key):
    nodes = [work.path / "node0", work.path / "node1"]
    for node in nodes:
        node.mkdir()
    settings = [f"run_dir={work.path}/run", f"{key}=own/run"]
    with Launch(work.path, group(2), _on_a_node_of_its_own, *settings) as launch:
        assert launch.statuses() == [1, 1]
    assert launch.output.count(f"{nodes[1]}/own/run on rank 1 is not the folder") == 2
    assert launch.output.count(f"Set `{key}` to an absolute path") == 2
    assert {path.name for path in work.path.rglob("*")} == {"node0", "node1", "process0.log", "process1.log"}


def test_token_caches_apart_get_a_notice_and_other_data_is_refused(work):
    row = {"prompt": "1+1?", "response": " 2"}
    ranks = [own | {"HF_DATASETS_CACHE": str(work.path / f"cache{n}")} for n, own in enumerate(group(2))]
    settings = [f"run_dir={work.path}/run", data("rows.jsonl"), "callbacks.hf_checkpointer=false"]
    work.write("node0/rows.jsonl", [row])
    work.write("node1/rows.jsonl", [row | {"response": " 3"}])
    with Launch(work.path, ranks, _on_a_node_of_its_own, *settings) as launch:
        assert launch.statuses() == [1, 1] and launch.output.count("the same data files") == 2
    work.write("node1/rows.jsonl", [row])
    output = finish(work.path, ranks, _on_a_node_of_its_own, *settings)
    assert "HF_DATASETS_CACHE" in output and "cache1/liger_lightning on rank 1" in output


def _slow_on_rank_zero(timeout, *settings):
    def slowed(function):
        def run(*args, **kwargs):
            time.sleep(1.15 * timeout * (os.environ["RANK"] == "0"))
            return function(*args, **kwargs)

        return run

    for owner, name in ((cache, "hashed_records"), (dcp.FileSystemWriter, "write_data"), (proof, "compare")):
        setattr(owner, name, slowed(getattr(owner, name)))
    return command(*TRAIN, f"dist_timeout={timeout}", *settings)


def test_nobody_times_out_while_rank_zero_tokenises_saves_and_exports(work):
    """The run also evaluates first under FSDP2, after which the guard must still know the root's weights."""
    settings = ["run_dir=run", "fsdp_config={version: 2, state_dict_type: sharded}", "save_interval=1ba"]
    settings += ["train_loader.dataset.eval_fraction=0.1", "eval_first=true"]
    output = finish(work.path, group(2), _slow_on_rank_zero, 4, *settings)
    assert "Loaded again" in output and "HF_DATASETS_CACHE" not in output
    assert (work.path / "run/checkpoints/ba1.shards").is_dir()
    assert read_jsonl(work.path / "run/findings.jsonl") == []


def toil():
    """It outlasts the time after which work that stood still would have hung."""
    for _ in range(20):
        (lambda: time.sleep(0.2))()


def spin():
    while True:
        pass


def _fill_the_cache(work, folder):
    """Rank 0 works under the cache's lock, and rank 1 waits for that lock."""
    long_work._TIMEOUTS_TO_HANG = 1.5
    ranks = Ranks.from_environment()

    def write(_):
        (folder / "locked").touch()
        work() if ranks.is_main else spin()

    def fill():
        while not (ranks.is_main or (folder / "locked").exists()):
            time.sleep(0.01)
        cache._fill(folder / "tokens", write)

    cache._checksums, cache._is_intact = lambda _: b"", os.path.isdir
    try:
        with ranks.joined(timeout=2):
            ranks.on_all(fill, interruptible=True)
    except RecipeError as error:
        print(error)
        return 1


def stop_by(number):
    os.kill(os.getpid(), number)


def test_work_that_moves_on_is_waited_for_without_a_limit(work):
    finish(work.path, group(2), _fill_the_cache, toil, work.path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (partial(time.sleep, 1000), "rank 0 hangs"),
        (spin, "rank 0 hangs"),
        (partial(stop_by, signal.SIGKILL), "rank 0 stopped"),
        (partial(stop_by, signal.SIGSTOP), "rank 0 stopped"),
    ],
    ids=["blocked", "spinning", "killed", "frozen"],
)
def test_a_rank_zero_that_hangs_or_dies_ends_the_other(work, fault, message):
    with Launch(work.path, group(2), _fill_the_cache, fault, work.path) as launch:
        launch.processes[1].join(60)
        assert launch.processes[1].exitcode == 1, launch.output
        assert message in (work.path / "process1.log").read_text()
        if "hangs" in message:
            assert launch.statuses() == [1, 1] and "in write" in launch.output
