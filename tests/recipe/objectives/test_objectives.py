"""Recipes with an `objective` take the steps of a plain float64 loop."""

import dataclasses
import json
import math
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

from liger_lightning import losses
from liger_lightning.block.linear import Dense
from liger_lightning.recipe.objectives.base import Objective
from liger_lightning.recipe.objectives.registry import OBJECTIVES
from liger_lightning.rewrite.modules import block as blocks
from tests.models import MPT_IN_FLOAT64
from tests.peaks import full_logits
from tests.recipe.objectives import plain_loop
from tests.recipe.objectives.plain_loop import JUDGED, PAIRS, SETTINGS, TEXT
from tests.recipe.support import (
    SHORT,
    SMOKE,
    column,
    data,
    pretrained,
    read_jsonl,
    save_tiny_model,
    tokenizer,
    weights,
)

LORA = "model.peft_config={r: 4, target_modules: all-linear}"
OFF = "algorithms.liger=false"


def settings(work, model, name, **keys):
    rows = work.write(f"{name}.jsonl", plain_loop.rows_for(name))
    return [*SETTINGS, *pretrained(model), data(rows), f"objective={json.dumps({'name': name} | keys)}"]


def assert_follows(run, expected):
    assert column(run, "loss") == pytest.approx(expected[0], rel=1e-4)
    assert column(run, "grad_norm") == pytest.approx(expected[1], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("dpo", {}),
        ("dpo", {"loss_type": "ipo", "reference": "precomputed"}),
        ("orpo", {}),
        ("simpo", {}),
        ("cpo", {}),
    ],
)
def test_pairs(work, trainer, llama, name, keys):
    run = work.train(*settings(work, llama, name, beta=0.2, **keys), f"trainer={trainer}")
    formula = keys.get("loss_type", "sigmoid") if name == "dpo" else name
    assert_follows(run, plain_loop.train(plain_loop.load(llama), plain_loop.paired(formula, 0.2)))
    for row in read_jsonl(run / "metrics.jsonl"):
        assert row["margin"] == pytest.approx(row["chosen_reward"] - row["rejected_reward"], abs=1e-5)
    assert column(run, "margin")[-1] > column(run, "margin")[0] and 0 < column(run, "accuracy")[-1] <= 1
    assert not read_jsonl(run / "findings.jsonl")


@pytest.mark.parametrize("reference", ["copy", "precomputed"])
def test_kto(work, trainer, llama, reference):
    arguments = settings(work, llama, "kto", reference=reference)
    plan = work.plan(*arguments)
    ends = [
        plan.tokenizer.decode(ids[on][:-1]) for ids, on in (plan.train.sequence(n, True) for n in range(9))
    ]
    partners = [[row["completion"] for row in JUDGED].index(end) for end in ends]
    assert sorted(ends) == sorted(row["completion"] for row in JUDGED)
    run = work.train(*arguments, f"trainer={trainer}")
    assert_follows(run, plain_loop.train(plain_loop.load(llama), plain_loop.judged(partners)))
    assert column(run, "kl")[-1] > 0


@pytest.mark.parametrize("extra", [[], [OFF]])
def test_distill_from_a_wider_teacher_with_scaled_logits_and_a_padded_head(work, trainer, llama, extra):
    folder = plain_loop.save_teacher(work.path / "teacher", vocab_size=520)
    keys = {"teacher": str(folder), "kind": "jsd", "temperature": 2, "lm_loss_weight": 0.25}
    run, teacher = (
        work.train(*settings(work, llama, "distill", **keys), f"trainer={trainer}", *extra),
        plain_loop.load(folder),
    )

    def probabilities(row):
        return (plain_loop.run(teacher, *TEXT[row].values())[0][..., :512] / 2).softmax(-1)

    expected = plain_loop.train(plain_loop.load(llama), plain_loop.distilled(probabilities, "jsd", 2, 0.25))
    assert_follows(run, expected)
    for row in read_jsonl(run / "metrics.jsonl"):
        assert row["loss"] == pytest.approx(0.25 * row["lm_loss"] + 3 * row["divergence"], rel=1e-5)


