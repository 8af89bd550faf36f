import statistics

import pytest

from benchmarks import grpo, grpo_learning
from benchmarks.reporting import load_results
from tests.recipe.support import save_tiny_model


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


@pytest.mark.slow
def test_both_trainers_are_evaluated_at_the_same_steps(tmp_path):
    for name in ("trl", "lightning"):
        pytest.importorskip(name)
    model = save_tiny_model(tmp_path / "model", "llama")
    arguments = ["--model", model, "--seeds", 1, "--steps", 2, "--interval", 2, "--output", tmp_path]
    assert grpo_learning.main(list(map(str, arguments))) == 0
    results = load_results(tmp_path / "grpo_learning.json")
    assert [(x["name"], [step for step, _ in x["curve"]]) for x in results] == [
        ("ours", [0, 2]),
        ("trl", [0, 2]),
    ]
    assert f"| trl | {results[1]['curve'][0][1]:.2f} (" in (tmp_path / "grpo_learning.md").read_text()
