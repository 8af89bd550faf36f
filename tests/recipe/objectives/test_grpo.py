"""A GRPO recipe takes the steps of a plain float64 loop on the same replies, and those of TRL."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers
from omegaconf import OmegaConf

import liger_lightning
from liger_lightning.recipe.objectives.grpo.groups import Group, advantages
from liger_lightning.recipe.objectives.grpo.objective import Grpo
from tests.accuracy import DEVICE
from tests.recipe.objectives import plain_grpo, plain_loop
from tests.recipe.objectives.plain_grpo import CALLS, ENDS, GENERATIONS, ROWS
from tests.recipe.support import (
    ONE_TRAINER,
    ROOT,
    SHORT,
    SMOKE,
    column,
    pretrained,
    read_jsonl,
    save_tiny_model,
    tokenizer,
    weights,
)

LORA = "model.peft_config={r: 4, target_modules: all-linear}"
NO_EXPORT = "callbacks.hf_checkpointer=false"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return plain_grpo.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(work, model):
    CALLS.clear()
    yield lambda rows=ROWS, **keys: plain_grpo.settings(model, work.write("rows.jsonl", rows), **keys)
    sys.modules.pop("own_rewards", None)


def own(work, body, name="score"):
    """Returns the keys for a function of the user's, which lies in the working folder."""
    work.write("own_rewards.py", body)
    sys.modules.pop("own_rewards", None)
    return {"rewards": [f"own_rewards:{name}"], "reward_weights": None}


def assert_follows(run, expected):
    for name in expected[0]:
        assert column(run, name) == pytest.approx([x[name] for x in expected], rel=1e-3, abs=1e-6), name


@pytest.mark.parametrize(
    ("keys", "trainer"),
    [
        ({}, "lightning"),
        ({"beta": 0.3, "temperature": 0.7, "mask_truncated_completions": True}, ONE_TRAINER),
        ({"loss_type": "grpo", "scale_rewards": "batch", "iterations": 2, "epsilon_high": 0.3}, ONE_TRAINER),
        ({"loss_type": "dr_grpo", "scale_rewards": "none"}, "lightning"),
        (
            {"iterations": 3, "importance_sampling_level": "sequence", "epsilon": 0.1, "beta": 0.1},
            "lightning",
        ),
    ],
    ids=str,
)
def test_it_takes_the_steps_of_one_large_batch(work, model, settings, keys, trainer):
    run = work.train(*settings(**keys), f"trainer={trainer}")
    trained = plain_loop.load(model)
    assert_follows(run, plain_grpo.train(trained, CALLS, **keys))
    for name, value in weights(run).items():
        assert (value - trained.state_dict()[name]).abs().max() < 1e-4, name
    assert 0 < column(run, "cut_off")[0] < 1 and not read_jsonl(run / "findings.jsonl")
    assert (column(run, "clip_ratio")[1] > 0) == ("iterations" in keys)
    assert not any(token in ENDS for call in CALLS for reply in call["ids"] for token in reply[:-1])


def test_with_lora_the_reference_is_the_model_with_its_adapters_off(work, model, settings):
    peft = pytest.importorskip("peft")
    arguments = [*settings(beta=0.5), LORA, "model.peft_config.lora_dropout=0.5", "save_interval=1ba"]
    # The first step of a warm-up has a rate of 0, so its checkpoint has the adapters as they start.
    start = work.train(
        *arguments,
        "scheduler={name: constant_with_warmup, t_warmup: 5ba}",
        "max_duration=1ba",
        "callbacks.hf_checkpointer.adapters=apart",
    )
    CALLS.clear()
    run = work.train(*arguments)
    assert "reference adapters_off" in work.out
    adapted = peft.PeftModel.from_pretrained(plain_loop.load(model), start / "hf", is_trainable=True)
    assert_follows(run, plain_grpo.train(adapted.double().eval(), CALLS, beta=0.5))
    assert column(run, "kl")[0] == 0 < column(run, "kl")[2]