@pytest.mark.parametrize("trains_backbone", [False, True])
def test_medusa(work, trainer, llama, trains_backbone):
    arguments = settings(work, llama, "medusa", heads=2, train_backbone=trains_backbone)
    run, model = work.train(*arguments, f"trainer={trainer}"), plain_loop.load(llama)
    heads = plain_loop.medusa_heads(model, 2)
    trained = [*heads[0], *heads[1], *(model.parameters() if trains_backbone else ())]
    assert_follows(run, plain_loop.train(model, plain_loop.medusa(heads, trains_backbone), trained))
    assert len(column(run, "head_2_loss")) == len(column(run, "head_1_accuracy")) == 3

    exported = load_file(run / "hf/medusa/medusa_lm_head.safetensors")
    names = [f"{k}.{part}" for k in (0, 1) for part in ("0.linear.weight", "0.linear.bias", "1.weight")]
    expected = {name: x.detach().float() for name, x in zip(names, trained, strict=False)}
    torch.testing.assert_close(exported, expected, rtol=0, atol=2e-5)
    assert json.loads((run / "hf/medusa/config.json").read_text())["medusa_num_heads"] == 2
    backbone = transformers.AutoModelForCausalLM.from_pretrained(run / "hf").double()
    torch.testing.assert_close(backbone.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ["granite", "gpt2", MPT_IN_FLOAT64])
@pytest.mark.parametrize("extra", [[], [OFF]])
def test_other_models_with_and_without_liger(work, kind, extra):
    folder = save_tiny_model(work.path / "model", kind)
    run = work.train(*settings(work, folder, "dpo"), *extra)
    assert_follows(run, plain_loop.train(plain_loop.load(folder), plain_loop.paired("sigmoid", 0.1)))


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_the_three_references_agree_under_lora(work, llama, name):
    lora = "model.peft_config={r: 4, target_modules: [q_proj, down_proj, lm_head], lora_dropout: 0.1}"
    runs = [
        work.train(*settings(work, llama, name, reference=reference), lora)
        for reference in ("adapters_off", "copy", "precomputed")
    ]
    assert column(runs[0], "loss")[0] == pytest.approx(math.log(2) if name == "dpo" else 0.5)
    assert column(runs[0], "chosen_reward")[-1] > 0
    for run in runs[1:]:
        assert column(run, "loss") == pytest.approx(column(runs[0], "loss"), rel=1e-5)


def every_kind(work, llama, name):
    keys = {"distill": {"teacher": str(llama)}, "kto": {"reference": "precomputed"}, "medusa": {"heads": 2}}
    return settings(work, llama, name, **keys.get(name, {}))


@pytest.mark.parametrize("name", ["dpo", "kto", "distill", "medusa"])
def test_they_run_unpadded_in_the_block_with_no_full_logits(work, llama, name, monkeypatch):
    rows, block = set(), blocks.block

    def record(x, branches, *rest):
        if isinstance(branches[0].output, Dense):  # A probe has stand-ins for the weights.
            rows.add(len(x))
        return block(x, branches, *rest)

    monkeypatch.setattr(blocks, "block", record)
    monkeypatch.setattr("liger_lightning.ops._chunked_head.CHUNK_ROWS", 4)
    arguments = [*every_kind(work, llama, name), "algorithms.liger.verify=false", "max_duration=1ba"]
    with full_logits(512, 5) as seen, warnings.catch_warnings():
        warnings.filterwarnings("error", "liger_lightning")
        work.train(*arguments, "device_train_microbatch_size=5", "callbacks.hf_checkpointer=false")
    assert not seen and rows == {1}


@pytest.mark.parametrize(
    ("name", "extra"), [("dpo", []), ("dpo", [LORA]), ("kto", []), ("distill", []), ("medusa", [])]
)
def test_a_resumed_run_ends_the_same(work, llama, name, extra):
    arguments = [
        *every_kind(work, llama, name),
        *extra,
        "autoresume=true",
        "train_loader.dataset.shuffle=true",
    ]
    straight = work.train(*arguments)
    work.train(*arguments, "max_duration=2ba", run="stopped")
    resumed = work.train(*arguments, run="stopped")
    assert column(resumed, "loss") == pytest.approx(column(straight, "loss"), rel=1e-6)
    torch.testing.assert_close(weights(resumed), weights(straight), rtol=0, atol=1e-6)
    changed = (
        "objective.decay=0.5"
        if name == "medusa"
        else "objective.kind=tv"
        if name == "distill"
        else "objective.beta=1"
    )
    assert "another `objective`" in work.refusal(*arguments, changed, f"run_dir={resumed}")


def test_a_resumed_run_cannot_lose_the_weights_that_its_reference_started_from(work, llama):
    first = work.train(*pretrained(llama), "save_interval=3ba") / "checkpoints/ba3.pt"
    arguments = [*settings(work, llama, "dpo"), "save_interval=1ba"]
    run = work.train(*arguments, f"load_path={first}", "load_weights_only=true")
    assert column(run, "loss")[0] == pytest.approx(math.log(2))
    assert "other starting weights" in work.refusal(*arguments, f"load_path={run}/checkpoints/ba1.pt")


