import statistics

import pytest

from benchmarks import grpo
from benchmarks.reporting import load_results


@pytest.mark.slow
def test_both_trainers_are_timed_on_steps_of_the_same_size(tmp_path):
    for name in ("trl", "lightning", "peft"):
        pytest.importorskip(name)
    assert (
        grpo.main(["--tiny", "--steps", "3", "--contenders", "ours", "trl", "--output", str(tmp_path)]) == 0
    )
    results = load_results(tmp_path / "grpo.json")
    assert [(x["name"], len(x["seconds"]), max(x["sampled_tokens"])) for x in results] == [
        ("ours", 3, 16),
        ("trl", 3, 16),
    ]
    assert f"| trl | {statistics.median(results[1]['seconds']):.3f} (" in (tmp_path / "grpo.md").read_text()
