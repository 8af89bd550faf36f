import gzip
import json
from collections import Counter

import numpy as np
import pytest

from liger_lightning.recipe.data.files import json_rows
from liger_lightning.recipe.data.packing import pack
from liger_lightning.recipe.run.training_run import TrainingRun
from tests.recipe.support import column, data, shared

DATASET = "train_loader.dataset"
ROWS = [{"prompt": "007", "response": "NA"}, {"prompt": 'é, "b"\nc', "response": "1.50"}]
READ = [("<s>007NA</s>", "NA</s>"), ('<s>é, "b"\nc1.50</s>', "1.50</s>")]
CSV = 'prompt,response\n007,NA\n"é, ""b""\nc",1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TALK = [("system", "S"), ("user", "U1"), ("assistant", "A1"), ("user", "U2"), ("assistant", "A2")]
MESSAGES = [{"role": role, "content": content} for role, content in TALK]
RENDERED = "<s>system\nS</s>\nuser\nU1</s>\nassistant\nA1</s>\nuser\nU2</s>\nassistant\nA2</s>\n"
SAVED = {
    "clean.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": 'sep=;\nprompt;response\n007;NA\n"é, ""b""\nc";1.50\n',
    "tabs.TSV": 'prompt\tresponse\n007\tNA\n"é, ""b""\nc"\t1.50',
    "title.csv": "Text\nExported on Monday, by me\n,\n" + CSV,
    "blank.csv": CSV.replace("NA\n", "NA\n\n,\n \n") + "\n\n",
    "case.csv": CSV.replace("prompt,response", " Prompt ,RESPONSE"),
    "extra-columns.csv": ',response,prompt,\n1,NA,007,\n2,1.50,"é, ""b""\nc",\n',
    "dated.csv": "Exported,2024-01-15\n" + CSV,
    "author.csv": "Author,A model\n\n" + CSV,
    "utf32.jsonl": JSONL.encode("utf-32"),
    "nan-and-comma.json": "[" + JSONL.replace("}\n", ', "score": NaN},\n') + "]",
    "utf16.csv": CSV.encode("utf-16"),
    "clean.jsonl": JSONL,
    "bom-crlf-blank.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "number.jsonl": JSONL.replace('"1.50"', "1.50").replace('"prompt"', '"Prompt"'),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_as_clean_ones(work, name):
    assert work.examples(data(work.write(name, SAVED[name]))) == READ


def test_json_is_read_across_buffer_seams(work, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 90)
    assert work.examples(data(work.write("long.json", json.dumps(ROWS * 20, indent=1)))) == READ * 20
    assert "line 41:" in work.refusal(data(work.write("long.jsonl", JSONL * 20 + "{oops}\n")))


@pytest.mark.parametrize("limit", [90, 91, 97, 10_000])
def test_a_document_reads_alike_whether_or_not_it_is_larger_than_a_row_may_be(work, monkeypatch, limit):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", limit)
    document = {"tags": ["a", "b"], "is_new": True, "data": ROWS * 9, "notes": {"by": None}, "old": []}
    for indent in (None, 1):
        plan = work.plan(data(work.write("all.json", json.dumps(document, indent=indent))))
        assert work.examples(data("all.json")) == READ * 9
        assert [note.split("`")[1] for note in plan.train.sets[0].notes][:4] == [
            "tags",
            "is_new",
            "notes",
            "old",
        ]
    both = data(work.write("both.json", json.dumps({"train": ROWS * 9, "test": ROWS[:1]})))
    assert "both `train` and `test` hold rows" in work.refusal(both)
    assert work.examples(both, f"{DATASET}.hf_kwargs.field=test") == READ[:1]
    assert "one of: train, test" in work.refusal(both, f"{DATASET}.hf_kwargs.field=dev")
    for end in (-1, -2, -20):
        assert "cut.json, line 1" in work.refusal(
            data(work.write("cut.json", json.dumps({"data": ROWS * 9})[:end]))
        )


def test_a_huge_row_is_not_taken_for_a_document(work, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 90)
    for row in ({"messages": MESSAGES * 3}, {"sources": [{"text": "T"}] * 20} | ROWS[0]):
        assert "over 8 MiB" in work.refusal(data(work.write("row.jsonl", [row])))


def test_parquet_and_saved_datasets(work):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(ROWS)
    rows.to_parquet("rows.parquet")
    datasets.DatasetDict({"train": rows.select([0]), "test": rows}).save_to_disk("saved")
    assert work.examples(data("rows.parquet")) == READ
    assert work.examples(data("saved"), f"{DATASET}.split=test") == READ


def test_a_hub_name_goes_to_datasets_with_its_split_and_options(work, monkeypatch):
    datasets, calls = pytest.importorskip("datasets"), []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or datasets.Dataset.from_list(ROWS)
    )
    assert work.examples(data("some/set"), f"{DATASET}.split=test", f"{DATASET}.hf_kwargs.name=main") == READ
    assert calls == [(("some/set",), {"split": "test", "name": "main"})]


