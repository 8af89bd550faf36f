"""Early stopping, the best checkpoint, samples, and exports along the way."""

import html
import os
from unittest import mock

import pytest
import torch
import transformers

from liger_lightning.generation import sampler
from liger_lightning.recipe.run.samples import _for_our_sampler
from tests.recipe.support import IN_ORDER, column, data, pretrained, read_jsonl, tokenizer, weights


def test_a_run_stops_early_and_its_best_checkpoint_is_kept(work, trainer, llama):
    """It learns to end replies, which helps on the held-out row, and then to say x, which harms."""
    rows = work.write("rows.jsonl", [{"prompt": "Say:", "response": "x" * 9}] * 8)
    held_out = work.write("held.jsonl", [{"prompt": "Say:", "response": "xxyzw"}])
    settings = [*pretrained(llama), *IN_ORDER, data(rows), f"eval_loader.dataset.hf_name={held_out}"]
    settings += [f"trainer={trainer}", "optimizer.lr=3e-2", "max_duration=30ba", "eval_interval=1ba"]
    settings += ["callbacks.early_stopper={monitor: LanguageCrossEntropy, patience: 2ba}", "autoresume=true"]
    settings += ["save_interval=1ba", "save_num_checkpoints_to_keep=1"]
    run = work.train(*settings, run="run")
    losses = column(run, "eval_loss")
    best = losses.index(min(losses)) + 1
    assert best > 1 and len(losses) == best + 3 < 30 and "--step best" in work.out
    assert set(os.listdir(run / "checkpoints")) == {f"ba{best}.pt", f"ba{best + 3}.pt"}
    assert column(work.train(*settings, run="run"), "eval_loss") == losses
    assert work.command("export", run, "--step", "best") == 0
    stored = torch.load(run / f"checkpoints/ba{best}.pt")["weights"]
    torch.testing.assert_close(weights(run, f"hf-ba{best}"), stored, rtol=0, atol=0)


def test_samples_and_exports_along_the_way_are_the_models_and_leave_the_run_alone(work, trainer):
    settings = [f"trainer={trainer}", "model.config_overrides.attention_dropout=0.1", *IN_ORDER]
    run = work.train(
        *settings,
        "callbacks.generate_callback={prompts: ['<b>Hi', [{role: user, content: Hello}]], interval: 2ba}",
        "callbacks.generate_callback.max_new_tokens=4",
        "callbacks.hf_checkpointer={save_folder: 'out/{run_name}', save_interval: 2ba}",
    )
    assert column(run, "loss") == column(work.train(*settings), "loss")
    exports, words = work.path / "out" / run.name / "huggingface", tokenizer()
    assert sorted(os.listdir(exports)) == ["ba2", "ba3"] and (run / "hf").resolve() == exports / "ba3"
    assert not os.listdir(run / "checkpoints")
    chat = words.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_dict=True
    )
    records = read_jsonl(run / "samples.jsonl")
    assert [record["step"] for record in records] == [2, 3] and work.command("report", run) == 0
    page = (run / "report.html").read_text()
    for record in records:
        model = transformers.AutoModelForCausalLM.from_pretrained(exports / f"ba{record['step']}")
        for ids, sample in zip((words.encode("<b>Hi"), chat["input_ids"]), record["samples"], strict=True):
            reply = words.decode(model.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :])
            assert sample == {"prompt": words.decode(ids), "reply": reply}
            assert sample["prompt"] in html.unescape(page) and f">{reply}</td>" in html.unescape(page)
    assert "<b>Hi" not in page
    again = f"callbacks.hf_checkpointer.save_folder={exports.parent}"
    assert "hf_checkpointer.overwrite=true" in work.refusal(again)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("callbacks.early_stopper={}", "eval_loader"),
        ("callbacks.early_stopper={monitor: accuracy, dataloader_label: train}", "is not measured"),
        ("callbacks.generate_callback={prompts: [''], interval: 1ba}", "empty prompt"),
        ("callbacks.generate_callback={prompts: [a], interval: 1ba, max_new_tokens: 999999}", "that fits"),
        ("callbacks.hf_checkpointer.save_interval=5sp", "Give steps"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(work, override, named):
    assert named in work.refusal(override, command="check")


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        ({"repetition_penalty": 1.0, "use_cache": False}, {"num_beams": 1}, {"temperature": 0}),
        (
            {"do_sample": True, "top_p": 0.9},
            {"temperature": 0.5},
            {"temperature": 0.5, "top_p": 0.9, "top_k": 50},
        ),
        ({"repetition_penalty": 1.1}, {}, None),
        ({}, {"min_new_tokens": 3}, None),
        ({}, {"use_cache": False}, None),
    ],
)
def test_settings_that_only_transformers_has_are_left_to_it(own, given, expected):
    assert _for_our_sampler(transformers.GenerationConfig(**own), given) == expected


def test_our_sampler_gives_the_greedy_samples_of_transformers(work, monkeypatch):
    decoded = mock.Mock(wraps=sampler.decode)
    monkeypatch.setattr(sampler, "decode", decoded)
    run = work.train(
        "callbacks.generate_callback={prompts: [Hi, 'One two three'], interval: 3ba, max_length: 20}"
    )
    model, words = transformers.AutoModelForCausalLM.from_pretrained(run / "hf"), tokenizer()
    prompts = [words.encode(text) for text in ("Hi", "One two three")]
    count = 20 - max(map(len, prompts))
    replies = [model.generate(torch.tensor([ids]), max_new_tokens=count)[0, len(ids) :] for ids in prompts]
    (record,) = read_jsonl(run / "samples.jsonl")
    assert [x["reply"] for x in record["samples"]] == list(map(words.decode, replies))
    assert decoded.call_count == 1
