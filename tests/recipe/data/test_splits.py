"""What is held out stays out, and what a run loses is said."""

import json
import re

import numpy as np
import pytest

from liger_lightning.recipe.data.tokens.writer import pieces
from tests.recipe.data.templates import FAMILIES, talk
from tests.recipe.support import SMOKE, column, data

DATASET = "train_loader.dataset"
NUMBERED = [{"prompt": f"Q{n}", "response": f"A{n}"} for n in range(20)]


def files(work, *names):
    for name in names:
        work.write(f"set/{name}", [{"text": name}])


def read(work, *overrides):
    return [learned.removesuffix("</s>") for _, learned in work.examples(*overrides)]


def checked(work, *overrides):
    assert work.command("check", SMOKE, "trainer=lightning", "eval_loader=null", *overrides) == 0, work.err
    return work.out


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
        ("training/a.jsonl", "training/val.jsonl"),
        ("train/a.jsonl", "train/holdout/a.jsonl"),
        ("Train.jsonl", "train/myTestSet.jsonl"),
        ("latest-train.jsonl", "train/held_out.jsonl"),
        ("train1.jsonl", "devtest.jsonl"),
    ],
)
def test_a_held_out_file_is_never_trained_on(work, trained, held_out):
    files(work, trained, held_out)
    assert read(work, data("set")) == read(work, data("set/**/*.jsonl")) == [trained]


@pytest.mark.parametrize(
    "name", ["train_test.jsonl", "trainvalid.jsonl", "train_and_dev/a.jsonl", "test/train.jsonl"]
)
def test_an_ambiguous_name_is_refused_unless_the_file_is_named(work, name):
    files(work, "train.jsonl", name)
    for found_by in ("set", "set/**/*.jsonl"):
        assert f"{name} is named for" in work.refusal(data(found_by))
    assert read(work, data(f"set/{name}")) == [name]


@pytest.mark.parametrize(
    "found_by", ["set", "set/**", "set/**/", "set/**/*", "set/*", "set/**/*.jsonl", "set/**/**/*"]
)
def test_each_file_is_read_once_through_links_and_loops(work, found_by):
    files(work, "a.jsonl", "2024/may/b.jsonl", "2024/.cache/c.jsonl")
    work.write("set/README.md", "Words")
    work.write("disk/d.jsonl", [{"text": "d.jsonl"}])
    work.write("beside.jsonl", [{"text": "outside"}])
    links = {"linked": "../disk", "again": "2024", "copy.jsonl": "a.jsonl", "here": ".", "up": ".."}
    for name, target in (links | {"2024/may/back": "../..", "2024/may/same": "."}).items():
        (work.path / "set" / name).symlink_to(target)
    assert sorted(read(work, data(work.path / found_by))) == ["2024/may/b.jsonl", "a.jsonl", "d.jsonl"]


def test_a_link_does_not_bring_a_held_out_folder_into_training(work):
    files(work, "a.jsonl", "test/b.jsonl")
    (work.path / "set/latest").symlink_to("test")
    assert read(work, data("set/**/*.jsonl")) == read(work, data("set/*/../*.jsonl")) == ["a.jsonl"]


def test_overlapping_patterns_and_broken_links(work):
    files(work, "a.jsonl", "b.jsonl")
    assert read(work, data("json"), f"{DATASET}.hf_kwargs.data_files=[set/b.jsonl, set/*]") == [
        "b.jsonl",
        "a.jsonl",
    ]
    (work.path / "set/mount").symlink_to("nowhere")
    assert "a link to nothing" in checked(work, data("set"))
    (work.path / "set/c.jsonl").symlink_to("nowhere")
    assert "c.jsonl: cannot be read" in work.refusal(data("set"))


def test_splits_with_names_of_their_own(work):
    files(work, "train_sft.jsonl", "test_sft.jsonl", "train_gen.jsonl")
    for split, name in (("train_sft", "train_sft"), ("sft", "train_sft"), ("test_sft", "test_sft")):
        assert read(work, data("set"), f"{DATASET}.split={split}") == [f"{name}.jsonl"]


