"""`teach`, and distillation from what it, or FuseLLM, stored."""

import math

import pyarrow.parquet
import pytest
import torch

from tests.losses import papers
from tests.recipe.objectives import plain_loop
from tests.recipe.objectives.plain_loop import SETTINGS, TEXT
from tests.recipe.support import SHORT, SMOKE, column, data, pretrained, save_tiny_model

ROW = {
    "input_ids": [5, 6, 7, 0],
    "attention_mask": [1, 1, 1, 0],
    "labels": [5, 6, 7, -100],
    "per_step_logits": [[1.0, 1.0], [0.0, 0.0], [2.0, 2.0]],
    "per_step_indices": [[6, 8], [7, 9], [1, 2]],
    "per_step_aligned_logits_0": [[1.0], [], []],
    "per_step_aligned_indices_0": [[6], [], []],
}


@pytest.mark.parametrize("combine", ["teacher_weights=[3,1]", "combine=lowest_ce"])
def test_two_teachers_are_stored_and_learnt_from(work, trainer, llama, combine):
    folders = (
        plain_loop.save_teacher(work.path / "a"),
        save_tiny_model(work.path / "b", "qwen2", initializer_range=0.45),
    )
    arguments = [*SETTINGS, *pretrained(llama), "objective.name=distill", "objective.temperature=2"]
    teach = ["teach", SMOKE, *SHORT, *arguments, data(work.write("rows.jsonl", TEXT))]
    teach += [f"objective.teacher={folders[0]}", "--also", folders[1], "--top-k", 6, "--output", "stored"]
    assert work.command(*teach) == 0, work.err
    advice = work.out.splitlines()[-1].split()
    assert work.command(*teach) == 1 and "exists" in work.err
    run = work.train(*arguments, *advice, *SETTINGS, f"objective.{combine}", f"trainer={trainer}")

    teachers, winners = [plain_loop.load(folder) for folder in folders], set()

    def probabilities(row):
        each, errors = [], []
        for teacher in teachers:
            logits, _, target = plain_loop.run(teacher, *TEXT[row].values())
            top = logits.topk(6)
            each.append(torch.zeros_like(logits).scatter(2, top.indices, (top.values / 2).softmax(-1)))
            errors.append(-papers.answers(logits, target)[0].mean().item())
        winners.add(best := errors.index(min(errors)))
        return each[best] if "lowest" in combine else 0.75 * each[0] + 0.25 * each[1]

    losses, norms = plain_loop.train(
        plain_loop.load(llama), plain_loop.distilled(probabilities, temperature=2)
    )
    assert winners == {0, 1}
    assert column(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
    stored = pyarrow.parquet.read_table("stored/train.parquet").to_pylist()[0]
    assert stored["format_version"] == 1 and len(stored["per_step_logits"]) == len(stored["input_ids"])


def test_ragged_lists_and_a_further_teacher_with_nothing_to_say(work):
    batch = work.plan(data(work.write("rows.jsonl", [ROW])), "objective.name=distill").train.collate([0])
    dense = torch.zeros(1, 3, 512).scatter_add(
        2, batch["teacher_indices"], batch["teacher_logits"].softmax(-1)
    )
    assert batch["labels"].tolist() == [[-100, 6, 7]]
    assert dense[0, :2, 6:10].flatten().tolist() == pytest.approx([0.75, 0, 0.25, 0, 0, 0.5, 0, 0.5])


@pytest.mark.parametrize(
    ("change", "setting", "words"),
    [
        ({"per_step_logits": [[1, math.inf], [0, 0], [2, 2]]}, None, "`per_step_logits` holds inf"),
        ({"per_step_aligned_logits_0": [[math.nan], [], []]}, None, "`per_step_aligned_logits_0` holds nan"),
        ({"per_step_indices": [[6, 512], [7, 9], [1, 2]]}, None, "the id 512"),
        ({"per_step_indices": [[6], [7, 9], [1, 2]]}, None, "differ in length"),
        ({"per_step_logits": [[1, 1]]}, None, "1 entries for 3 tokens"),
        ({"per_step_logits": [[], [0], [0]], "per_step_indices": [[], [0], [0]]}, None, "is empty"),
        ({"per_step_aligned_indices_0": None}, None, "`per_step_aligned_indices_0` is missing"),
        ({"labels": [6, 7, -100, -100]}, None, "each label its own token"),
        ({"input_ids": "text"}, None, "`input_ids` does not hold"),
        ({"vocabulary": "other"}, None, "another vocabulary"),
        ({"attention_mask": [1, 1, 2, 0]}, None, "the row is packed"),
        ({"position_ids": [0, 1, 0, 0]}, None, "the row is packed"),
        ({"format_version": 2}, None, "Upgrade"),
        ({}, "combine=lowest_ce", "metric_ce, metric_ce_aligned_0"),
        ({}, "teacher_weights=[1]", "Give one for each"),
    ],
)
def test_a_broken_row_is_named(work, change, setting, words):
    rows = work.write("rows.jsonl", [ROW, ROW | change])
    message = work.refusal(data(rows), "objective.name=distill", *[f"objective.{setting}"] * bool(setting))
    assert words in message and f"rows.jsonl, line {1 if setting else 2}" in message


def test_a_loss_mask_is_honoured_and_a_vocabulary_that_cannot_be_checked_is_named(work):
    rows = data(work.write("rows.jsonl", [ROW | {"loss_mask": [0, 0, 1, 0]}]))
    feed = work.plan(rows, "objective.name=distill").train
    batch = feed.collate([0])
    assert batch["labels"].tolist() == [[-100, -100, 7]] and batch["teacher_indices"][0, 1, :2].tolist() == [
        7,
        9,
    ]
    assert any("names no `vocabulary`" in note for note in feed.sets[0].notes)


def test_stored_outputs_are_never_left_unused(work, llama):
    rows = data(work.write("rows.jsonl", [ROW]))
    for objective in ([], ["objective.name=distill", f"objective.teacher={llama}"]):
        assert "per_step_logits and per_step_indices would go unused" in work.refusal(rows, *objective)
