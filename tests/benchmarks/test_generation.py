import numpy as np
import pytest

from benchmarks import generation
from benchmarks.reporting import load_results


def test_both_models_are_timed_in_each_round(tmp_path, capsys):
    arguments = ["--tiny", "--rows", "3", "1", "--new-tokens", "4", "--rounds", "3"]
    assert generation.main([*arguments, "--output", str(tmp_path)]) == 0
    assert "block x2" in capsys.readouterr().out
    results = load_results(tmp_path / "generation.json")
    assert [(x["rows"], len(x["before"]), len(x["after"])) for x in results] == [(3, 3, 3), (1, 3, 3)]
    before, after = (np.array(results[0][name]) for name in ("before", "after"))
    assert before.shape == (3, 4)
    assert f"| {after.min(0).sum() / before.min(0).sum():.3f} (" in (tmp_path / "generation.md").read_text()


@pytest.mark.filterwarnings("error:liger_lightning. generate goes")
def test_our_sampler_is_timed_beside_transformers(tmp_path):
    arguments = ["--workload", "generate", "--tiny", "--rows", "2", "--new-tokens", "3", "--rounds", "2"]
    assert generation.main([*arguments, "--output", str(tmp_path)]) == 0
    results = load_results(tmp_path / "generate.json")
    assert [(x["lora"], x["sampler"], len(x["whole"])) for x in results] == [
        (lora, name, 2) for lora in (False, True) for name in ("transformers", "ours")
    ]
    assert f"| LoRA | ours | {min(results[3]['whole']) / 3:.2f} |" in (tmp_path / "generate.md").read_text()
