"""What 762feea stored, and what it computed from there on.

Each run has its user's recipe beside it, the metrics of four steps, and the checkpoint of the second.
The runs with adapters also have the weights that the fourth step left.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from liger_lightning.cli import main
from tests.accuracy import DEVICE
from tests.recipe.support import TOKENIZER, column

STORED = Path(__file__).parent / "stored/2"
RUNS = ["long-text", "turns", "closed-text", "pairs", "held-out-mix", "lora", "lora-experts", "shards"]


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    shutil.copytree(STORED, tmp_path / "stored")
    shutil.copytree(TOKENIZER, tmp_path / "stored/tokenizer")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))


def assert_goes_on_as_it_did(run):
    for name in ("step", "loss", "grad_norm", "eval_loss"):
        assert column(Path(run), name) == pytest.approx(column(STORED / run, name), rel=1e-4), name
    if (path := STORED / f"{run}-step4.safetensors").exists():
        trained = torch.load(f"{run}/checkpoints/ba4.pt")["weights"]
        torch.testing.assert_close(trained, load_file(path), rtol=0, atol=1e-4, check_device=False)


@pytest.mark.parametrize("run", RUNS)
def test_a_stopped_run_exports_and_goes_on_with_the_tokens_and_weights_that_it_had(stored_runs, run):
    assert main(["export", run, "--step", "2"]) == 0
    assert main(["train", f"{run}.yaml"]) == 0
    assert_goes_on_as_it_did(run)
    assert main(["report", run]) == 0


@pytest.mark.parametrize("run", ["long-text", "lora"])
def test_a_run_goes_on_from_its_stored_recipe_and_again_from_a_new_checkpoint(stored_runs, run):
    shutil.copy(f"{run}/recipe.yaml", "recipe.yaml")
    assert main(["train", "recipe.yaml", "max_duration=3ba", "eval_interval=0ba"]) == 0
    assert main(["train", f"{run}.yaml"]) == 0
    assert_goes_on_as_it_did(run)


@pytest.mark.parametrize("name", ["plain", "options", "lora", "experts", "hybrid", "trained"])
def test_a_pickled_model_is_still_fused_and_gives_the_same_loss_and_gradients(name):
    pytest.importorskip("kernels")  # transformers put one of that package's functions in the file.
    expected = json.loads((STORED / "pickles/expected.json").read_text())
    model = torch.load(STORED / f"pickles/{name}.pt", weights_only=False).to(DEVICE)
    output = model(**{key: torch.tensor(rows, device=DEVICE) for key, rows in expected["inputs"].items()})
    output.loss.backward()
    norm = torch.stack([x.grad.norm() for x in model.parameters() if x.grad is not None]).norm()
    found = {"loss": output.loss.item(), "grad_norm": norm.item()}
    assert found == pytest.approx(expected["results"][name], rel=1e-4)
    # A fused loss builds no logits, unless the pickled options ask for them.
    assert (type(output.logits) is torch.Tensor) == (name == "options")
