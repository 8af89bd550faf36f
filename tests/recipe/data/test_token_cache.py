"""The token cache serves only the tokens that tokenising again would give."""

import json
import random
import shutil
import sys

import pytest
import transformers

from liger_lightning.recipe.data.tokens import cache
from liger_lightning.recipe.ranks import Ranks
from tests.recipe.data.templates import talk
from tests.recipe.support import TOKENIZER, data

FUNCTION = "train_loader.dataset.preprocessing_fn"
ROWS = [{"prompt": "Q", "response": "A"}, {"prompt": "R", "response": "Bcd"}]
READ = [("<s>QA</s>", "A</s>"), ("<s>RBcd</s>", "Bcd</s>")]


@pytest.fixture
def writes(monkeypatch):
    calls, write = [], cache.write_tokens
    monkeypatch.setattr(cache, "write_tokens", lambda *arguments: calls.append(1) or write(*arguments))
    return calls


@pytest.fixture
def function(work):
    """Writes a module with a function `prepare`, and returns the override that names it."""

    def write(source):
        sys.modules.pop("own_rows", None)
        shutil.rmtree(work.path / "__pycache__", ignore_errors=True)
        work.write("own_rows.py", source)
        return f"{FUNCTION}=own_rows:prepare"

    yield write
    sys.modules.pop("own_rows", None)


def learned(work, *overrides):
    return [text for _, text in work.examples(*overrides)]


def test_rows_are_tokenised_once_and_again_when_they_or_the_keys_change(work, writes):
    rows = data(work.write("rows.jsonl", ROWS))
    assert work.examples(rows) == work.examples(rows, "seed=1") == READ
    assert len(writes) == 1
    assert learned(work, rows, "max_seq_len=4") == ["A</s>", "Bc"]
    assert learned(work, rows, "tokenizer.kwargs.eos_token=<s>")[0] == "A<s>"
    work.write("rows.jsonl", ROWS[::-1])
    assert work.examples(rows) == READ[::-1]


def test_a_damaged_cache_is_built_again(work):
    rows = data(work.write("rows.jsonl", ROWS))
    assert work.examples(rows) == READ
    (ids,) = (work.path / "cache").rglob("ids")
    for damage in (
        lambda: ids.write_bytes(ids.read_bytes()[::-1]),
        lambda: ids.with_name("counts.json").write_text("{"),
        ids.with_name("targets").unlink,
    ):
        damage()
        assert work.examples(rows) == READ


def test_a_function_is_known_by_the_rows_that_it_returns(work, function, writes, monkeypatch):
    source = "import os\ndef prepare(row): return row | {'response': os.environ['ANSWER']}"
    rows = data(work.write("rows.jsonl", ROWS[:1]))
    for answer, comment in (("x", ""), ("y", ""), ("y", "  # Reworded.")):
        monkeypatch.setenv("ANSWER", answer)
        assert learned(work, rows, function(source + comment)) == [f"{answer}</s>"]
    assert len(writes) == 2


def test_a_function_sees_each_row_once(work, function):
    source = "seen = []\ndef prepare(row): return None if row in seen else seen.append(row) or row"
    assert work.examples(data(work.write("rows.jsonl", ROWS * 2)), function(source)) == READ


def test_a_function_that_draws_random_numbers_repeats_with_the_seed(work, function):
    draws = "random.random(), numpy.random.rand(), torch.rand(1).item()"
    named = function(f"import random, numpy, torch\ndef prepare(row): return {{'text': str([{draws}])}}")
    rows, before = data(work.write("rows.jsonl", ROWS)), random.getstate()
    first, again, other = (learned(work, rows, named, f"seed={seed}") for seed in (1, 1, 2))
    assert first == again != other and first[0] != first[1]
    assert random.getstate() == before


def test_ranks_that_got_different_rows_stop(work, function, monkeypatch):
    monkeypatch.setattr(Ranks, "on_all", lambda self, action, **options: [action(), ("another rank's",)])
    named = function("def prepare(row): return row")
    assert "gave the ranks different rows" in work.refusal(data(work.write("rows.jsonl", ROWS)), named)


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(work, monkeypatch):
    write, rows = cache.write_tokens, data(work.write("rows.jsonl", ROWS))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write_tokens", lambda *a: work.write("rows.jsonl", ROWS[::-1]) and write(*a))
        assert "changed while it was read" in work.refusal(rows)
    work.write("rows.jsonl", ROWS)
    assert work.examples(rows) == READ


def test_a_dataset_is_known_by_its_rows_and_not_by_its_fingerprint(work, monkeypatch, writes):
    datasets = pytest.importorskip("datasets")
    for answer in "xyy":
        rows = datasets.Dataset.from_list(ROWS[:1]).map(
            lambda _, x=answer: {"response": x}, new_fingerprint="a"
        )
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, rows=rows, **__: rows)
        assert learned(work, data("some/set")) == [f"{answer}</s>"]
    assert len(writes) == 2


def ids_of(work, *overrides):
    feed = work.plan(*overrides, "model.config_overrides.vocab_size=528").train
    return [feed.examples(row)[0][0].tolist() for row in range(len(feed))]


def test_tokenizers_that_differ_in_one_part_share_no_entry(work, monkeypatch):
    rows = data(work.write("rows.jsonl", [{"text": "Up <s> <new>."}, {"messages": talk("Q", "A")}]))
    stored = json.loads((TOKENIZER / "tokenizer.json").read_text())
    added = stored["added_tokens"][0] | {"id": 512, "content": "<new>"}
    template = "'{% for m in messages %}{{ m.content }}</s>{% endfor %}'"
    folder, seen = shutil.copytree(TOKENIZER, work.path / "words"), []
    for change, settings in (
        ({}, []),
        ({"normalizer": {"type": "Lowercase"}}, []),
        ({"post_processor": None}, []),
        ({"added_tokens": [*stored["added_tokens"], added]}, []),
        ({}, ["tokenizer.kwargs.split_special_tokens=true"]),
        ({}, [f"tokenizer.kwargs.chat_template={template}"]),
    ):
        (folder / "tokenizer.json").write_text(json.dumps(stored | change))
        arguments = [rows, f"tokenizer.name={folder}", *settings]
        seen.append(ids_of(work, *arguments))
        with monkeypatch.context() as patch:
            patch.setenv("HF_DATASETS_CACHE", str(work.path / f"empty{len(seen)}"))
            assert ids_of(work, *arguments) == seen[-1] not in seen[:-1]


def test_a_tokenizer_that_is_python_code_is_run_each_time(work, monkeypatch):
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    arguments = [data(work.write("rows.jsonl", [{"text": "Up"}])), "tokenizer.name=bytes"]
    assert ids_of(work, *arguments) == [[ord("U") + 3, ord("p") + 3, 1]]
    monkeypatch.setattr(transformers.ByT5Tokenizer, "_tokenize", lambda _, text: list(text.lower()))
    assert ids_of(work, *arguments) == [[ord("u") + 3, ord("p") + 3, 1]]
    assert not list((work.path / "cache").rglob("ids"))
