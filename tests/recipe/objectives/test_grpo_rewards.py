"""What a reward function is given in a GRPO recipe, and what happens when it fails."""

import json
import re
import sys

import pytest
import torch
from omegaconf import OmegaConf

from liger_lightning.recipe.objectives.grpo.objective import Grpo
from tests.accuracy import DEVICE
from tests.recipe.objectives import plain_grpo
from tests.recipe.objectives.grpo_runs import NO_EXPORT, TALK, own
from tests.recipe.objectives.grpo_runs import model as model
from tests.recipe.objectives.grpo_runs import settings as settings
from tests.recipe.support import (
    ONE_TRAINER,
    ROOT,
    column,
    read_jsonl,
    tokenizer,
    weights,
)


@pytest.mark.parametrize("keys", [{}, {"iterations": 2, "beta": 0.1}], ids=str)
def test_a_failing_function_stops_the_run_which_then_resumes_exactly(work, settings, monkeypatch, keys):
    arguments = [*settings(**keys), "max_duration=4ba", f"trainer={ONE_TRAINER if keys else 'lightning'}"]
    straight = work.train(*arguments)
    for stop in (0, 2):
        monkeypatch.setattr(plain_grpo, "FAILS_AFTER", stop)
        message = work.refusal(*arguments, "run_dir=cut", "autoresume=true")
        assert "`tests.recipe.objectives.plain_grpo:remainder` raised ZeroDivisionError (no luck" in message
        assert f"cut/checkpoints/ba{stop}.pt" in message
    monkeypatch.setattr(plain_grpo, "FAILS_AFTER", None)
    work.train(*arguments, "autoresume=true", "max_duration=3ba", NO_EXPORT, run="cut")
    resumed = work.train(*arguments, "autoresume=true", run="cut")
    for name in ("loss", "grad_norm", "reward", "entropy", "clip_ratio"):
        assert column(resumed, name) == column(straight, name), name
    assert read_jsonl(resumed / "replies.jsonl") == read_jsonl(straight / "replies.jsonl")
    torch.testing.assert_close(weights(resumed), weights(straight), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        (
            "[1 / (n - 4) for n in Target]",
            "raised ZeroDivisionError (division by zero; own_rewards.py, line 2)",
        ),
        ("[float('nan') if n == 4 else 0 for n in Target]", "returned nan"),
        ("['1' if n == 4 else 0 for n in Target]", "returned '1'"),
        ("[0 for n in Target if n != 4]", "returned a list of 0 for 4 replies"),
        ("0.5 if 4 in Target else Target", "returned 0.5, not a list"),
        ("set(range(len(Target))) if 4 in Target else Target", "returned {0, 1, 2, 3}, not a list"),
        ("cancelled() if 4 in Target else Target", "raised CancelledError"),
    ],
)
def test_a_fault_names_the_function_and_the_row(work, settings, result, problem):
    cancelled = "import asyncio\nasync def cancelled():\n    raise asyncio.CancelledError\n"
    keys = own(work, f"def score(Target, **_):\n    return {result}\n{cancelled}")
    message = work.refusal(*settings(**keys), "run_dir=run", NO_EXPORT)
    assert f"`own_rewards:score` {problem}" in message and "rows.jsonl, line 2." in message
    assert (work.path / "run/checkpoints/ba0.pt").is_file()


JUDGE = """
import os
def score(completion_ids, Target, trainer_state, **_):
    step = trainer_state.global_step
    if Target[0]:
        return [sum(ids) % 5 for ids in completion_ids]
    if os.environ.get("FAILS_AT") == str(step):
        raise TimeoutError("judge")
    return [None if step != 2 and n else [-3, -1, -2, -2, -2][step - 1] for n in range(len(Target))]
"""


@pytest.mark.parametrize("steps", [2, 5], ids=["last step", "early stop"])
def test_an_evaluation_that_failed_is_made_on_the_resume(work, trainer, settings, monkeypatch, steps):
    held_out = work.write("held.jsonl", [{"prompt": "Hi", "Target": 0}])
    arguments = [*settings(**own(work, JUDGE)), f"eval_loader.dataset.hf_name={held_out}", NO_EXPORT]
    arguments += ["eval_interval=1ba", "eval_first=false", f"max_duration={steps}ba", f"trainer={trainer}"]
    arguments += ["callbacks.early_stopper={patience: 1ba}", "autoresume=true"]
    straight = work.train(*arguments)
    for stop in (2, 2, 4)[:steps]:
        monkeypatch.setenv("FAILS_AT", str(stop))
        message = work.refusal(*arguments, "run_dir=cut")
        assert "held.jsonl, line 1." in message and f"ba{stop}.pt" in message
    monkeypatch.delenv("FAILS_AT")
    resumed = work.train(*arguments, run="cut")
    # Replies with no reward count in neither figure.
    assert (
        column(resumed, "eval_loss") == [-x for x in column(resumed, "eval_reward")] == [3, 1, 2, 2][:steps]
    )
    for name in ("step", "grad_norm", "eval_reward", "eval_length"):
        assert column(resumed, name) == column(straight, name), name
    assert not (resumed / "checkpoints/ba1.pt").exists() and (resumed / "checkpoints/ba2.pt").exists()