def test_medusas_heads_load_with_the_weights_alone(work, llama):
    arguments = [*settings(work, llama, "medusa", heads=2), "global_train_batch_size=9", "save_interval=1ba"]
    first = work.train(*arguments)
    second = work.train(*arguments, f"load_path={first}/checkpoints/ba2.pt", "load_weights_only=true")
    assert column(second, "loss")[0] == pytest.approx(column(first, "loss")[2])


@pytest.mark.parametrize("name", ["orpo", "kto"])
def test_evaluation_does_not_depend_on_its_batch_size(work, trainer, llama, name):
    arguments = [*settings(work, llama, name), f"trainer={trainer}", "eval_first=true", "max_duration=2ba"]
    arguments += [f"eval_loader.dataset.hf_name={work.path}/{name}.jsonl", "global_train_batch_size=9"]
    first, second = (
        read_jsonl(
            work.train(*arguments, f"device_eval_batch_size={size}", "eval_interval=1ba") / "metrics.jsonl"
        )
        for size in (2, 9)
    )
    for term in ("loss", "chosen_reward", "rejected_reward"):
        # Every step trains on the rows that are evaluated.
        assert first[0][f"initial_eval_{term}"] == pytest.approx(first[0][term], abs=1e-5)
        assert first[1][f"eval_{term}"] == pytest.approx(second[1][f"eval_{term}"], abs=1e-5)
    assert first[0]["eval_chosen_reward"] == pytest.approx(first[1]["chosen_reward"], abs=1e-5)


