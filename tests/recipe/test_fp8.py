"""`precision: amp_fp8`."""

import json
import math

import pytest
import torch

from liger_lightning.ops import _fp8
from liger_lightning.recipe.ranks import Ranks
from liger_lightning.rewrite.runtime.fp8 import choice
from tests.block.fp8.reference import needs_fp8
from tests.recipe.support import SHIPPED, column, data, pretrained, weights

ON = "precision=amp_fp8"


def projections_in_fp8(run):
    return json.loads((run / "rewrite.json").read_text())["fused"].get("fp8", 0)


def test_a_run_may_turn_it_on_and_off_as_it_resumes(work, llama):
    common = [*pretrained(llama), "scheduler=null", "autoresume=true", "global_train_batch_size=2"]
    exact = column(work.train(*common), "loss")
    for steps, more in enumerate(([], [ON], []), 1):
        run = work.train(*common, *more, f"max_duration={steps}ba", run="resumed")
        assert projections_in_fp8(run) == 14 * len(more)
        assert ("14 projections ran in FP8" in work.out) == bool(more)
    losses = column(run, "loss")
    assert losses[0] == exact[0] and losses[1] != exact[1] and losses == pytest.approx(exact, rel=2e-3)
    assert {x.dtype for x in weights(run).values()} == {torch.float32}


def test_a_reference_rounds_as_the_policy_does(work, llama):
    dpo = ["objective.name=dpo", data(SHIPPED / "data/preferences.jsonl"), "global_train_batch_size=2"]
    run = work.train(*pretrained(llama), *dpo, ON, "max_duration=1ba")
    assert projections_in_fp8(run) and column(run, "loss") == [pytest.approx(math.log(2), abs=1e-6)]


def test_the_export_is_proved_without_it(work, llama):
    """Rows of one length need no mask, so the proof's forward runs as blocks."""
    rows = work.write("rows.jsonl", [{"prompt": f"Count {n}:", "response": "x y " * 40} for n in range(3)])
    assert projections_in_fp8(work.train(*pretrained(llama), data(rows), ON, "max_duration=1ba"))


def test_what_it_cannot_honour_is_refused(work, monkeypatch):
    assert "Turn them on: algorithms.liger={}" in work.refusal(ON, "algorithms.liger=false")
    assert "contradicts" in work.refusal(ON, "algorithms.liger.fp8=false")
    assert "liger.fp8=true acts on fused blocks" in work.refusal(ON, "algorithms.liger.block=false")
    monkeypatch.setattr(Ranks, "from_environment", lambda: Ranks(0, 1, 1, torch.device("cuda", 0)))
    monkeypatch.setattr(_fp8, "capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    assert "cannot run on the NVIDIA A100" in work.refusal(ON)


def test_the_rest_runs_in_bf16(work):
    plan = work.plan(ON)
    assert plan.liger["fp8"] is True and plan.placement.precision == "amp_bf16"


@needs_fp8
@pytest.mark.gpu
def test_on_a_gpu(work, llama, trainer, monkeypatch):
    monkeypatch.setattr(choice, "LEAST_TOKENS", 0)
    monkeypatch.setattr(choice, "LEAST_WIDTH", 0)
    common = [*pretrained(llama), f"trainer={trainer}", "device_train_microbatch_size=2"]
    exact, ours = (column(work.train(*common, x), "loss") for x in ("precision=amp_bf16", ON))
    assert "14 projections ran in FP8" in work.out
    assert ours != exact and ours == pytest.approx(exact, rel=2e-3)
