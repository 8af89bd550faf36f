"""Every part of a row is used, or named as unused, or refused."""

import csv
import json

import pytest

from tests.recipe.data.templates import FAMILIES, PLAIN, WITHOUT_TOOLS, calling, said, talk, taught

TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
LISTED = f"[{json.dumps(TOOL)}]"
ARGUMENTS = {"port": "Oban", "hours": 1.5}
CALLED = f"tide{json.dumps(ARGUMENTS)}"


ASKED = said("user", "Q")
TOOL_TALK = LISTED + ASKED + taught(CALLED) + said("tool", '{"metres": 3}') + taught("A")
WITH_HISTORY = said("system", "S") + said("user", "H") + taught("I") + ASKED + taught("A")
ENDING = [{"role": "tool", "content": {"metres": 3}}, {"role": "assistant", "content": "A"}]
SHARED = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
LAYOUTS = {
    "openai": (
        {
            "tools": [{"type": "function", "function": TOOL}],
            "messages": [*talk("Q"), calling(ARGUMENTS), *ENDING],
        },
        TOOL_TALK,
    ),
    "arguments-as-text": (
        {"tools": LISTED, "messages": [*talk("Q"), calling(json.dumps(ARGUMENTS)), *ENDING]},
        TOOL_TALK,
    ),
    "older-openai": (
        {
            "functions": [TOOL],
            "messages": [
                *talk("Q"),
                {"role": "assistant", "function_call": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}},
                {"role": "function", "content": '{"metres": 3}'},
                ENDING[1],
            ],
        },
        TOOL_TALK,
    ),
    "sharegpt-tools": (
        {
            "tools": LISTED,
            "conversations": [
                SHARED[0],
                {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": ARGUMENTS})},
                {"from": "observation", "value": '{"metres": 3}'},
                SHARED[1],
            ],
        },
        TOOL_TALK,
    ),
    "null-and-decimal-arguments": (
        {"messages": [*talk("Q"), calling({"a": None, "b": 2.0, "c": "007"})]},
        ASKED + taught('tide{"a": null, "b": 2.0, "c": "007"}'),
    ),
    "parts-and-developer": (
        {
            "messages": [
                {"role": "developer", "content": "S"},
                *talk([{"type": "input_text", "text": "Q"}], ["A", {"type": "text", "text": "B"}]),
            ]
        },
        said("system", "S") + ASKED + taught("AB"),
    ),
    "alpaca-history": (
        {"system": "S", "history": [["H", "I"]], "instruction": "Q", "input": "", "output": "A"},
        WITH_HISTORY,
    ),
    "sharegpt-history": ({"system": "S", "history": '[["H", "I"]]', "conversations": SHARED}, WITH_HISTORY),
    "openai-history": (
        {"system_prompt": "S", "history": talk("H", "I"), "messages": talk("Q", "A")},
        WITH_HISTORY,
    ),
    "context": ({"context": "C", "question": "Q", "answer": "A"}, said("user", "C\n\nQ") + taught("A")),
    "context-of-messages": (
        {"context": ["C", "D"], "messages": talk("Q", "A")},
        said("user", "C\n\nD\n\nQ") + taught("A"),
    ),
    "input-zero": (
        {"instruction": "Q", "input": 0, "context": "C", "output": 1},
        said("user", "Q\n\n0\n\nC") + taught("1"),
    ),
}


def test_each_layout_in_full(chat):
    rows, expected = zip(*LAYOUTS.values(), strict=True)
    assert chat(list(rows), chat_template=True, target_responses="all") == list(expected)
    assert "not used" not in chat.notes and "leaves out" not in chat.notes


def test_a_chat_template_that_goes_unused_is_named(chat):
    for row, keys, is_named in (
        ({"prompt": "Q", "response": "A"}, {}, True),
        ({"prompt": "Q", "response": "A"}, {"chat_template": "true"}, False),
        ({"text": "A"}, {}, False),
    ):
        chat([row], **keys)
        assert ("the chat template is not used" in chat.notes) == is_named


