import numpy as np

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