def test_a_function_runs_in_the_same_modes_whatever_the_trainer_has_on(work, settings, monkeypatch):
    body = """
import fractions, torch
MODES = []
def score(Target, **_):
    MODES.append((torch.is_autocast_enabled("cpu"), torch.is_grad_enabled(), torch.ones(1).is_inference()))
    return [fractions.Fraction(1, 4)] * len(Target)
"""
    monkeypatch.setattr(Grpo, "held_out_loss", torch.autocast(DEVICE, torch.bfloat16)(Grpo.held_out_loss))
    arguments = [*settings(**own(work, body)), "train_loader.dataset.eval_fraction=0.3", "max_duration=1ba"]
    run = work.train(*arguments, "trainer=lightning", NO_EXPORT)
    assert set(sys.modules["own_rewards"].MODES) == {(False, False, False)}
    assert column(run, "reward") == column(run, "eval_reward") == [0.25]


def test_columns_beside_the_prompt_are_joined_or_named(work, settings):
    rows = [
        {"question": "Why?", "instruction": "In French.", "context": "It rains.", "Target": 1},
        {"problem": "Hi", "messages": TALK[:1], "input": "x", "system": "Be brief.", "Target": 1},
    ]
    feed = work.plan(*settings(rows)).train
    assert [feed.prompt_row(row).prompt for row in (0, 1)] == ["It rains.\n\nWhy?", "Hi"]
    named = re.findall(r"only reward functions get `(\w+)`", " ".join(feed.sets[0].notes))
    assert named == ["instruction", "messages", "input"]


def test_a_function_gets_what_trl_would_give_it(work, settings):
    body = """
import json, numpy, random
async def score(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    json.dump([prompts, completions, columns, trainer_state.max_steps], open("given.json", "w"))
    prompts[0].clear(), completion_ids[0].clear()
    log_metric("tries", 3), log_extra("verdict", range(len(prompts)))
    return numpy.array([random.random() for _ in prompts])
"""
    asked = [{"role": "system", "content": "Be <b>brief</b>."}, {"role": "user", "content": "Hi"}]
    rows = [{"prompt": asked, "weights": [2, 3], "Meta": {"a": 1.5}}, {"prompt": "Hello", "context_id": 7}]
    arguments = [*settings(rows, generations=2, **own(work, body)), "max_duration=1ba", NO_EXPORT]
    run = work.train(*arguments, "train_loader.dataset.chat_template=true")
    prompts, completions, columns, steps = json.loads((work.path / "given.json").read_text())
    assert prompts == [asked, asked, "Hello", "Hello"] and steps == 1
    assert completions[0][0]["role"] == "assistant" and isinstance(completions[2], str)
    assert columns == {
        "weights": [[2, 3], [2, 3], None, None],
        "Meta": [{"a": 1.5}, {"a": 1.5}, None, None],
        "context_id": [None, None, 7, 7],
    }
    (shown,) = read_jsonl(run / "replies.jsonl")
    assert shown["prompt"] == tokenizer().apply_chat_template(
        asked, tokenize=False, add_generation_prompt=True
    )
    assert [x["reply"] for x in shown["replies"]] == [x[0]["content"] for x in completions[:2]]
    assert shown["extras"] == {"verdict": ["0", "1"]} and column(run, "reward/score/tries") == [3]
    again = work.train(*arguments, "train_loader.dataset.chat_template=true")
    assert column(again, "reward") == column(run, "reward")

    assert work.command("report", run, "--output", "report.html") == 0
    page = (work.path / "report.html").read_text()
    assert "Be &lt;b&gt;brief&lt;/b&gt;." in page and f"{shown['replies'][1]['reward']:.3g}" in page
    assert all(f"<figcaption>{title}" in page for title in ("Reward std", "Entropy", "Cut off", "Clip ratio"))


def test_the_tutorials_own_reward_trains_beside_the_shipped_one(work, model):
    page = (ROOT / "docs/grpo-tutorial.md").read_text()
    code, keys, command, _ = re.findall(r"```\w+\n(.*?)```", page[page.index("```python") :], re.DOTALL)
    work.write("my_rewards.py", code)
    assert work.command("recipes", "--copy", "mine") == 0
    OmegaConf.save(
        OmegaConf.merge(OmegaConf.load("mine/grpo.yaml"), OmegaConf.create(keys)), "mine/grpo.yaml"
    )
    small = [f"model.pretrained_model_name_or_path={model}", "max_duration=1ba", "eval_loader=null"]
    assert work.command(*command.split()[1:], *small, NO_EXPORT, "trainer=lightning") == 0, work.err
    (row,) = read_jsonl(work.path / "runs/short/metrics.jsonl")
    assert 0 < row["reward"] == pytest.approx(row["reward/final_answer"] + 0.5 * row["reward/brevity"])