def test_columns_beside_a_prompt_that_no_template_writes(chat):
    rows = [
        {"system": "S", "instruction": "Q", "input": 0, "output": "A", "history": [["H", "I"]]},
        {"context": "C", "question": "Q", "answer": "A", "id": 7},
        {"context": "C", "prompt": "C? Q", "response": "A"},
    ]
    assert chat(rows) == [
        "<s>S\n\n### Instruction:\nQ\n\n### Input:\n0\n\n### Response:\n«A</s>»",
        "<s>C\n\nQ«A</s>»",
        "<s>C? Q«A</s>»",
    ]
    for note in (
        "`history` is not used without `chat_template: true`",
        "`id` is not used",
        "llm-foundry's Alpaca",
    ):
        assert note in chat.notes


def weighted(*weights):
    messages = talk(*"QAQBQC")
    for message, weight in zip(messages[1::2], weights, strict=True):
        message["weight"] = weight
    return {"messages": messages}


@pytest.mark.parametrize(
    ("targets", "learned"), [("all", ["AC", "BC", "AB", "ABC"]), ("last", ["C", "C", "A", "AC"])]
)
def test_a_turns_weight_decides_where_it_has_one(chat, targets, learned):
    rows = [
        weighted(None, 0, None),
        weighted(False, None, 1.0),
        weighted(1, None, "0"),
        weighted(1, None, None),
    ]
    texts = chat([*rows, weighted(0, 0, 0)], target_responses=targets)
    assert ["".join(part[0] for part in text.split("«")[1:]) for text in texts] == learned
    assert chat.plan.train.sets[0].counts.empty == 1


@pytest.mark.parametrize(("targets", "is_named"), [("all", True), ("last", False)])
def test_a_reply_with_no_prompt_is_named_where_it_was_to_be_learned(chat, targets, is_named):
    rows = [{"messages": [{"role": "assistant", "content": "Hi"}, *talk("Q", "A")]}]
    assert chat(rows, target_responses=targets) == [said("assistant", "Hi") + ASKED + taught("A")]
    assert ("opens a conversation" in chat.notes) == is_named


def test_a_conversation_marked_undesirable_is_not_learned(chat):
    rows = [{"messages": talk("Q", "A"), "label": True}, {"messages": talk("Q", "B"), "label": False}]
    assert chat(rows) == [ASKED + taught("A")]
    assert "`label` is false" in chat.notes
    assert chat(rows, "objective.name=kto") == [ASKED + taught("A"), ASKED + taught("B")]
    assert chat.plan.train.sets[0].desirable.tolist() == [True, False]


def test_a_reply_marked_undesirable_is_not_learned(chat):
    messages = talk("Q", "A", "Q", "B")
    messages[1]["label"], messages[3]["label"] = False, True
    assert chat([{"messages": messages}], target_responses="all") == [
        ASKED + said("assistant", "A") + ASKED + taught("B")
    ]


def test_a_built_in_tool_is_written_or_refused(chat):
    rows = [{"messages": talk("Q", "A"), "tools": [{"type": "web_search"}]}]
    assert chat(rows, template=PLAIN.replace("t.function | tojson", "t.type"))[0].startswith("[web_search]")
    assert "`tools` that are no function" in chat.refusal(rows, template=WITHOUT_TOOLS)


def test_what_is_not_used_is_named_with_its_first_row(chat, work):
    named = [talk("Q")[0] | {"name": "N"}, *talk("", "A", "Thanks")[1:]]
    rows = [
        {"messages": talk("Q", "A")},
        {"messages": named, "source": "web"},
        {"text": "T", "source": "web"},
    ]
    arguments = chat.arguments(rows, "eval_loader=null", chat_template_kwargs="{colour: red}")
    assert work.command("check", "smoke.yaml", "trainer=lightning", *arguments) == 0
    for expected in (
        "the column `source` is not used (2 rows, from line 2)",
        "turns after the last reply are not used (line 2)",
        "leaves out a turn's `name` (line 2)",
        "does not read `chat_template_kwargs.colour` (2 rows, from line 1)",
        "no conversation does not go through the chat template (line 3)",
    ):
        assert expected in work.out