def test_a_folder_is_read_by_split(work):
    work.write("set/train-0.jsonl", ROWS[:1])
    work.write("set/dev.jsonl", ROWS[1:])
    builder = [data("json"), f"{DATASET}.hf_kwargs.data_dir=set"]
    assert work.examples(data("set")) == READ[:1]
    assert work.examples(*builder, f"{DATASET}.split=validation") == READ[1:]
    assert "no data file for the split `test`" in work.refusal(*builder, f"{DATASET}.split=test")
    assert work.examples(data("json"), f"{DATASET}.hf_kwargs.data_files={{train: set/d*.jsonl}}") == READ[1:]


@pytest.mark.parametrize(
    ("row", "text", "supervised"),
    [
        ({"prompt": "Q", "completion": "A"}, "<s>QA</s>", "A</s>"),
        ({"question": "<s>Q", "answer": "A</s>"}, "<s>QA</s>", "A</s>"),
        (
            {"instruction": "Q", "input": "", "output": "A", "text": "T"},
            "<s>### Instruction:\nQ\n\n### Response:\nA</s>",
            "A</s>",
        ),
        (
            {"instruction": "Q", "context": "C", "response": "A"},
            "<s>### Instruction:\nQ\n\n### Input:\nC\n\n### Response:\nA</s>",
            "A</s>",
        ),
        ({"text": "Some words"}, "<s>Some words</s>", "Some words</s>"),
        ({"messages": MESSAGES}, RENDERED, "A1</s>A2</s>"),
        ({"messages": [*MESSAGES, MESSAGES[1]]}, RENDERED, "A1</s>A2</s>"),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, RENDERED, "A2</s>"),
        (
            {
                "conversations": [
                    {"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": v} for r, v in TALK
                ]
            },
            RENDERED,
            "A1</s>A2</s>",
        ),
    ],
)
def test_each_layout(work, row, text, supervised):
    assert work.examples(data(work.write("row.jsonl", [row]))) == [(text, supervised)]


def test_which_turns_are_supervised(work):
    rows = data(work.write("talk.jsonl", [{"messages": MESSAGES}]))
    last, prompts = f"{DATASET}.target_responses=last", f"{DATASET}.target_prompts=all"
    assert work.examples(rows, last)[0][1] == "A2</s>"
    assert work.examples(rows, prompts)[0][1] == RENDERED[3:]
    assert work.examples(rows, prompts, last)[0][1] == RENDERED[3:].replace("A1</s>", "")
    pair = data(work.write("pair.jsonl", ROWS[:1]))
    assert work.examples(pair, f"{DATASET}.chat_template=true") == [
        ("<s>user\n007</s>\nassistant\nNA</s>\n", "NA</s>")
    ]


def test_a_template_without_an_end_token_gets_one(work):
    template = "tokenizer.kwargs.chat_template='{% for m in messages %}{{ m.content }}{% endfor %}'"
    rows = data(work.write("talk.jsonl", [{"messages": MESSAGES}]))
    assert work.examples(rows, template) == [("SU1A1</s>", "A1</s>"), ("SU1A1U2A2</s>", "A2</s>")]


