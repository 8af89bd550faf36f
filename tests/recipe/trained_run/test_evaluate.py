"""`eval`, against the losses that a run logged and answers from plain transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.models import BEFORE_5
from tests.recipe.export.support import APART, ROWS, load, lora, train
from tests.recipe.support import (
    IN_ORDER,
    ROOT,
    TOKENIZER,
    column,
    data,
    pretrained,
    save_tiny_model,
    tokenizer,
)

COLOURS = [{"prompt": f"Colour {n}:", "response": " red" if n % 4 else " a blue"} for n in range(20)]


def evaluate(work, *arguments):
    assert work.command("eval", *arguments, "--output", "scores.json") == 0, work.err
    return json.loads(Path("scores.json").read_text())


def assert_as_logged(scores, run, step=-1):
    before, after = column(run, "initial_eval_loss")[0], column(run, "eval_loss")[step]
    assert abs(before - after) > 1e-3, "the base would pass for the trained model"
    assert (scores["base"]["loss"], scores["loss"]) == pytest.approx((before, after), rel=1e-4)


@pytest.fixture
def held_out(work, llama):
    rows = work.write("colours.jsonl", COLOURS)
    settings = ["train_loader.dataset.eval_fraction=0.4", "eval_first=true", "eval_interval=10ba"]
    settings += ["max_duration=20ba", "save_interval=10ba", "global_train_batch_size=12"]
    settings += ["device_train_microbatch_size=12", "optimizer.lr=1e-2"]
    return work.train(*pretrained(llama), *IN_ORDER, data(rows), *settings)


def test_held_out_rows_get_the_logged_loss_and_the_answers_of_transformers(work, held_out):
    scores = evaluate(work, held_out)
    assert_as_logged(scores, held_out)
    assert (scores["step"], scores["examples"], len(scores["answers"])) == (20, 8, 8)
    model, words, right = load(held_out / "hf"), tokenizer(), 0
    for answer in scores["answers"]:
        (row,) = (row for row in COLOURS if answer["prompt"].endswith(row["prompt"]))
        ids = torch.tensor([words.encode(row["prompt"])])
        reply = words.decode(
            model.generate(ids, max_new_tokens=16)[0, ids.shape[1] :], skip_special_tokens=True
        )
        assert (answer["trained"], answer["expected"]) == (reply.strip(), row["response"].strip())
        right += reply == row["response"]
    assert scores["exact_match"] == right / 8 > scores["base"]["exact_match"] == 0
    assert f"{scores['loss']:.4f}" in work.out and "WARNING" not in work.out
    assert "the whole of it" in work.out and all(x["cut_off"] == ["base"] for x in scores["answers"])
    short = evaluate(work, held_out, "--max-new-tokens", "1")
    assert short["exact_match"] == 0 and "wrong: 8 of the trained model's answers" in work.out

    assert_as_logged(evaluate(work, held_out, "--step", "10", "--answers", "0"), held_out, 0)
    assert "exact_match" not in work.out
    assert evaluate(work, held_out / "checkpoints/ba10.pt", "--answers", "3")["step"] == 10
    assert work.command("eval", held_out, "--step", "7") == 1 and "one of: 10, 20" in work.err
    assert work.command("eval", held_out, "--output", "colours.jsonl") == 1 and "exists" in work.err

    assert work.command("eval", held_out / "metrics.jsonl") == 1 and "no checkpoint in" in work.err

    work.write("colours.jsonl", COLOURS[:12])
    assert work.command("eval", held_out) == 1 and "data has changed" in work.err


@pytest.mark.parametrize(
    "settings",
    [
        [lora()],
        [lora(init_lora_weights="pissa"), APART],
        ["objective={name: medusa, heads: 2}"],
        ["optimizer.disable_grad=[embed_tokens]", "eval_loader.dataset.packing_ratio=auto"],
    ],
    ids=["merged", "own-base", "medusa", "frozen-and-packed"],
)
def test_each_kind_of_export_and_its_checkpoint(work, llama, settings):
    run = train(work, llama, *settings).rename(work.path / "moved")
    for choice in ([], ["--step", "2"]):
        scores = evaluate(work, run, "--answers", "1", *choice)
        assert Path(scores["model"]).name == ("ba2.pt" if choice else "hf")
        assert_as_logged(scores, run)


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_the_routers_loss_is_left_out_for_both_models(work):
    model = save_tiny_model(
        work.path / "base", "qwen3_moe", output_router_logits=True, router_aux_loss_coef=1.0
    )
    run = train(work, model)
    assert_as_logged(evaluate(work, run, "--answers", "0"), run)


def test_merged_dpo_is_scored_against_the_model_that_it_started_as(work, llama):
    pairs = work.write(
        "pairs.jsonl", [{"prompt": f"Is {n} odd?", "chosen": " yes", "rejected": " no"} for n in range(4)]
    )
    run = train(
        work, llama, lora(), "objective.name=dpo", data(pairs), f"eval_loader.dataset.hf_name={pairs}"
    )
    scores = evaluate(work, run)
    assert_as_logged(scores, run)
    assert scores["chosen_reward"] == pytest.approx(column(run, "eval_chosen_reward")[-1], abs=1e-5)
    assert [answer["expected"] for answer in scores["answers"]] == ["yes"] * 4


def test_a_file_needs_neither_the_runs_rows_nor_its_folder(work, llama):
    run, rows = train(work, llama, lora(), APART), work.write("test.jsonl", ROWS)
    work.write("rows.jsonl", ROWS[:1])
    evaluate(work, run, "--answers", "0")
    assert "WARNING: the run logged" in work.out
    Path("rows.jsonl").unlink()
    assert work.command("eval", run) == 1 and "add train_loader.dataset.hf_name=PATH" in work.err
    assert_as_logged(evaluate(work, run, "--data", rows, "--answers", "0"), run)
    alone = shutil.copytree(run / "hf", work.path / "shared/model")
    assert work.command("eval", alone) == 1 and "--data FILE" in work.err
    plain = "train_loader.dataset.chat_template=false"
    # An upload names no local base.
    config = alone / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": None}))
    assert work.command("eval", alone, "--data", rows) == 1
    base = work.err.split()[-1].replace("BASE", str(llama))
    assert_as_logged(evaluate(work, alone, plain, base, "--data", rows, "--answers", "0"), run)


def test_what_pissa_left_of_a_model_does_not_pass_for_the_base(work, llama):
    run = train(work, llama, lora(init_lora_weights="pissa"), APART)
    alone = shutil.copytree(run / "hf", work.path / "shared/model")
    arguments = [alone, "train_loader.dataset.chat_template=false", "--data", "rows.jsonl", "--answers", "0"]
    assert evaluate(work, *arguments)["base"] is None
    assert "add model.pretrained_model_name_or_path=BASE" in work.out
    assert_as_logged(evaluate(work, *arguments, f"model.pretrained_model_name_or_path={llama}"), run)


def test_a_base_that_has_been_replaced_gets_a_warning(work, llama):
    run = train(work, base := shutil.copytree(llama, work.path / "base"))
    shutil.copy(run / "hf/model.safetensors", base)
    evaluate(work, run, "--answers", "0")
    assert "not the model that it started from" in work.out


def test_other_rows_are_read_as_the_command_line_says(work, llama):
    decay = "scheduler={name: warmup_stable_decay, t_warmup: 1ba, t_decay: 2ba}"
    run = train(work, llama, decay, "max_duration=1ep", "global_train_batch_size=1", "max_seq_len=128")

    def examples(*arguments):
        return evaluate(work, run, "--answers", "0", "--data", *arguments)["examples"]

    work.write("set/train.jsonl", COLOURS)
    work.write("set/test.jsonl", COLOURS[:2])  # These are too few for the run's schedule.
    assert (examples("set"), examples("set", "train_loader.dataset.split=train")) == (2, 20)
    assert examples("set", "eval_subset_num_batches=1", "device_eval_batch_size=1") == 1
    rows = work.write("long.jsonl", [{"ask": "x" * length, "say": "y"} for length in (1, 200)])
    assert work.command("eval", run, "--data", rows) == 1 and "columns.prompt=NAME" in work.err
    columns = "train_loader.dataset.columns={prompt: ask, response: say}"
    assert examples(rows, columns) == 1 and "max_seq_len=N above 128" in work.out
    assert examples(rows, columns, "max_seq_len=256") == 2

    # The run's held-out rows say nothing about a model that it did not write.
    other = shutil.copytree(llama, run / "other")
    assert work.command("eval", other) == 1 and "--data FILE" in work.err
    manifest = shutil.copytree(run / "hf", run / "earlier") / ".liger-files.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"run_id": "another"}))
    assert work.command("eval", manifest.parent) == 1 and "--data FILE" in work.err


def test_text_has_no_answers_and_a_model_alone_has_no_base(work, llama):
    scores = evaluate(work, llama, "--data", work.write("text.jsonl", [{"text": "Once upon a time."}]))
    ids = torch.tensor([[*tokenizer().encode("Once upon a time."), 1]])
    assert scores["loss"] == pytest.approx(load(llama)(ids, labels=ids).loss.item(), rel=1e-5)
    assert scores["base"] is None and "exact_match" not in scores


def test_answers_stay_within_the_models_positions(work):
    model = save_tiny_model(work.path / "base", "gpt2", n_positions=32)
    rows = [{"prompt": "x" * 25, "response": "y"}, {"prompt": "Say it:", "response": "y" * 20}]
    plain = "train_loader.dataset.chat_template=false"
    assert len(evaluate(work, model, plain, "--data", work.write("rows.jsonl", rows))["answers"]) == 2


def test_a_run_of_an_earlier_release_is_scored_on_the_rows_that_it_held_out(work, monkeypatch):
    stored = shutil.copytree(ROOT / "tests/stored/2", work.path / "stored")
    shutil.copytree(TOKENIZER, stored / "tokenizer")
    monkeypatch.chdir(stored)
    logged = column(run := Path("held-out-mix"), "eval_loss")[0]
    assert evaluate(work, run, "--answers", "0")["loss"] == pytest.approx(logged, rel=1e-4)
    # Most runs keep no checkpoint, which is what names the rules that their rows were read by.
    assert work.command("export", run) == 0, work.err
    shutil.rmtree(run / "checkpoints")
    assert evaluate(work, run, "--answers", "0")["loss"] == pytest.approx(logged, rel=1e-4)
