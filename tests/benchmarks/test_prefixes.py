import pytest
import torch

from benchmarks import attention, preference
from benchmarks.contenders import CONTENDERS
from benchmarks.loop import Loop
from benchmarks.workloads import WORKLOADS
from tests.rewrite.runtime.shared_rows import stats_of


@pytest.mark.parametrize(("name", "repeats"), [("agent", 2 * 16), ("dpo", 2 * 16)])
def test_a_workload_shares_its_openings_and_agrees_with_its_peers(name, repeats, monkeypatch):
    pytest.importorskip("peft")
    if torch.cuda.is_available():
        pytest.skip("compares in fp32, which the peer that is unpadded by hand has only on a CPU")
    monkeypatch.setattr(preference, "BETA", 0.1)  # Then the loss shows a small error in a reward.
    workload, results = WORKLOADS[name].tiny(), []
    workload = type(workload)(**vars(workload) | {"precision": "fp32"})
    for contender in ("transformers", "transformers-unpadded", "ours"):
        loop = Loop(workload, CONTENDERS[contender])
        results.append([float(x) for x in loop.step(loop.timed[0])])
    assert stats_of(loop.model).repeats == repeats
    assert results[1] == pytest.approx(results[0], rel=1e-4) and results[2] == pytest.approx(
        results[0], rel=1e-4
    )


def test_attention_agrees_with_its_peers(tmp_path):
    assert attention.main(["--tiny", "--output", str(tmp_path)]) == 0
    assert (tmp_path / "attention.md").read_text().count("| 3, 9, 5 |") == 3
