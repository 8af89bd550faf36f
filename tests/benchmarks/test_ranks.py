"""The sharded workloads, as one simulated rank and on two real ones."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.reporting import load_results
from benchmarks.workloads import WORKLOADS
from tests.accuracy import DEVICE

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.slow
TINY = ["-m", "benchmarks.steps", "--tiny", "--rounds", "1"]


def results_of(launcher, folder, *arguments):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, *launcher, *TINY, "--output", folder, *arguments]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0 and "in its own turn" not in run.stdout, run.stdout + run.stderr
    return {(x["workload"], x["contender"]): x for x in load_results(folder / "steps.json")}


def test_a_simulated_rank_pays_for_its_traffic_and_says_that_it_is_simulated(tmp_path):
    workloads, contenders = ["fsdp", "fsdp-chat", "512k"], ["transformers", "ours", "ours-sharded"]
    results = results_of([], tmp_path, "--workloads", *workloads, "--contenders", *contenders)
    assert all(x["ran"]["block"] == 2 for (_, name), x in results.items() if name != "transformers")
    # One of two ranks sends half of each weight twice: gathered in bf16, and its gradient in fp32.
    weights = sum(x.numel() for x in WORKLOADS["fsdp"].tiny().base(torch.device("meta")).parameters())
    assert results["fsdp", "transformers"]["sent_gib"] * 2**30 == weights * (2 + 4) / 2
    assert results["fsdp-chat", "ours"]["sent_gib"] < results["fsdp-chat", "ours-sharded"]["sent_gib"]
    rows = [row for row in (tmp_path / "steps.md").read_text().splitlines() if row.startswith("| fsdp")]
    assert rows and all("(simulated, one rank of 2)" in row for row in rows)


def test_under_torchrun_real_ranks_agree_with_the_peer(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", "2", "--local_addr", "127.0.0.1"]
    launcher += ["--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0"]
    results = results_of(
        launcher, tmp_path, "--workloads", "fsdp-sft", "--contenders", "transformers", "ours"
    )
    ours, theirs = (results["fsdp-sft", name] for name in ("ours", "transformers"))
    assert ours["ranks"] == 2 and not ours["simulated"]
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=2e-3)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=2e-2)
    assert "simulated" not in (tmp_path / "steps.md").read_text()


@pytest.mark.parametrize("times", [1, 3])
def test_the_links_kernel_repeats_each_input(times):
    pytest.importorskip("triton", "3.6")
    from benchmarks.repeats import repeat

    inputs = [torch.randn(size, device=DEVICE) for size in (5000, 9, 2048)]
    outputs = [x.new_full((times * (len(x) - 2),), torch.nan) for x in inputs]
    repeat(outputs, inputs, times)
    assert all(torch.equal(y, x[:-2].repeat(times)) for x, y in zip(inputs, outputs, strict=True))
