"""Two real ranks with a short `dist_timeout`: folders that they do not share, slow work, and lost ranks."""

import os
import signal
import threading
import time
from contextlib import ExitStack
from functools import partial

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from liger_lightning.recipe import long_work
from liger_lightning.recipe import ranks as ranks_module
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
    """The save really outlasts the timeout. The other two say whether they are waited for."""

    def watch(owner, name, seconds):
        function = getattr(owner, name)

        def run(*args, **kwargs):
            print(f"{name} is attended: {'Deputy' in [thread.name for thread in threading.enumerate()]}")
            time.sleep(seconds * (os.environ["RANK"] == "0"))
            return function(*args, **kwargs)

        setattr(owner, name, run)

    watch(cache, "hashed_records", 0)
    watch(dcp.FileSystemWriter, "write_data", 1.15 * timeout)
    watch(proof, "compare", 0)
    return command(*TRAIN, f"dist_timeout={timeout}", *settings)


def test_nobody_times_out_while_rank_zero_tokenises_saves_and_exports(work):
    """The run also evaluates first under FSDP2, after which the guard must still know the root's weights."""
    settings = ["run_dir=run", "fsdp_config={version: 2, state_dict_type: sharded}", "save_interval=1ba"]
    settings += ["train_loader.dataset.eval_fraction=0.1", "eval_first=true"]
    output = finish(work.path, group(2), _slow_on_rank_zero, 4, *settings)
    assert all(f"{name} is attended: True" in output for name in ("hashed_records", "write_data", "compare"))
    assert "attended: False" not in output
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
    ranks = Ranks.from_environment()

    def write(_):
        (folder / "locked").touch()
        work() if ranks.is_main else time.sleep(1000)

    def fill():
        while not (ranks.is_main or (folder / "locked").exists()):
            time.sleep(0.01)
        cache._fill(folder / "tokens", write)

    cache._checksums, cache._is_intact = lambda _: b"", os.path.isdir
    return _work_together(ranks, fill, folder)


def _fail_on_rank_one(fault, folder):
    ranks = Ranks.from_environment()
    return _work_together(ranks, partial(time.sleep, 1000) if ranks.is_main else fault, folder)


def _work_together(ranks, action, folder):
    long_work._TIMEOUTS_TO_HANG, ranks_module._ROLL_CALL_SECONDS = 1.5, 1
    # Spawned processes finish their imports further apart than the timeout.
    (folder / f"started{ranks.rank}").touch()
    while len(list(folder.glob("started?"))) < 2:
        time.sleep(0.05)
    try:
        with ranks.joined(timeout=2):
            block, collectives = ranks.long_work(True), dist.group.WORLD._get_sequence_number_for_group
            before = collectives()
            with block:
                action()
            assert collectives() == before  # So NCCL never hears from a second thread.
            dist.barrier()
    except RecipeError as error:
        print(error)
        return 1


def stop_by(number):
    os.kill(os.getpid(), number)


# Each has what the ranks run, the rank to look at, and its message.
FAULTS = {
    "blocked": (_fill_the_cache, partial(time.sleep, 1000), 1, "rank 0 hangs"),
    "spinning": (_fill_the_cache, spin, 1, "rank 0 hangs"),
    "killed": (_fill_the_cache, partial(stop_by, signal.SIGKILL), 1, "rank 0 stopped"),
    "frozen": (_fill_the_cache, partial(stop_by, signal.SIGSTOP), 1, "rank 0 stopped"),
    "rank 1 killed": (_fail_on_rank_one, partial(stop_by, signal.SIGKILL), 0, "rank 1 stopped"),
    "rank 1 raises": (_fail_on_rank_one, partial(int, "x"), 0, "a rank left with an error"),
}


def test_work_that_moves_on_is_waited_for_and_a_rank_that_hangs_or_dies_ends_the_other(work):
    """The launches mostly wait, so they run side by side."""
    with ExitStack() as stack:

        def start(name, function, action):
            (folder := work.path / name).mkdir()
            return stack.enter_context(Launch(folder, group(2), function, action, folder))

        healthy = start("healthy", _fill_the_cache, toil)
        launches = {name: start(name, *fault[:2]) for name, fault in FAULTS.items()}
        assert healthy.statuses() == [0, 0], healthy.output
        for name, (_, _, rank, message) in FAULTS.items():
            launch = launches[name]
            launch.processes[rank].join(60)
            assert launch.processes[rank].exitcode == 1, (name, launch.output)
            assert message in (work.path / name / f"process{rank}.log").read_text(), (name, launch.output)
            if "hangs" in message:
                assert launch.statuses() == [1, 1] and "in write" in launch.output
