"""Under any chat template, the model learns what it will be asked for, after what it will be given."""

import functools
import importlib.util
import random
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from liger_lightning.recipe.config.data import Dataset
from liger_lightning.recipe.data.chat.conversation import conversation_of
from liger_lightning.recipe.data.chat.encoder import ConversationEncoder
from liger_lightning.recipe.data.notes import RowNotes
from liger_lightning.recipe.data.text_tokenizer import TextTokenizer
from liger_lightning.recipe.errors import RecipeError
from tests.recipe.data.templates import (
    FAMILIES,
    MARKED,
    PLAIN,
    WITHOUT_TOOLS,
    calling,
    chat_tokenizer,
    marked,
    talk,
)
from tests.recipe.support import data

TWO = talk("Q", "a", "R", "end")
SYSTEM = {"role": "system", "content": "S"}
RESULT = {"role": "tool", "content": "9"}
TOOL = {"type": "function", "function": {"name": "tide"}}
shared_tokenizer = functools.cache(chat_tokenizer)


def encode(words, messages, columns=(), options=None, **keys):
    notes, dataset = RowNotes(), Dataset(**{"max_seq_len": 10**6, "target_responses": "all"} | keys)
    encoder = ConversationEncoder(TextTokenizer(words), dataset, options or {}, notes)
    return encoder.encode(conversation_of(messages, dict(columns), notes)), encoder, "\n".join(notes.seen)


def examples(template, *arguments, **keys):
    words = shared_tokenizer(template)
    return [marked(words, *example) for example in encode(words, *arguments, **keys)[0]]


