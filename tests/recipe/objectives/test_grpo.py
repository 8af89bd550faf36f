"""A GRPO recipe takes the steps of a plain float64 loop on the same replies, and those of TRL."""

import json
import re
import shutil
import sys

import pytest
import transformers

import liger_lightning
from liger_lightning.recipe.objectives.grpo.groups import Group, advantages
from tests.recipe.objectives import plain_grpo, plain_loop
from tests.recipe.objectives.grpo_runs import LORA, NO_EXPORT, TALK, own
from tests.recipe.objectives.grpo_runs import model as model
from tests.recipe.objectives.grpo_runs import settings as settings
from tests.recipe.objectives.plain_grpo import CALLS, ENDS, GENERATIONS, ROWS
from tests.recipe.support import (
    ONE_TRAINER,
    SHORT,
    SMOKE,
    column,
    pretrained,
    read_jsonl,
    save_tiny_model,
    tokenizer,
    weights,
)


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


def test_updates_in_the_backward_pass_take_all_replies_at_once(work, settings):
    arguments = [*settings(), "algorithms.gradient_clipping=false", "max_duration=2ba", NO_EXPORT]
    early = work.train(*arguments, "optimizer.in_backward=true", "device_train_microbatch_size=auto")
    ordinary = work.train(*arguments, f"device_train_microbatch_size={3 * GENERATIONS}")
    assert column(early, "grad_norm") == pytest.approx(column(ordinary, "grad_norm"), rel=1e-5)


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
