"""Early stopping, the best checkpoint, samples, and exports along the way."""

import html
import os

import pytest
import torch
import transformers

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
