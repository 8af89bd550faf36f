"""One launch for each trainer; the scenarios are in two_ranks.py."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.monitor.harness import Bigram


def launch(trainer, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
        "NODE_RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    shared |= {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": 1,
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    launched = subprocess.run(
        [sys.executable, "-m", "tests.monitor.two_ranks", trainer, str(folder)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {name: str(value) for name, value in shared.items()},
        capture_output=True,
        text=True,
    )
    logs = [path.read_text() for path in sorted(folder.glob("*.log"))]
    assert launched.returncode == 0, "\n".join(log[-3000:] for log in [launched.stderr, *logs])
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)], logs


@pytest.mark.slow
def test_two_ranks(trainer, tmp_path):
    results, logs = launch(trainer, tmp_path)

    def on_both(scenario, key):
        assert results[0][scenario][key] == results[1][scenario][key], (scenario, key)
        return results[0][scenario][key]

    def series(scenario, name):
        return [row[name] for row in results[0][scenario]["logged"].values() if name in row]

    assert series("counts", "throughput/tokens_per_sec") == pytest.approx([42 / 3.75] * 20)
    assert series("counts", "throughput/device/samples_per_sec") == pytest.approx([3 / 3.75] * 20)
    assert [series("counts", f"tokens/{kind}")[0] for kind in ("real", "padding", "supervised")] == [
        42,
        54,
        24,
    ]
    assert series("counts", "throughput/imbalance") == pytest.approx([30 / 21] * 20)
    assert series("counts", "memory/worst_rank")[-1] == 1
    assert on_both("counts", "findings") == []

    assert "step 3 on rank 1, the loss term 'kl' is nan; the batch's 'teacher_logits'" in on_both(
        "teacher", "error"
    )
    assert on_both("teacher", "finite")

    for optimizer in ("torch", "ours"):
        first, skipped, third = on_both(f"loss only, {optimizer}", "weight_sums")
        assert first == skipped != third
        assert [finding["kind"] for finding in on_both(f"loss only, {optimizer}", "findings")] == [
            "skipped_step"
        ]

        scenario = f"sharded, {optimizer}"
        assert "step 7 on rank 0, the gradient is not finite in model.mix.weight. " in on_both(
            scenario, "error"
        )
        assert on_both(scenario, "finite") and len(on_both(scenario, "findings")) == 1
        half = 2 * sum(parameter.numel() for parameter in Bigram().parameters())
        assert series(scenario, "memory/weights_mem")[0] == pytest.approx(half / 1e9)

    assert on_both("fsdp1", "sharded") == on_both("fsdp1", "whole")

    (finding,) = on_both("unsupervised", "findings")
    assert (finding["step"], finding["kind"]) == (2, "no_supervised_tokens") and "rank 1" in finding[
        "message"
    ]
    assert series("unsupervised", "guard/unsupervised_batches") == [0, 1, 1]

    assert "Stack of rank 0" in logs[0] and "in hang_on_rank_one" in logs[1]
    # Composer's launcher shows only rank 0.
    assert ("in hang_on_rank_one" in logs[0]) == (trainer == "composer")