def test_it_takes_the_steps_of_trl(work, model, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    run = work.train(*settings(ROWS[:6], beta=0.2, temperature=0.8), "max_duration=2ba", NO_EXPORT)
    replies = iter([call["ids"] for call in CALLS])

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(replies), None, None

    config = trl.GRPOConfig(
        work.path / "trl",
        **{"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True},
        **{"per_device_train_batch_size": 3 * GENERATIONS, "max_steps": 2},
        **{"learning_rate": 1e-2, "lr_scheduler_type": "constant", "adam_beta2": 0.95, "adam_epsilon": 1e-3},
        **{"num_generations": GENERATIONS, "beta": 0.2, "temperature": 0.8, "reward_weights": [1, 0.5]},
        **{"shuffle_dataset": False, "logging_steps": 1, "gradient_checkpointing": False},
    )
    words = tokenizer()
    words.pad_token = words.eos_token
    functions, rows = [plain_grpo.remainder, plain_grpo.brevity], datasets.Dataset.from_list(ROWS[:6])
    (trainer := Replaying(str(model), functions, config, rows, processing_class=words)).train()
    theirs = trainer.state.log_history[:2]
    for name in ("loss", "grad_norm", "reward", "kl", "entropy"):
        assert column(run, name) == pytest.approx([x[name] for x in theirs], rel=2e-3, abs=1e-4), name
    assert CALLS[:2] == CALLS[2:]  # The functions were given the same prompts, texts and columns.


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


def test_logits_that_are_not_finite_stop_the_run_and_cost_no_checkpoint(work, settings, monkeypatch):
    real = liger_lightning.generate

    def generate(*arguments, **keywords):
        if len(CALLS) == 3:
            raise FloatingPointError
        return real(*arguments, **keywords)

    monkeypatch.setattr(liger_lightning, "generate", generate)
    saves = ["save_interval=2ba", "save_num_checkpoints_to_keep=1", "max_duration=4ba"]
    assert "logits are not finite" in work.refusal(*settings(), *saves, "run_dir=run", NO_EXPORT)
    assert sorted(x.name for x in work.path.glob("run/checkpoints/ba*")) == ["ba2.pt", "ba3.pt"]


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


def test_the_guard_says_when_rewards_are_equal_for_long(work, settings):
    keys = own(work, "def score(Target, **_):\n    return [n / 10 for n in Target]\n")
    arguments = [
        *settings(max_new_tokens=1, **keys),
        "global_train_batch_size=1",
        "autoresume=true",
        NO_EXPORT,
    ]
    assert not read_jsonl(work.train(*arguments, "max_duration=7ba", run="run") / "findings.jsonl")
    with pytest.warns(UserWarning, match="For 10 steps, all replies to a prompt have had equal rewards"):
        run = work.train(*arguments, "max_duration=11ba", run="run")
    assert [(x["step"], x["kind"]) for x in read_jsonl(run / "findings.jsonl")] == [(10, "equal_rewards")]
    assert set(column(run, "grad_norm")) == {0} and set(column(run, "equal_rewards")) == {1}


def test_the_guard_says_when_every_reply_is_cut_off_and_masked(work, settings):
    keys = own(work, "def score(Target, **_):\n    return list(range(len(Target)))\n")
    arguments = [*settings(max_new_tokens=1, mask_truncated_completions=True, **keys), NO_EXPORT]
    arguments += [*pretrained(save_tiny_model(work.path / "endless", "llama")), "global_train_batch_size=1"]
    with pytest.warns(UserWarning, match="every reply has been cut off.*max_new_tokens"):
        run = work.train(*arguments, "max_duration=10ba")
    assert [x["kind"] for x in read_jsonl(run / "findings.jsonl")] == ["replies_cut_off"]


def test_check_says_what_groups_share_and_which_prompts_it_drops(work, settings):
    rows = [{"prompt": text, "Target": 1} for text in ("Count to ten, and then back to one:", None)]
    sizes = ["global_train_batch_size=1", "device_train_microbatch_size=4"]
    assert work.command("check", SMOKE, *SHORT, *settings(rows), *sizes) == 0, work.err
    prompt = len(plain_grpo.encode(rows[0]["prompt"]))
    assert f"Prefixes: if no reply ends early, {3 * prompt / (4 * (prompt + 7)):.1%} of" in work.out
    assert "1 of 2 rows have no prompt." in work.out and "are computed once" in work.out


def test_the_held_out_reward_rises_and_eval_repeats_it_only_with_consent(work, settings):
    body = "open('ran', 'w').close()\ndef score(completion_ids, **_):\n"
    keys = own(work, f"{body}    return [ids[0] >= 256 for ids in completion_ids]\n")
    arguments = [*settings(max_new_tokens=1, generations=32, **keys), "device_train_microbatch_size=auto"]
    arguments += ["train_loader.dataset.eval_fraction=0.3", "eval_first=true", "eval_interval=4ba"]
    run = work.train(*arguments, "max_duration=12ba", "save_interval=4ba", f"trainer={ONE_TRAINER}")
    (before,), after = column(run, "initial_eval_reward"), column(run, "eval_reward")[-1]
    assert after > before + 0.2 and column(run, "eval_loss")[-1] == -after
    assert re.search(rf"held-out reward\W+{round(after, 4)}", (run / "hf/README.md").read_text(), re.I)
    assert work.command("eval", run, "--step", "12", "--output", "scores.json") == 0, work.err
    scores = json.loads((work.path / "scores.json").read_text())
    assert (scores["base"]["reward"], scores["reward"]) == (before, after)
    assert "answered" not in work.out
    assert work.command("eval", run, "--answers", "5") == 1 and "does not go with GRPO" in work.err
    assert work.command("eval", run / "checkpoints/ba5.pt") == 1 and "no such checkpoint" in work.err

    shutil.rmtree(work.path / "state")  # The run is now a stranger's.
    (work.path / "ran").unlink()
    del sys.modules["own_rewards"]
    assert work.command("eval", run) == 1 and "own_rewards:score` runs Python code" in work.err
    assert work.command("export", run, "--step", "best") == 0, work.err
    assert work.command("report", run) == 0 and not (work.path / "ran").exists()
    assert work.command("eval", run, "--trust") == 0 and (work.path / "ran").exists()


def test_check_counts_replies_and_their_memory(work, model, settings):
    def memory(*arguments):
        assert work.command("check", SMOKE, *SHORT, *arguments) == 0, work.err
        return float(work.out.split("Memory for each GPU: about ")[1].split()[0])

    config = transformers.AutoConfig.for_model("qwen3", num_hidden_layers=4, num_key_value_heads=8)
    large = [
        *settings(generations=64),
        "model=null",
        "model.pretrained=false",
        "device_train_microbatch_size=1",
    ]
    large += ["model.config_overrides={model_type: qwen3, num_hidden_layers: 4, num_key_value_heads: 8}"]
    short, long = (memory(*large, f"objective.max_new_tokens={n}") for n in (4096, 8192))
    cache = 3 * 64 * 4096 * 4 * 2 * config.num_key_value_heads * config.head_dim * 4 / 2**30
    assert long - short == pytest.approx(cache, abs=0.11)
    assert "of 3 prompts with 64 replies each, in microbatches of 1 replies" in work.out
    assert "Train: 7 prompts" in work.out and "First prompt:\n  <" in work.out and "[[" not in work.out


def test_the_tutorials_own_reward_trains_beside_the_shipped_one(work, model):
    page = (ROOT / "docs/grpo-tutorial.md").read_text()
    code, keys, command = re.findall(r"```\w+\n(.*?)```", page[page.index("```python") :], re.DOTALL)
    work.write("my_rewards.py", code)
    assert work.command("recipes", "--copy", "mine") == 0
    OmegaConf.save(
        OmegaConf.merge(OmegaConf.load("mine/grpo.yaml"), OmegaConf.create(keys)), "mine/grpo.yaml"
    )
    small = [f"model.pretrained_model_name_or_path={model}", "max_duration=1ba", "eval_loader=null"]
    assert work.command(*command.split()[1:], *small, NO_EXPORT, "trainer=lightning") == 0, work.err
    (row,) = read_jsonl(work.path / "runs/short/metrics.jsonl")
    assert 0 < row["reward"] == pytest.approx(row["reward/final_answer"] + 0.5 * row["reward/brevity"])


TALK = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("rows", "overrides", "expected"),
    [
        (ROWS, ["objective.rewards=null"], "`objective.rewards` is missing"),
        (ROWS, ["objective.rewards=[score, other]"], "package.module:function"),
        (
            ROWS,
            ["objective.rewards=['absent:a', 'absent:b']"],
            "`objective.rewards: absent:a` cannot be imported",
        ),
        (ROWS, ["objective.reward_weights=[1]"], "one number for each of the 2"),
        (ROWS, ["objective.generations=1"], "a whole number from 2"),
        (ROWS, ["objective.num_generations=4"], "Did you mean `objective.generations`?"),
        (ROWS, ["objective.max_new_tokens=2048"], "the model has 2,048 positions"),
        (ROWS, ["max_duration=100tok"], "Give durations in steps"),
        (ROWS, ["train_loader.dataset.overflow=truncate"], "never cuts a prompt"),
        (ROWS, ["algorithms.neftune={}"], "neftune"),
        (ROWS, ["algorithms.gradient_clipping=false", "optimizer.in_backward=true"], "a step has 12 replies"),
        (ROWS, ["train_loader.dataset.columns={prompt: prompt, response: Target}"], "name `prompt` alone"),
        ([{"prompt": "Hi"}], [], "missing a required argument: 'Target'"),
        ([{"prompt": "Hi", "completions": "x"}], [], "another value as `completions`"),
        ([{"query": "Hi"}], [], "line 1: `objective.name: grpo` reads a prompt"),
        ([{"messages": TALK}], [], "ends with the assistant's turn"),
        ([{"prompt": "Hi", "image": "a.png"}], [], "takes only text"),
        (
            ROWS,
            ["objective.rewards=liger_lightning.rewards:final_answer", "objective.reward_weights=null"],
            "need a column named `answer`",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_weight_loads(work, settings, rows, overrides, expected):
    assert expected in work.refusal(*settings(rows), *overrides, command="check")


def test_a_table_gives_the_prompts_of_json_lines_and_long_ones_are_dropped(work, settings):
    table = work.write("rows.csv", "Ask,Target\nCount 0:,3\n,4\n" + "x y " * 200 + ",5\n")
    named = [f"train_loader.dataset.hf_name={table}", "train_loader.dataset.columns.prompt=ask"]
    feed = work.plan(*settings(), *named).train
    assert len(feed) == 1 and feed.prompt_ids(0).tolist() == plain_grpo.encode("Count 0:")
    assert feed.prompt_row(0)[1:] == ("Count 0:", {"Ask": "Count 0:", "Target": "3"})


def test_advantages_on_paper():
    groups = [
        Group(0, [[1]] * 4, [], rewards) for rewards in ([0, 2, None, 4], [0.1] * 3 + [None], [None] * 4)
    ]
    assert advantages(groups, "none") == [[-2, 0, 0, 2], [0] * 4, [0] * 4]
    assert advantages(groups, "group")[0] == pytest.approx([-1, 0, 0, 1], rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("adapters", [[], [LORA]], ids=["full", "lora"])
def test_on_the_kernels_in_bf16(work, trainer, model, settings, adapters):
    run = work.train(*settings(beta=0.1), *adapters, "precision=amp_bf16", f"trainer={trainer}")
    expected = plain_grpo.train(plain_loop.load(model), CALLS, beta=0.1)[0]
    for name in ("reward", "entropy", *(() if adapters else ("grad_norm",))):
        assert column(run, name)[0] == pytest.approx(expected[name], rel=5e-2), name