def test_the_parts_of_tools_calls_and_content_that_a_template_skips_are_named(chat):
    call = calling(ARGUMENTS)
    call["tool_calls"][0]["function"]["remarks"] = "checked"
    rows = [
        {"messages": [*talk("Q"), calling(ARGUMENTS)], "tools": [{"name": "tide"}]},
        {"messages": [*talk("Q"), call], "tools": [TOOL | {"description": "The tide"}]},
        {"messages": talk("Q", [{"type": "text", "text": "A", "tone": "dry"}])},
    ]
    by_name = PLAIN.replace("t.function | tojson", "t.function.name")
    assert chat(rows, template=by_name)[1] == "[tide]" + ASKED + taught(CALLED)
    skipped = [
        "tool's `description`",
        "tool's `parameters`",
        "tool call's `remarks`",
        "turn's `content.tone`",
    ]
    assert chat.notes.splitlines() == [f"the chat template leaves out a {part}" for part in skipped]
    chat(rows[:2], template=PLAIN.replace("c.function.arguments", "c"))
    assert not chat.notes


def test_template_options_for_a_set_and_for_a_row(chat):
    rows = [
        {"messages": talk("Q", "A")},
        {"messages": talk("Q", "A"), "chat_template_kwargs": {"enable_thinking": True}},
    ]
    assert chat(rows, template=FAMILIES["qwen3"], chat_template_kwargs="{enable_thinking: false}") == [
        ASKED + "<|go|>assistant:<think></think>«A<|end|>»",
        ASKED + taught("<think></think>A"),
    ]
    assert chat(rows[:1], chat_template_kwargs=f"{{tools: {LISTED}}}") == [LISTED + ASKED + taught("A")]


