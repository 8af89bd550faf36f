"""Which tokens are learned: ends of text, empty replies, other tools' marks, and the sides of a pair."""

import itertools

import numpy as np
import pytest

from liger_lightning.recipe.data.notes import RowNotes
from liger_lightning.recipe.data.token_rows import read_tokens
from tests.recipe.data.templates import FAMILIES, calling, said, talk, taught
from tests.recipe.support import column, data, pretrained

DPO = "objective.name=dpo"
ASKED = said("user", "Q")
BOTH = ASKED + taught("A") + ASKED + taught("B")
SECOND = ASKED + said("assistant", "A") + ASKED + taught("B")


def with_marks(**fields):
    messages = talk(*"QAQB")
    messages[1] |= fields
    return {"messages": messages}


def test_earlier_replies_are_learned_or_named(chat):
    whole, divided = {"messages": talk(*"QAQB")}, {"prompt": talk(*"QAQ"), "completion": "B"}
    assert chat([whole, {"prompt": talk("Q"), "completion": talk(*"QAQB")[1:]}]) == [BOTH, BOTH]
    assert chat([{"history": [["Q", "A"]], "prompt": "Q", "response": "B"}], chat_template=True) == [BOTH]
    assert not chat.notes
    assert chat([divided]) == [SECOND] and "part of the prompt are not learned" in chat.notes
    assert chat([whole], target_responses="last") == [SECOND]
    assert "earlier replies are not learned" in chat.notes
    assert chat([divided], target_responses="all") == [BOTH]


@pytest.mark.parametrize("family", ["qwen2.5", "llama3", "gemma", "mistral", "gpt-oss", "phi", "deepseek-r1"])
def test_text_that_the_template_closed_gets_no_second_end(chat, family):
    chat([{"text": "T"}], template=FAMILIES[family])
    words = chat.plan.tokenizer
    turns = [talk("Q", "A")] + (
        [] if family == "deepseek-r1" else [[*talk("Q"), calling({}) | {"content": ""}]]
    )
    texts = [words.apply_chat_template(messages, tokenize=False) for messages in turns]
    found = chat([{"text": text} for text in texts], template=FAMILIES[family])
    assert found == [f"<s>«{text.removeprefix('<s>').rstrip()}»" for text in texts]


def test_only_a_token_that_ends_a_turn_closes_a_text(chat):
    rows = [{"prompt": "Q", "response": x} for x in ("A<|end|>\n", "A</s> ", "A<|go|>", "A\n")]
    assert chat(rows) == ["<s>Q«A<|end|>»", "<s>Q«A</s>»", "<s>Q«A<|go|></s>»", "<s>Q«A\n</s>»"]
    assert chat([{"messages": talk("Q", "A<|end|>\n", "Q", "B</s>")}]) == [BOTH]


def test_the_base_models_end_token_closes_a_text_too(chat):
    rows = [{"text": "A<|end|></s>"}, {"text": "A</s>\n"}, {"text": "A"}]
    found = chat(rows, "tokenizer.kwargs.eos_token='<|end|>'")
    assert found == ["<s>«A<|end|></s>»", "<s>«A</s>»", "<s>«A<|end|>»"]


def test_marks_on_the_tokens_beside_a_text_are_honoured(chat):
    chat([{"text": "T"}])
    ids = chat.plan.tokenizer.encode("QRAB")
    row, asked = {"text": "QRAB", "input_ids": ids}, [0, 0, 0, 1, 1]
    labels = np.where(asked, ids, -100).tolist()
    rows = [row | {"labels": labels}, row | {"completion_mask": asked}, row | {"labels": [-100] * 5}]
    rows += [row | {"labels": ids}, row | {"labels": [3]}]
    assert chat(rows) == ["<s>QR«AB»"] * 2 + ["<s>«QRAB</s>»"] * 2
    assert "do not spell `text`" in chat.refusal([rows[0] | {"text": "Other words"}])


def test_segments_are_learned_as_they_are_labelled(chat):
    def row(*texts):
        return {"segments": [{"label": bool(n % 2), "text": text} for n, text in enumerate(texts)]}

    assert chat([row("Q", "A")]) == ["<s>Q«A</s>»"]
    rows = [
        row("<s>Q", "A</s>", "Q", "B</s>\n"),
        row("Q", "A", "Z") | {"text": "QAZ"},
        row("Q", " "),
        row("Q"),
    ]
    transcript = {"text": "T", "segments": [{"text": "T", "start": 0}]}
    assert chat([*rows, transcript]) == ["<s>Q«A</s>»Q«B</s>»", "<s>Q«A»Z", "<s>«T</s>»"]
    assert "segment 2 has no label" in chat.refusal([{"segments": [*row("Q")["segments"], {"text": "A"}]}])


