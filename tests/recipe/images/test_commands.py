"""`init`, `eval` and `chat` on a run with images."""

import io
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from tests.recipe.images import models
from tests.recipe.images.models import TALKS
from tests.recipe.support import column

peft = pytest.importorskip("peft")


def test_eval_shows_the_model_its_images(work, seeing, saved, monkeypatch):
    """Qwen3.5 loads as its language model alone unless it is asked for more."""
    settings = [*seeing("qwen3_5", TALKS[:1]), "eval_loader.dataset.hf_name=rows.jsonl", "eval_first=true"]
    settings += [
        "model.peft_config={r: 2, target_modules: all-linear}",
        "callbacks.hf_checkpointer.adapters=apart",
    ]
    run = work.train(*settings, "max_duration=1ba", "optimizer.lr=3e-2", "algorithms.liger=false")
    assert work.command("eval", run, "--output", "scores.json") == 0, work.err
    scores = json.loads(Path("scores.json").read_text())
    logged = column(run, "initial_eval_loss") + column(run, "eval_loss")
    assert [scores["base"]["loss"], scores["loss"]] == pytest.approx(logged, rel=1e-5)

    model, own = (
        peft.PeftModel.from_pretrained(models.load(saved("qwen3_5")), run / "hf"),
        AutoProcessor.from_pretrained(run / "hf"),
    )
    inputs = models.truth(own, TALKS[0])
    start = int((inputs.pop("labels")[0] >= 0).int().argmax())
    inputs = {name: x[:, :start] if x.shape == inputs["input_ids"].shape else x for name, x in inputs.items()}
    replies = [
        own.tokenizer.decode(model.generate(**inputs | {"pixel_values": pixels}, max_new_tokens=8)[0, start:])
        for pixels in (inputs["pixel_values"], torch.zeros_like(inputs["pixel_values"]))
    ]
    assert replies[0] != replies[1], "an answer that ignores the image would pass"
    assert scores["answers"][0]["trained"].startswith(replies[0].strip().rstrip("\ufffd"))

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert work.command("chat", run, "--max-new-tokens", "2") == 0, work.err


def test_init_writes_a_recipe_for_them(work, seeing, saved):
    seeing("llava")
    assert work.command("init", saved("llava"), "rows.jsonl") == 0, work.err
    assert work.command("check", "recipe.yaml") == 0 and "tower" in work.out
