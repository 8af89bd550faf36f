import json
import re

from benchmarks import state_convergence
from liger_lightning.optim import AdamW
from tests.recipe.support import save_tiny_model


def test_it_shows_both_learning_and_fails_an_optimizer_that_does_not(tmp_path, monkeypatch):
    rows = [{"question": f"Count from {x}", "answer": f"{x} and then {x + 1}"} for x in range(8)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    argv = [
        f"--data={data}",
        f"--model={save_tiny_model(tmp_path / 'model', 'llama')}",
        f"--output={tmp_path}",
    ]
    argv += ["--steps=2", "--held-out=2", "--seeds=2", "--lr=1e-2"]
    monkeypatch.setattr("liger_lightning.apply", lambda model: None)  # The interpreter would be slow.
    assert state_convergence.main(argv) == 0
    for line in (tmp_path / "state_convergence.md").read_text().strip().splitlines()[-2:]:
        before, *after = map(float, re.findall(r"\d\.\d{4}", line))
        assert len(after) == 3 and max(after) < before
    monkeypatch.setitem(state_convergence.OPTIMIZERS, "8-bit state", lambda weights, lr: AdamW(weights, 0.0))
    assert state_convergence.main(argv) == 1