def test_the_files_are_listed_and_shared_rows_are_warned_of(work):
    work.write("set/train-0.jsonl", NUMBERED[:5])
    work.write("set/train-1.jsonl", NUMBERED[5:10])
    work.write("set/test.jsonl", NUMBERED[10:])
    work.write("own.csv", "Question,Answer\nQ9,A9\nQ10,A10\nQ11,A11\n")
    said = checked(work, data("set"), "eval_loader.dataset={hf_name: set, split: test}")
    first, second, third = (work.path / "set" / f"{name}.jsonl" for name in ("train-0", "train-1", "test"))
    assert f"Read: {first}, {second}\n    Not read, as no part of this split: {third}" in said
    assert "WARNING" not in said
    work.train(data("set"), "eval_loader.dataset.hf_name=own.csv", "max_duration=1ba")
    assert "WARNING: 1 of 3 evaluation rows also occur in training" in work.out and str(second) in work.out
    assert "test.jsonl is named as held out" in checked(work, data(third))


def test_a_share_is_held_out_with_its_copies_and_its_pieces(chat, work):
    rows = [{"messages": talk(f"Q{n}", "A", "R", "B")} for n in [*range(20), *range(20)]]
    found = []
    for seed in (1, 2):
        chat(rows, f"seed={seed}", template=FAMILIES["qwen3"], target_responses="all", eval_fraction=0.25)
        for feed in (chat.plan.train, chat.plan.eval):
            texts = [
                chat.plan.tokenizer.decode(feed.examples(row)[0][0].tolist()) for row in range(len(feed))
            ]
            found.append([text.split("<|end|>")[0] for text in texts])
    trained, held_out, *again = found
    assert (len(trained), len(held_out), len(set(held_out))) == (60, 20, 5)
    assert not set(trained) & set(held_out) and again == [trained, held_out]
    assert "Remove one" in work.refusal(f"{DATASET}.eval_fraction=0.1", "eval_loader.dataset.hf_name=a.jsonl")
    assert "two different rows" in chat.refusal(rows[:1] * 2, eval_fraction=0.5)


def numbers_in(feed, tokenizer):
    texts = [tokenizer.decode(feed.examples(row)[0][0].tolist()) for row in range(len(feed))]
    return {int(re.search(r"Q(\d+)", text)[1]) for text in texts}


@pytest.mark.parametrize("seed", range(3))
def test_a_rows_copies_stay_on_one_side_whichever_sets_and_layouts_hold_them(work, seed):
    random, mix = np.random.RandomState(seed), []
    layouts = [
        lambda n: {"prompt": f"Q{n}", "response": f" A{n}"},
        lambda n: {"messages": talk(f"Q{n}", f"A{n}")},
        lambda n: {"instruction": f"Q{n}", "output": f"A{n}"},
    ]
    for number, size in enumerate((40, 9, 17, 25, 12)):
        rows = [layouts[number % 3](n) for n in random.choice(40, size, replace=False)]
        mix.append({"hf_name": str(work.write(f"{number}.jsonl", rows)), "weight": 1 + number})
    found = []
    for sets in (mix, mix[::-1]):
        plan = work.plan(data("null"), f"{DATASET}.mix={json.dumps(sets)}", f"{DATASET}.eval_fraction=0.25")
        found.append([numbers_in(feed, plan.tokenizer) for feed in (plan.train, plan.eval)])
    trained, held_out = found[0]
    assert not trained & held_out and len(trained | held_out) == 40 and 10 <= len(held_out) <= 13
    assert found[1] == found[0]


def test_the_held_out_share_is_what_a_run_scores(work, trainer):
    rows, settings = data(work.write("rows.jsonl", NUMBERED)), [f"trainer={trainer}", "max_duration=2ba"]
    held = {text for text, _ in work.examples(rows, f"{DATASET}.eval_fraction=0.2")}
    parts = [
        [row for row in NUMBERED if (f"<s>{row['prompt']}{row['response']}</s>" in held) == x] for x in (1, 0)
    ]
    by_files = [
        data(work.write("a.jsonl", parts[0])),
        f"eval_loader.dataset.hf_name={work.write('b.jsonl', parts[1])}",
    ]
    got, expected = (
        work.train(rows, f"{DATASET}.eval_fraction=0.2", *settings),
        work.train(*by_files, *settings),
    )
    assert len(parts[1]) == 4 and len(column(got, "eval_loss")) == 1
    for name in ("loss", "eval_loss", "initial_eval_loss"):
        assert column(got, name) == column(expected, name)