def test_a_template_named_by_its_path(chat, work):
    rows, key = [{"messages": talk("Q", "A")}], "tokenizer.kwargs.chat_template"
    work.write("saved.json", json.dumps({"chat_template": FAMILIES["glm"]}).encode("utf-16"))
    assert chat(rows, f"{key}=saved.json") == ["<|user|>Q<|bot|>«A<|user|>»"]
    assert "nowhere.jinja cannot be read" in chat.refusal(rows, f"{key}=nowhere.jinja")
    assert "not valid Jinja (line 1" in chat.refusal(rows, template=PLAIN + "{% endif %}")


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (
            {"messages": talk([{"type": "input_audio", "input_audio": {"data": "a.wav"}}], "A")},
            "part of type `input_audio`",
        ),
        ({"messages": talk("<image>", "A"), "images": ["a.png"]}, "`llama` takes only text"),
        ({"messages": talk("Q", "A"), "audio": "a.wav"}, "the row has `audio`"),
        ({"messages": [*talk("Q"), calling("{port: Oban")]}, "the arguments of tide"),
        ({"messages": talk("Q", "A"), "tools": [{"function": {}}]}, "has no `name`"),
        ({"messages": talk("Q", "A"), "history": ["H"]}, "`history` holds no turns"),
        ({"messages": talk("Q", "A"), "history": [{"user": "H"}]}, "history turn 1 has no `role`"),
        (
            {"messages": talk("Q", "A"), "chat_template_kwargs": {"chat_template": "x"}},
            "cannot set `chat_template`",
        ),
        ({"messages": [*talk("Q"), calling({"hours": float("nan")})]}, "are not JSON"),
        (weighted(1, 0.5, 1), "`weight` is '0.5'"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "2 entries for 3"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 5]}, "skip positions"),
        ({"input_ids": [5, "a"]}, "no token id"),
        ({"input_ids": [5, 9999]}, "token id 9,999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_cannot_be_used_is_refused_with_its_place(chat, row, named):
    message = chat.refusal([{"text": "T"}, row])
    assert "rows.jsonl, line 2: " in message and named in message


def test_rows_that_are_tokens_already(chat):
    ids = chat([{"text": "T"}]) and chat.plan.tokenizer.encode("QRA<|end|>")
    rows = [
        {"input_ids": ids},
        {
            "input_ids": [0, *ids],
            "labels": [0, -100, -100, -100, *ids[3:]],
            "attention_mask": [0, 1, 1, 1, 1, 1],
        },
        {"input_ids": json.dumps(ids), "completion_mask": [0, 0, 1, 1, 1]},
    ]
    assert chat(rows) == ["<s>«QRA<|end|>»", "<s>QR«A<|end|>»", "<s>Q«RA<|end|>»"]
    assert chat.plan.train.reply_ends == ids[-1:]


def test_objectives_read_rows_by_the_same_code(chat):
    bad = {"from": "gpt", "value": "B"}
    rows = [
        {"prompt": "Q", "chosen": [calling(json.dumps(ARGUMENTS))], "rejected": "B"},
        {"conversations": SHARED[:1], "chosen": [calling(ARGUMENTS)], "rejected": bad},
        {"chosen": [*talk("Q"), calling(ARGUMENTS)], "rejected": talk("Q", [{"type": "text", "text": "B"}])},
    ]
    opening = LISTED + said("system", "S") + ASKED
    rows = [row | {"tools": [TOOL], "system": "S"} for row in rows]
    assert chat(rows, "objective.name=dpo") == [opening + taught(CALLED), opening + taught("B")] * 3


def test_objectives_read_questions_and_instructions(chat):
    asked = [{"system": "S", "question": "Q"}, {"instruction": "Q", "input": "I"}]
    prompts = ["<s>S\n\nQ", "<s>### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\n"]
    pairs = [row | {"chosen": "A", "rejected": "B"} for row in asked]
    assert chat(pairs, "objective.name=dpo") == [f"{x}«{answer}</s>»" for x in prompts for answer in "AB"]
    judged = [asked[0] | {"answer": "A", "label": True}, asked[1] | {"output": "A", "label": False}]
    assert chat(judged, "objective.name=kto") == [f"{x}«A</s>»" for x in prompts]


def test_a_prompt_that_its_answers_do_not_repeat_is_named(chat):
    for prompt, is_named in (("Q", False), ("R", True)):
        chat([{"prompt": prompt, "chosen": talk("Q", "A"), "rejected": talk("Q", "B")}], "objective.name=dpo")
        assert ("`prompt` is not used" in chat.notes) == is_named


OTHER = {"name": "moon", "parameters": {"type": "object", "properties": {"day": {"type": "string"}}}}
# Their keys and types differ, so that Arrow adds nulls, and makes decimals and timestamps.
UNALIKE = [
    {"messages": [*talk("Q"), calling(ARGUMENTS)], "tools": [TOOL]},
    {
        "messages": [*talk("Q"), calling({"hours": 2, "day": "2024-01-15"}, "moon")],
        "tools": [OTHER],
        "system": "S",
    },
    {"messages": [*talk("Q", "A", "R"), {"role": "assistant", "content": "B", "weight": 0}]},
    {"prompt": "Q", "response": "it's 1.50"},
]


def test_the_same_rows_give_the_same_tokens_from_every_format(chat, work):
    datasets = pytest.importorskip("datasets")
    import pyarrow.json
    import pyarrow.parquet

    expected = chat(UNALIKE, target_responses="all")
    assert expected[1].endswith(taught('moon{"hours": 2, "day": "2024-01-15"}'))
    table = pyarrow.json.read_json(work.path / "rows.jsonl")
    assert "timestamp" in str(table.schema) and "hours: double" in str(table.schema)
    pyarrow.parquet.write_table(table, "rows.parquet")
    datasets.Dataset(table).save_to_disk("saved")
    work.write("rows.json", json.dumps(UNALIKE, indent=1))
    columns = ["messages", "tools", "system", "prompt", "response"]
    for name, spell in (("json.csv", json.dumps), ("pandas.csv", repr)):
        with open(name, "w", newline="") as file:
            cells = [
                [spell(x) if isinstance(x, list) else x for x in map(row.get, columns)] for row in UNALIKE
            ]
            csv.writer(file).writerows([columns, *cells])
    for name in ("rows.json", "rows.parquet", "saved", "json.csv", "pandas.csv"):
        assert chat(name, target_responses="all") == expected, name
        # The last row is a prompt and a response.
        assert chat.notes == "the chat template is not used; for a chat model, set `chat_template: true`"

    # What a table adds stays in the files that it is exported to.
    rows = [UNALIKE[0], {"messages": [*talk("Q"), calling({"day": "Monday"}, "moon")], "tools": [OTHER]}]
    exported = datasets.Dataset(pyarrow.Table.from_pylist(rows))
    exported.to_json("exported.jsonl")
    exported.to_csv("exported.csv")
    # Newer `datasets` keeps unlike objects as JSON text, in Arrow and in what it exports.
    datasets.load_dataset("json", data_files=str(work.write("a.jsonl", rows)), cache_dir="sets")[
        "train"
    ].to_csv("loaded.csv")
    assert chat("loaded.csv") == chat("exported.jsonl") == chat("exported.csv") == chat(rows)