def test_columns_text_files_and_encodings(work):
    table = data(work.write("own.csv", "My title\nFrage;Antwort\né;b\n".encode("cp1252")))
    settings = [
        f"{DATASET}.columns={{prompt: frage, response: Antwort}}",
        f"{DATASET}.hf_kwargs.encoding=cp1252",
    ]
    assert work.examples(table, *settings) == [("<s>éb</s>", "b</s>")]
    assert [text for text, _ in work.examples(data(work.write("a.txt", "a\r\n\r\nb")))] == [
        "<s>a</s>",
        "<s>b</s>",
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "a", "resp', "line 4: the row is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a"}', "line 3: the row has the columns prompt"),
        ("a.jsonl", JSONL + '{"prompt": "a", "response": null}', "line 3: `response` is null"),
        ("a.jsonl", JSONL + '"words"', "line 3: the row is not an object"),
        ("a.jsonl", '{"prompt": "a", "response": "\\ud83d"}', "line 1: `response` holds half"),
        ("a.jsonl", '{"prompt": "a", "response": "b", "response": "c"}', "line 1: a key appears twice"),
        ("a.jsonl", '{"prompt": "a", "response": "b", "completion": "c"}', "line 1: the row can be read as"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "b"}]}', "line 1: turn 1 has the role `bot`"),
        ("a.jsonl", "```json\n" + JSONL, "line 1, column 1, where it has '```json'"),
        ("a.jsonl", "", "nothing to train on"),
        ("a.json", json.dumps(ROWS, indent=1)[:-1], "no closing `]`"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", CSV + "a\n", "line 5: 1 cells"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: a quote is not closed"),
        ("a.csv", CSV.encode("cp1252"), "line 3: the text is not UTF-8"),
        ("a.csv", "prompt,response,response\na,b,c\n", "line 1: two columns"),
        ("a.csv", "x,y\na,b\n", "line 2: the row has the columns x, y"),
        ("a.parquet", "words", "not a Parquet file"),
        ("a.xlsx", "words", "not supported"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_line(work, name, content, expected):
    message = work.refusal(data(work.write(name, content)))
    assert name in message and expected in message
    assert not list((work.path / "cache").rglob("*.partial"))


@pytest.mark.parametrize(
    "table",
    [
        "Ask,Reply\nName a greeting,Hello\nquestion,answer\nName a colour,Red\n",
        "Ask;Reply\n\nName a greeting;Hello\n\nquestion;answer\nName a colour;Red\n",
        "Ask,Reply\nWhat is this?,text\nName a colour,Red\n",
        'Id,Ask,Reply\n1,Write a header,"Here:\nprompt,response\na,b"\n',
        "2+2?,4\n3+3?,6\nquestion,answer\n4+4?,8\n",
        "Sentence\nOne\ntext\nTwo\n",
        "text\nOne\nquestion,answer\nTwo,Three\n",
    ],
    ids=range(7),
)
def test_a_header_is_never_taken_from_among_the_rows(work, table):
    assert "the header could be line 1" in work.refusal(data(work.write("a.csv", table)))


def test_a_header_that_is_named_keeps_every_row(work):
    table = data(work.write("a.csv", "Ask,Reply\na,b\nquestion,answer\nc,d\n"))
    named = work.examples(table, f"{DATASET}.columns={{prompt: ask, response: reply}}")
    assert [learned for _, learned in named] == ["b</s>", "answer</s>", "d</s>"]
    assert work.examples(table, f"{DATASET}.hf_kwargs.skiprows=2") == [("<s>cd</s>", "d</s>")]


@pytest.mark.parametrize(("name", "head"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")])
def test_a_huge_row_is_refused(work, name, head):
    assert "over 8 MiB" in work.refusal(data(work.write(name, head + "x" * (20 << 20))))


def test_the_tokens_that_end_replies_are_known(work):
    rows = data(work.write("talk.jsonl", [{"messages": MESSAGES}]))
    template = "tokenizer.kwargs.chat_template='{% for m in messages %}{{ m.content }}<s>{% endfor %}'"
    assert work.plan(rows).train.reply_ends == [1]
    assert work.plan(rows, template).train.reply_ends == [0]


def test_a_preprocessing_function_may_drop_rows_and_its_errors_name_the_line(work):
    work.write("own_preprocessing.py", "def keep(row): return {'text': 'x' * row['n']} if row['n'] else None")
    function = f"{DATASET}.preprocessing_fn=own_preprocessing:keep"
    assert work.examples(data(work.write("a.jsonl", [{"n": 0}, {"n": 2}])), function) == [
        ("<s>xx</s>", "xx</s>")
    ]
    assert "line 2: `preprocessing_fn` raised KeyError" in work.refusal(
        data(work.write("b.jsonl", [{"n": 1}, {}])), function
    )


def test_sets_are_mixed_by_weight_and_none_loses_a_row(work):
    work.write("big.jsonl", [{"text": f"big {n}"} for n in range(12)])
    work.write("small.csv", "text\nsmall 0\nsmall 1\n")
    mix = f"{DATASET}.mix=[{{hf_name: big.jsonl, weight: 2}}, {{hf_name: small.csv, weight: 1}}]"
    seen = Counter(text for _, text in work.examples(data("null"), mix))
    assert seen == {f"big {n}</s>": 1 for n in range(12)} | {f"small {n}</s>": 3 for n in range(2)}


def test_a_packed_run_sees_each_example_once_an_epoch_and_ends_its_schedule(work, trainer, monkeypatch):
    seen, loss = Counter(), TrainingRun.loss

    def record(run, batch, training):
        if batch["supervised"].sum():
            seen.update(map(tuple, batch["input_ids"][batch["attention_mask"].bool()].view(-1, 8).tolist()))
        return loss(run, batch, training)

    monkeypatch.setattr(TrainingRun, "loss", record)
    rows = work.write("eights.jsonl", [{"prompt": f"{n:03}", "response": "xxx"} for n in range(100)])
    run = work.train(
        data(rows),
        f"{DATASET}.packing_ratio=auto",
        "max_seq_len=64",
        "global_train_batch_size=4",
        "device_train_microbatch_size=2",
        "max_duration=2ep",
        "scheduler={name: linear_decay_with_warmup, alpha_f: 0}",
        f"trainer={trainer}",
    )
    assert "Steps: 8 (4 an epoch)" in work.out
    assert len(seen) == 100 and set(seen.values()) == {2}
    assert column(run, "learning_rate") == pytest.approx([5e-3 * left / 8 for left in range(8, 0, -1)])


def test_epochs_are_shuffled_differently_and_repeatably(work):
    feed, again, other = (work.plan(f"seed={seed}").train for seed in (1, 1, 2))
    first, second = feed.rows(1, 64).tolist(), feed.rows(2, 64).tolist()
    assert first != second and sorted(first) == sorted(second) == list(range(64))
    assert again.rows(2, 64).tolist() == second != other.rows(2, 64).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_examples_whole_and_rows_within_capacity(seed):
    random = np.random.RandomState(seed)
    capacity = random.randint(2, 300)
    lengths = random.randint(2, capacity // random.randint(1, 9) + 3, random.randint(1, 400)).clip(
        max=capacity
    )
    for ratio in ("auto", 1.5, 4.0, 1000.0):
        loads = np.bincount(pack(lengths, capacity, ratio), lengths)
        assert loads.sum() == lengths.sum() and 0 < loads.min() <= loads.max() <= capacity


def test_a_numeric_ratio_is_the_mean_number_of_examples_in_a_row():
    assert np.bincount(pack(np.full(100, 8), 64, 4.0)).tolist() == [4] * 25


def test_gsm8k_packs_with_under_two_percent_waste(work):
    rows = data(shared("data/gsm8k/test.jsonl"))
    feed = work.plan(rows, "max_seq_len=2048", f"{DATASET}.packing_ratio=auto").train
    assert len(feed.lengths) == 1319
    assert feed.lengths.sum() / (len(feed) * 2048) > 0.98


@pytest.mark.parametrize(
    ("row", "differs"),
    [
        ({"text": "T", "id": 7}, False),
        ({"instruction": "Q", "input": "", "output": "A"}, False),
        ({"text": "T", "prompt": "", "response": ""}, True),
        ({"instruction": "Q", "input": 0, "output": "A"}, True),
        ({"context": "C", "question": "Q", "answer": "A"}, True),
    ],
)
def test_sets_that_version_1_read_otherwise_are_known_so_that_their_runs_resume(work, row, differs):
    assert work.plan(data(work.write("rows.jsonl", [row]))).train.sets[0].corrected == differs