def test_an_empty_reply_is_never_learned(chat):
    middle = [{"messages": talk("Q", empty, "Q", "B")} for empty in ("", "<|end|>")]
    middle += [with_marks(content=[], weight=1), with_marks(content=None)]
    nothing = [{"messages": talk("Q", " \n")}, {"prompt": "Q", "response": "</s>"}, {"text": " <|end|>\n"}]
    expected = [SECOND.replace(":A", ":")] * 4 + [ASKED + taught("A")]
    assert chat([*middle, {"messages": talk("Q", "A", "Q", "")}, *nothing]) == expected
    assert "an empty reply is not learned" in chat.notes and chat.plan.train.sets[0].counts.empty == 3
    assert chat(middle[:1], target_prompts="all")[0].count("»<|end|>«") == 1


def test_each_word_that_switches_a_reply_off(chat):
    learns = [
        "loss_weight",
        "loss_mask",
        "loss_scale",
        "trainable",
        "train_on_turn",
        "lossWeight",
        "has_loss",
    ]
    skips = ["masked", "is_masked", "ignore", "no_loss"]
    for is_learned in (False, True):
        rows = [with_marks(**{name: float(is_learned)}) for name in learns]
        rows += [with_marks(**{name: not is_learned}) for name in skips]
        rows.append(with_marks(content=[{"type": "text", "text": "A", "train": is_learned}]))
        rows.append(with_marks(weight=int(is_learned), train=True))
        rows.append(with_marks() | {"loss_mask": [0, int(is_learned), 0, 1]})
        rows.append(with_marks() | {"loss_mask": [None, str(int(is_learned)), None, None]})
        rows.append(with_marks() | {"weights": f"[{is_learned:d}, 1]"})
        assert chat(rows) == [BOTH if is_learned else SECOND] * len(rows)
        assert not chat.notes