def test_pairs_as_text_and_as_messages_are_the_same_rows(work):
    user, good, bad = (
        {"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "A"), ("assistant", "B b"))
    )
    spellings = [
        {"prompt": "Hi", "chosen": "A", "rejected": "B b"},
        {"prompt": [user], "chosen": [good], "rejected": [bad]},
        {"prompt": [user], "chosen": "A", "rejected": "B b"},
        {"prompt": "Hi", "chosen": [user, good], "rejected": [user, bad], "messages": [user, good]},
        {"prompt": [user], "chosen": [user, good], "rejected": [user, bad]},
        {"Chosen": json.dumps([user, good]), "Rejected": json.dumps([user, bad])},
    ]
    rows = work.write("rows.jsonl", [*spellings, {"prompt": "Hi", "chosen": "A", "rejected": " "}])
    plan = work.plan(data(rows), "objective.name=dpo", "train_loader.dataset.chat_template=true")
    assert len(plan.train) == len(spellings) and plan.train.sets[0].counts.empty == 1
    for second, reply in ((False, good), (True, bad)):
        for row in range(len(spellings)):
            ids, targets = plan.train.sequence(row, second)
            assert plan.tokenizer.decode(ids) == plan.tokenizer.apply_chat_template(
                [user, reply], tokenize=False
            )
            assert plan.tokenizer.decode(ids[targets]).startswith(reply["content"])


def test_a_table_with_columns_of_its_own(work):
    rows = work.write("rows.csv", "Q;A;Liked\nHi;Hello;TRUE\nHi;Go away;0\n")
    names = "train_loader.dataset.columns={prompt: Q, response: A, label: Liked}"
    assert work.plan(data(rows), names, "objective.name=kto").train.collate([0, 1])["desirable"].tolist() == [
        True,
        False,
    ]
    assert "label would go unused" in work.refusal(data(rows), names)


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        (TEXT, ["objective.name=dpo"], "lacks chosen, rejected (other columns: response)"),
        (PAIRS, ["objective.name=kto"], "lacks completion, label (other columns: chosen, rejected)"),
        (TEXT, ["objective.name=distill"], "lacks input_ids, per_step_logits, per_step_indices"),
        (PAIRS, [], "chosen and rejected would go unused"),
        (JUDGED, ["objective.name=medusa"], "label would go unused"),
        ([JUDGED[0], JUDGED[1] | {"label": "maybe"}], ["objective.name=kto"], "line 2: `label` is 'maybe'"),
        (PAIRS, ["objective={name: orpo, gamma: 1}"], "takes no `objective.gamma`"),
        (PAIRS, ["objective={name: dpo, betta: 1}"], "objective.beta"),
        (PAIRS, ["objective={name: dpo, reference: adapters_off}"], "needs a `model.peft_config`"),
        (PAIRS, ["objective.name=dpo", "train_loader.dataset.packing_ratio=auto"], "packing_ratio"),
        (PAIRS, ["objective.name=dpo", "train_loader.dataset.target_prompts=all"], "target_prompts"),
        (TEXT, ["objective={name: distill, kind: reverse_kl}"], "infinite"),
        (TEXT, ["objective={name: distill, teacher: x, beta: 0.5}"], "kind: jsd"),
        (TEXT, ["objective={name: distill, teacher: x, combine: weighted}"], "for stored outputs"),
        (TEXT, ["objective={name: distill, teacher: ./nowhere}"], "`objective.teacher`"),
        (TEXT, ["objective={name: medusa, train_backbone: false}", LORA], "frozen backbone"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(work, rows, arguments, words):
    assert words in work.refusal(data(work.write("rows.jsonl", rows)), *arguments, command="check")


def test_a_teacher_with_another_vocabulary_is_refused(work):
    folder = plain_loop.save_teacher(work.path / "teacher")
    stored = json.loads((folder / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["x"], ids["y"] = ids["y"], ids["x"]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    assert "another vocabulary" in work.refusal("objective.name=distill", f"objective.teacher={folder}")
    smaller = plain_loop.save_teacher(work.path / "smaller", vocab_size=500)
    assert "another vocabulary" in work.refusal("objective.name=distill", f"objective.teacher={smaller}")


def test_a_teacher_may_differ_only_in_spare_tokens_that_no_row_holds(work):
    def with_tokens(name, *tokens):
        words = tokenizer()
        words.add_tokens(list(tokens), special_tokens=True)
        words.save_pretrained(save_tiny_model(work.path / name, "llama", vocab_size=520))
        return work.path / name

    def arguments(teacher, text):
        rows = data(work.write("rows.jsonl", [{"text": text}]))
        return [
            *pretrained(student),
            "tokenizer=null",
            rows,
            "objective.name=distill",
            f"objective.teacher={teacher}",
        ]

    student = with_tokens("student", "<ask>", "<say>", "<spare_0>", "<spare_1>")
    later = with_tokens("later", "<ask>", "<say>", "<tool>", "<spare_0>")
    swapped, plain = with_tokens("swapped", "<say>", "<ask>"), with_tokens("plain")
    for teacher, text in ((later, "<ask>Hi<say>"), (plain, "Hi")):
        assert work.plan(*arguments(teacher, text)).objective.frozen_model
    for teacher, text, named in (
        (later, "<spare_0>Hi", "'<spare_0>' (514)"),
        (plain, "Hi<say>", "'<say>' (513)"),
        (swapped, "Hi", "'<ask>' (512), '<say>' (513)"),
    ):
        assert named in work.refusal(*arguments(teacher, text), command="check")
    further = ["--also", plain, "--output", "stored"]
    assert work.command("teach", SMOKE, *SHORT, *arguments(later, "Hi<say>"), *further) == 1
    assert "'<say>' (513)" in work.err and not (work.path / "stored").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dpo", "kto", "distill", "medusa"])
def test_on_the_kernels_in_bf16(work, trainer, llama, name, launches):
    arguments = [*every_kind(work, llama, name), f"trainer={trainer}", "optimizer.lr=1e-3"]
    exact, half = work.train(*arguments, OFF), work.train(*arguments, "precision=amp_bf16")
    assert ("divergence_kernel" if name == "distill" else "cross_entropy_kernel") in launches
    for metric in ("loss", "grad_norm"):
        assert column(half, metric) == pytest.approx(column(exact, metric), rel=2e-2)


def test_a_new_objective_is_a_class_and_a_line_in_the_table(work, llama, monkeypatch):
    class Scaled(Objective):
        @dataclasses.dataclass(kw_only=True)
        class Keys(Objective.Keys):
            factor: float = 1.0

        def compute(self, holder, batch, global_batch):
            inputs, target = holder.read(batch)
            total = -losses.token_logprobs(inputs.rows, inputs.head, target).sum()
            return losses.Outcome(self.keys.factor * total / batch["supervised"].sum())

    monkeypatch.setitem(OBJECTIVES, "scaled", Scaled)
    plain, scaled = (
        column(work.train(*pretrained(llama), "max_duration=1ba", f"objective={section}"), "loss")[0]
        for section in ("null", "{name: scaled, factor: 3}")
    )
    assert scaled == pytest.approx(3 * plain)


@pytest.mark.parametrize("start", ["pissa", "false"])
def test_the_reference_is_the_policy_as_it_started_whatever_the_adapters_start_from(work, llama, start):
    lora = [LORA, f"model.peft_config.init_lora_weights={start}", "max_duration=1ba"]
    run = work.train(*settings(work, llama, "dpo", beta=1.0), *lora, "callbacks.hf_checkpointer=false")
    assert column(run, "loss") == pytest.approx([math.log(2)], rel=1e-4)