def test_each_way_to_overflow(chat):
    rows = [{"text": "0123456789"}, {"text": "01"}]
    assert chat(rows, "max_seq_len=6", overflow="truncate") == ["<s>«01234»", "<s>«01</s>»"]
    assert chat(rows, "max_seq_len=6", overflow="drop") == ["<s>«01</s>»"]
    assert chat(rows, "max_seq_len=6", overflow="split") == [
        "<s>«01234»",
        "<s>4«5678»",
        "<s>8«9</s>»",
        "<s>«01</s>»",
    ]
    assert chat([{"prompt": "0123456789", "response": "x"}], "max_seq_len=7", overflow="split") == [
        "<s>789«x</s>»"
    ]
    assert "overflow" in chat.refusal(
        [{"prompt": "Q", "chosen": "A", "rejected": "B"}], "objective.name=dpo", overflow="split"
    )


def test_by_default_documents_are_split_and_answers_are_cut(chat):
    ids = chat([{"text": "T"}]) and chat.plan.tokenizer.encode("0123456")
    rows = [{"text": "012345"}, {"input_ids": ids}, {"prompt": "Q", "response": "0123456"}]
    assert chat(rows, "max_seq_len=6") == [
        "<s>«01234»",
        "<s>4«5</s>»",
        "<s>«01234»",
        "<s>4«56»",
        "<s>Q«0123»",
    ]
    counts = chat.plan.train.sets[0].counts
    assert (counts.split, counts.truncated, counts.lost_targets) == (2, 1, 4)


def test_split_pieces_hold_each_target_once_after_its_own_tokens():
    random = np.random.RandomState(0)
    for _ in range(300):
        length, limit, prefix = random.randint(2, 90), random.randint(2, 30), [0] * random.randint(2)
        targets = np.repeat(random.rand(length) < 0.6, random.randint(1, 20))[:length]
        targets[0], learned = False, []
        for ids, own in pieces(list(range(length)), targets, limit, prefix):
            assert len(ids) == len(own) <= limit and own.any() and not own[0]
            assert all(ids[n - 1] == ids[n] - 1 for n in np.flatnonzero(own))
            learned += np.array(ids)[own].tolist()
        assert learned == np.flatnonzero(targets).tolist()


def test_losing_over_a_tenth_is_a_warning(work):
    def said(rows, *overrides):
        return checked(work, data(work.write("rows.jsonl", rows)), *overrides)

    empty, long = {"prompt": "Q", "response": ""}, {"text": "x" * 19}
    assert "WARNING" not in said([*NUMBERED[:9], empty])
    assert "WARNING: training loses 11% of the rows" in said([*NUMBERED[:8], empty])
    assert "WARNING: training loses 25% of the targets" in said(
        [long], "max_seq_len=16", f"{DATASET}.overflow=truncate"
    )
    assert "WARNING" not in said([long], "max_seq_len=16")
    assert "WARNING: `drop_last` leaves 20%" in said(NUMBERED, "train_loader.drop_last=true")


def test_check_shows_rows_with_the_datas_control_characters_made_harmless(work):
    rows = [{"prompt": "\x1b[2J\x9b\u202e\r", "response": "a]]b\n", "\x1b[31m": 1}, *NUMBERED]
    said = checked(work, data(work.write("rows.jsonl", rows)), "--show", "2", f"{DATASET}.shuffle=false")
    assert (
        "\n  <s>\\x1b[2J\\x9b\\u202e\\r[[a]\\]b\\n</s>]]\nRow 2: 6 tokens, 3 targets\n  <s>Q0[[A0</s>]]\n"
        in said
    )
    assert "Row 3" not in said and said.replace("\n", "").isprintable()
    assert "\x1b" not in work.refusal(data(work.write("bad.jsonl", [{"\x1b[2J": 1}])))