def test_a_row_that_is_switched_off_is_left_out(chat):
    marks = [{"weight": 0}, {"train": "FALSE"}, {"skip": True}, {"weight": 1}, {"masked": True}]
    assert chat([{"text": str(n)} | mark for n, mark in enumerate(marks)]) == ["<s>«3</s>»", "<s>«4</s>»"]
    assert "its `weight` switches off" in chat.notes and "`masked` is not used" in chat.notes


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (with_marks(mask=True), "a reply's `mask`"),
        (with_marks(train_detail=[{"begin_offset": 0, "train": False}]), "a reply's `train_detail`"),
        (with_marks(metadata={"weight": 0}), "a reply's `metadata`"),
        (with_marks(loss_weight=0.5), "`loss_weight` is '0.5'"),
        (with_marks(content=[{"text": "A", "weight": 0}, {"text": "B"}]), "only some parts"),
        (with_marks() | {"mask": [1, 0]}, "the column `mask`"),
        (with_marks() | {"loss_mask": [1, 0, 1]}, "the column `loss_mask`"),
        ({"input_ids": [5, 6, 7], "seq_lengths": [1, 1]}, "does not divide"),
        ({"input_ids": [5, 6, 7], "cu_seqlens": [0, 2, 9]}, "does not divide"),
        ({"input_ids": [5, 6, 7], "loss_weights": [0, 0.5, 1]}, "other numbers than 0 and 1"),
        ({"input_ids": [5, 6, 7], "loss_mask": [None, 0, 1]}, "other numbers than 0 and 1"),
        ({"input_ids": [5, 6, 7], "completion_mask": ["0", "0", "1"]}, "other numbers than 0 and 1"),
        ({"input_ids": [5, 6, 7], "seq_lengths": ["2", "1"]}, "`seq_lengths` holds something"),
        ({"input_ids": [5, 6, 7], "prompt_mask": [1, 1, 0]}, "the column `prompt_mask`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mark_that_cannot_be_honoured_is_refused(chat, row, words):
    assert words in chat.refusal([row])


@pytest.mark.parametrize("seed", range(30))
def test_a_packed_row_gives_back_its_examples_however_it_is_marked(seed):
    random = np.random.RandomState(seed)
    lengths = random.randint(2, 9, random.randint(1, 5)).tolist()
    left, right = [(0, 0), (0, 3), (2, 0)][seed % 3]
    ids, ends = random.randint(2, 99, sum(lengths)).tolist(), np.cumsum(lengths).tolist()
    learned = [x for n in lengths for x in [*random.randint(2, size=n - 1).tolist(), 1]]
    owners = np.repeat(range(len(lengths)), lengths)
    expected = [(ids[a:b], learned[a:b]) for a, b in itertools.pairwise([0, *ends])]

    def padded(values, filler=0):
        return [filler] * left + list(map(int, values)) + [filler] * right

    for marks in (
        {"attention_mask": padded(owners + 1)},
        {"position_ids": padded([n for length in lengths for n in range(length)])},
        {"seq_lengths": lengths},
        {"attention_mask_in_length": [*lengths, 0, 0]},
        {"cu_seqlens": [0, *ends]},
        {"sequence_id": padded(owners, -1)},
        {"segment_ids": padded(owners + 1), "seq_lens": str(lengths)},
    ):
        row = {
            "input_ids": padded(ids),
            "attention_mask": padded([1] * len(ids)),
            "loss_mask": padded(learned),
        }
        row |= marks | {"length": len(ids)}
        examples = read_tokens(row, RowNotes()).examples()
        assert [(x, targets.tolist()) for x, targets in examples] == expected, marks
        assert list(row) == ["length"]


def test_a_packed_row_stays_one_row_whose_examples_are_kept_apart(chat, work):
    def positions():
        feed = chat.plan.train
        return [
            feed.collate([row]).get("position_ids", np.zeros((1, 0)))[0].tolist() for row in range(len(feed))
        ]

    ids = chat([{"text": "T"}]) and chat.plan.tokenizer.encode("AB</s><s>C</s><s></s>")
    rows, whole = [{"input_ids": ids, "seq_start_id": [0, 4, 7]}] * 2, [0, 1, 2, 3, 0, 1, 2, 0, 1]
    assert chat(rows) == ["<s>«AB</s>»", "<s>«C</s>»", "<s>«</s>»"] * 2
    assert positions() == [whole] * 2
    assert chat(rows[:1], "max_seq_len=6") and positions() == [whole[:4], whole[4:]]
    assert chat(rows, packing_ratio="auto") and list(map(len, positions())) == [18]
    assert chat(rows, "objective.name=medusa") and positions() == [[]] * 6
    work.write("other.jsonl", [{"text": "T"}] * 3)
    assert chat("null", mix="[{hf_name: rows.jsonl, weight: 1}, {hf_name: other.jsonl, weight: 1}]")
    assert positions() == [whole] * 3 + [[0, 1, 2]] * 3


def test_a_packed_row_trains_as_its_examples_do(work, trainer, llama):
    examples = [[0, 40, 41, 42, 1], [0, 50, 1], [0, 60, 61, 1]]
    packed = [{"input_ids": [*itertools.chain(*examples)], "attention_mask": [1] * 5 + [2] * 3 + [3] * 4}]
    runs = [
        work.train(
            *pretrained(llama),
            data(work.write("a.jsonl", rows)),
            f"global_train_batch_size={len(rows)}",
            f"trainer={trainer}",
            "callbacks.hf_checkpointer=false",
        )
        for rows in (packed, [{"input_ids": ids} for ids in examples])
    ]
    for name in ("loss", "grad_norm"):
        assert column(runs[0], name) == pytest.approx(column(runs[1], name), rel=1e-4)


def test_a_pair_is_scored_from_the_reply_in_which_its_sides_part(chat):
    good, bad = talk(*"QAQBQC"), talk(*"QAQXQC")
    bad[1] = bad[1] | {"id": "another copy"}
    rows = [
        {"chosen": good, "rejected": bad},
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": good[:3], "chosen": good[3:], "rejected": bad[3:]},
    ]
    chosen = SECOND + ASKED + taught("C")
    assert chat(rows, DPO) == [chosen, chosen.replace("«B", "«X")] * 3
    assert chat([{"chosen": good[:4], "rejected": good}], DPO) == [SECOND, chosen]
    judged = {"prompt": good[:3], "completion": good[3:], "label": True}
    assert chat([judged], "objective.name=kto") == [chosen]


def test_a_pair_of_whole_texts_is_scored_from_the_word_in_which_they_part(chat):
    sides = [("yes", "no"), ("the cat", "the car"), ("yes", "yes sir"), ("same", "same")]
    rows = [{"chosen": f"H: hi\nA: {good}", "rejected": f"H: hi\nA: {bad}"} for good, bad in sides]
    scored = ["« yes", "« no", " the« cat", " the« car", "« yes", "« yes sir"]
    assert chat(rows, DPO) == [f"<s>H: hi\nA:{text}</s>»" for text in scored]
    assert "lacks prompt" in chat.refusal([{"query": "Q", "chosen": "Yes", "rejected": "No"}], DPO)


def test_a_pair_stays_two_sequences_under_a_template_that_rewrites_history(chat):
    row = {"chosen": talk(*"QAQC"), "rejected": talk(*"QBQC")}
    found = chat([row], DPO, template=FAMILIES["qwen3"])
    assert found == [ASKED + taught(f"<think></think>{answer}") for answer in "AB"]
    assert "later replies of an answer are not scored" in chat.notes


def test_pairs_that_teach_nothing_are_dropped_and_counted(chat, work):
    answers = [("A", "B"), ("A", "A"), ("A", "A</s>"), ("0123456x", "0123456y")]
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    rows.append({"chosen": talk("Q", "", "Q", "C"), "rejected": talk(*"QBQC")})
    assert chat(rows, DPO, "max_seq_len=9") == ["<s>Q«A</s>»", "<s>Q«B</s>»"]
    assert (
        work.command(
            "check",
            "smoke.yaml",
            "trainer=lightning",
            "eval_loader=null",
            *chat.arguments(rows, DPO, "max_seq_len=9"),
        )
        == 0
    )
    assert "5 rows, 0 truncated, 4 dropped" in work.out and "3 with equal answers" in work.out
    assert "equal within `max_seq_len` teaches nothing, so it is dropped (line 4)" in work.out
    assert "1 have equal answers" in chat.refusal(rows[1:2], "objective.name=simpo")