# Worked out on paper. The replies' texts occur in the templates' own words too.
EXPECTED = {
    "qwen2.5": [
        "<|go|>system:S<|end|>\n<|go|>user:Q<|end|>\n<|go|>assistant:«a<|end|>»\n"
        "<|go|>user:R<|end|>\n<|go|>assistant:«end<|end|>»\n"
    ],
    "llama3": [
        "<s><|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:«a<|end|>»"
        "<|go|>user:R<|end|><|go|>assistant:«end<|end|>»"
    ],
    "gemma": ["<|go|>user:SQ<|end|><|go|>model:«a<|end|>»<|go|>user:R<|end|><|go|>model:«end<|end|>»"],
    "mistral": ["<|go|>SQ<|end|>«a</s>»", "<|go|>Q<|end|>a</s><|go|>SR<|end|>«end</s>»"],
    "qwen3": [
        "<|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:«<think></think>a<|end|>»",
        "<|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:a<|end|>"
        "<|go|>user:R<|end|><|go|>assistant:«<think></think>end<|end|>»",
    ],
    "gpt-oss": [
        "<|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:«a<|return|>»",
        "<|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:a<|end|>"
        "<|go|>user:R<|end|><|go|>assistant:«end<|return|>»",
    ],
    "phi": [
        "<|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:«a<|end|>»"
        "<|go|>user:R<|end|><|go|>assistant:«end<|end|>»</s>"
    ],
    "glm": ["<|user|>S<|user|>Q<|bot|>«a<|user|>»R<|bot|>«end<|user|>»"],
    "deepseek-r1": [
        "<|go|>system:S<|go|>user:Q<|go|>assistant:<think>«a</s>»",
        "<|go|>system:S<|go|>user:Q<|go|>assistant:a</s><|go|>user:R<|go|>assistant:<think>«end</s>»",
    ],
    "command": [
        "<|go|>system:S<|end|><|go|>user:Q<|end|><|go|>assistant:«a<|return|><|end|>»"
        "<|go|>user:R<|end|><|go|>assistant:«end<|return|><|end|>»<|go|>assistant:"
    ],
    "vicuna": [
        "system:S;user:Q;assistant:«a;</s>»",
        "system:S;user:Q;assistant:a;user:R;assistant:«end;</s>»",
    ],
}
# What the model writes round a reply's text, and after a tool call.
AROUND = {
    "mistral": ("{}</s>", "</s>"),
    "qwen3": ("<think></think>{}<|end|>", "<|end|>"),
    "llama3": ("{}<|end|>", "<|call|>"),
    "gpt-oss": ("{}<|return|>", "<|call|>"),
    "glm": ("{}<|user|>", "<|result|>"),
    "deepseek-r1": ("{}</s>", "</s>"),
    "command": ("{}<|return|><|end|>", "<|return|><|end|>"),
    "vicuna": ("{};</s>", ";</s>"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_reply_under_each_familys_habits(family):
    assert examples(FAMILIES[family], [SYSTEM, *TWO]) == EXPECTED[family]


def lessons(encoded):
    """For each run of targets: the tokens before it, and its own."""
    found = []
    for ids, targets in encoded:
        edges = [
            n for n in range(len(ids) + 1) if (n < len(ids) and targets[n]) != (n > 0 and targets[n - 1])
        ]
        found += [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_random_conversations_teach_each_reply_once_after_the_prompt_that_it_gets_in_use(family):
    words, choose = shared_tokenizer(FAMILIES[family]), random.Random(family)
    plain, after_call = AROUND.get(family, ("{}<|end|>", "<|end|>"))
    for exchanges in (1, 3, 9, 14):
        messages, wanted = [SYSTEM] * choose.randrange(2), []
        for _ in range(exchanges):
            messages += talk(choose.choice(["Q", "assistant:", "é ☃"]))
            text = choose.choice(["a", "end", "user", "☃", "Q"])
            # The template that wants arguments as text is given them so here, for the prompts below.
            call = calling('{"n": 1.5}' if family == "deepseek-r1" else {"n": 1.5}) | {"content": ""}
            for reply in [call] * choose.randrange(2) + talk("", text)[1:]:
                written = plain.format(text)
                if reply is call:
                    written = plain.partition("{}")[0] + 'tide{"n": 1.5}' + after_call
                if weight := choose.random() < 0.8 or not wanted:
                    given = words.apply_chat_template(
                        messages, tools=[TOOL], add_generation_prompt=True, tokenize=False
                    )
                    wanted.append((words.encode(given, add_special_tokens=False), written))
                messages += [reply | {"weight": int(weight)}] + [RESULT] * (reply is call)
        encoded, encoder, _ = encode(words, messages, {"tools": [TOOL]})
        assert [(given, words.decode(own)) for given, own in lessons(encoded)] == wanted
        assert encoder.reply_ends == {own[-1] for _, own in lessons(encoded)}


@pytest.mark.parametrize("template", [PLAIN, FAMILIES["phi"], FAMILIES["glm"], MARKED, FAMILIES["qwen3"]])
def test_cost_is_linear_in_the_number_of_turns(template, monkeypatch):
    words, rendered = shared_tokenizer(template), []
    render = words.apply_chat_template

    @functools.wraps(render)
    def counted(messages, **options):
        rendered[-1] += len(messages)
        return render(messages, **options)

    monkeypatch.setattr(words, "apply_chat_template", counted)
    for turns in (60, 240):
        rendered.append(0)
        encode(words, talk(*map(str, range(turns))), max_seq_len=256)
    assert rendered[1] < 4.5 * rendered[0]


def test_a_template_that_numbers_its_turns_is_exact_in_long_conversations():
    (text,) = examples(PLAIN.replace("<|end|>", "<|end|>{{ '#' * loop.index }}"), talk(*"qa" * 9))
    assert re.findall("«(.*?)»(#*)", text) == [("a<|end|>", "#" * n) for n in range(2, 19, 2)]


def test_generation_marks_say_where_targets_start_and_the_end_token_is_added():
    assert examples(MARKED, TWO) == [
        "<|go|>user:Q<|end|><|go|>assistant:Well;«a<|end|>»"
        "<|go|>user:R<|end|><|go|>assistant:Well;«end<|end|>»"
    ]
    assert examples(MARKED, TWO, target_responses="last")[0].count("«") == 1


def test_a_token_never_spans_the_end_of_the_prompt():
    words = shared_tokenizer(
        PLAIN.replace("{{ m.role }}:", "{{ m.role }}: ").replace("assistant:", "assistant: ")
    )
    messages = talk("Q", "the", "R", "the")
    assert len(words.encode(" the", add_special_tokens=False)) == 1
    prompts = [
        words.apply_chat_template(messages[:n], add_generation_prompt=True, tokenize=False) for n in (1, 3)
    ]
    assert [(given, words.decode(own)) for given, own in lessons(encode(words, messages)[0])] == [
        (words.encode(prompt, add_special_tokens=False), "the<|end|>") for prompt in prompts
    ]


def test_prompts_as_targets():
    assert examples(FAMILIES["phi"], TWO, target_prompts="all", target_responses="last") == [
        "«<|go|>user:Q<|end|><|go|>assistant:»a<|end|>«<|go|>user:R<|end|><|go|>assistant:end<|end|></s>»"
    ]
    assert examples(FAMILIES["vicuna"], TWO, target_prompts="all") == [
        "«user:Q;assistant:a;</s>»",
        "user:Q;assistant:a;«user:R;assistant:end;</s>»",
    ]
    for family, ending in (("qwen3", "<think></think>end<|end|>"), ("gpt-oss", "end<|return|>")):
        asked = f"«<|go|>user:R<|end|><|go|>assistant:{ending}»"
        assert examples(FAMILIES[family], TWO, target_prompts="all", target_responses="last") == [
            f"«<|go|>user:Q<|end|><|go|>assistant:»a<|end|>{asked}"
        ]
        assert examples(FAMILIES[family], TWO, target_prompts="all")[1:] == [
            f"<|go|>user:Q<|end|><|go|>assistant:a<|end|>{asked}"
        ]
    assert examples(FAMILIES["deepseek-r1"], TWO, target_prompts="all", target_responses="last") == [
        "«<|go|>user:Q<|go|>assistant:»a</s>«<|go|>user:R<|go|>assistant:<think>end</s>»"
    ]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_learned_under_any_of_its_names_or_named_as_left_out(field):
    messages = [*talk("Q"), {"role": "assistant", "content": "a", field: "why"}]
    assert examples(FAMILIES["qwen3"], messages)[0].endswith("«<think>why</think>a<|end|>»")
    assert examples(FAMILIES["gpt-oss"], messages)[0].endswith("«why<|end|><|go|>assistant:a<|return|>»")
    assert "leaves out reasoning" in encode(shared_tokenizer(PLAIN), messages)[2]
    with pytest.raises(RecipeError, match="enable_thinking: true"):
        examples(FAMILIES["qwen3"], messages, options={"enable_thinking": False})


@pytest.mark.parametrize(
    ("template", "messages", "columns", "named"),
    [
        (WITHOUT_TOOLS, TWO, {"tools": [TOOL]}, "the tool `tide` of `tools`"),
        (WITHOUT_TOOLS, [*talk("Q"), calling({}), RESULT, *TWO[1:]], {}, "the tool call `tide` of turn 2"),
        (
            PLAIN.replace("{{ c.function.arguments | tojson }}", ""),
            [*talk("Q"), calling({})],
            {},
            "arguments",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            [SYSTEM, *TWO],
            {},
            "turn 1 (system)",
        ),
        (FAMILIES["gemma"], [*TWO[:2], SYSTEM, *TWO[2:]], {}, "turn 3 (system)"),
        (FAMILIES["deepseek-r1"], talk("Q", "<think>why</think>a"), {}, "part of the reply in turn 2"),
    ],
    ids=["tools", "call", "arguments", "system", "later-system", "reasoning-in-content"],
)
def test_a_template_that_drops_part_of_a_row_is_refused(template, messages, columns, named):
    with pytest.raises(RecipeError, match=f"leaves out .*{re.escape(named)}"):
        examples(template, messages, columns)


def test_a_template_that_reads_only_parts_gets_them():
    template = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert examples(template, TWO) == examples(PLAIN, TWO)


TRLS = {
    "cohere2": ("a<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", False),
    "deepseekv3_v2": ("a<\uff5cend▁of▁sentence\uff5c>", False),
    "gemma3": ("a<end_of_turn>", False),
    "glm4moe": ("\n<think></think>\na<|user|>", True),
    "gptoss": ("<|channel|>final<|message|>a<|return|>", True),
    "llama3_1": ("a<|eot_id|>", True),
    "mistral": (" a</s>", False),
    "phi3_5": ("a<|end|>", False),
    "qwen2_5": ("a<|im_end|>", True),
    "qwen3": ("<think>\n\n</think>\n\na<|im_end|>", True),
    "qwen3_training": ("<think>\n\n</think>\n\na<|im_end|>", True),
}


@pytest.mark.parametrize("name", TRLS)
def test_the_templates_that_trl_bundles(name):
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("trl is not installed")
    source = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    words = chat_tokenizer(source, set(re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>|<\w+_of_turn>", source)))
    written, takes_tools = TRLS[name]
    messages = [SYSTEM, *talk(*"Qa" * 8)]
    prompts = (
        words.apply_chat_template(messages[:n], add_generation_prompt=True, tokenize=False)
        for n in range(2, 17, 2)
    )
    taught = [tuple(map(words.decode, lesson)) for lesson in lessons(encode(words, messages)[0])]
    assert taught == [(prompt, written) for prompt in prompts]
    if takes_tools:
        tool = {"name": "tide", "description": "The tide", "parameters": {"type": "object", "properties": {}}}
        encoded, *_ = encode(
            words, [*talk("Q"), calling('{"port": "Oban"}'), RESULT, TWO[1]], {"tools": [tool]}
        )
        (given, call), _ = [tuple(map(words.decode, lesson)) for lesson in lessons(encoded)]
        assert "The tide" in given and "Oban" in call and '\\"' not in call


def sentencepiece(kind):
    """Tokenizers that put a space before each text, in the ways that Llama's and T5's families do."""
    pieces = ["<unk>", "</s>", *"▁Q:Aokyes?\n", "ye", "▁ye"]
    model = tokenizers.models.BPE(
        {piece: n for n, piece in enumerate(pieces)}, [("y", "e"), ("▁", "ye")], unk_token="<unk>"
    )
    core, normalizers, splitters = (
        tokenizers.Tokenizer(model),
        tokenizers.normalizers,
        tokenizers.pre_tokenizers,
    )
    if kind == "normalizer":
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "stripping":
        core.pre_tokenizer = splitters.Sequence([splitters.Split(" ", "removed"), splitters.Metaspace()])
    else:
        core.pre_tokenizer = splitters.Metaspace(prepend_scheme=kind)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["first", "always", "normalizer", "stripping"])
def test_prompt_and_response_join_with_no_character_added_or_lost(work, kind):
    sentencepiece(kind).save_pretrained("words")
    pairs = [
        ("Q: ok?\nA:\n", "yes"),
        ("A:", " yes"),
        ("A: ", "yes"),
        ("A:y", "es"),
        ("A:", "\nok"),
        ("", "yes"),
    ]
    rows = work.write("rows.jsonl", [{"prompt": prompt, "response": response} for prompt, response in pairs])
    plan = work.plan(data(rows), "tokenizer.name=words")
    for row, (prompt, response) in enumerate(pairs):
        ((ids, targets),) = plan.train.examples(row)
        spelled = "".join(plan.tokenizer.convert_ids_to_tokens(ids.tolist())).replace("▁", " ")
        assert spelled == f" {prompt}{response}</s>"
        assert not prompt or ids[~targets].tolist() == plan.tokenizer.encode(prompt)
