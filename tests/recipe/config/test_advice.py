"""In a recipe, the library's advice names keys, and following it helps."""

import ast
import re
import warnings
from functools import cache

import pytest
import torch

from liger_lightning.recipe.config.advice import PHRASES, advising_for_recipes, for_recipe
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.schema import Recipe
from liger_lightning.recipe.errors import RecipeError
from liger_lightning.recipe.plan import liger_options
from liger_lightning.recipe.run.training_run import TrainingRun
from tests.recipe.support import ROOT, SMOKE, pretrained, read_jsonl
from tests.test_promises import recipe_keys

OVERRIDE = re.compile(r"\b(?:[a-z_]+\.)*[a-z_0-9]+=\w+")
# Only a script can bring these about.
FOR_SCRIPTS = ("Liger has no option", "For a rewritten model", "Pass the model itself", "has outlived")
FOR_SCRIPTS += ("deepspeed.initialize",)


@cache
def sentences(*packages):
    """The text in the source that is no docstring."""
    found = []
    for path in (path for name in packages for path in (ROOT / "liger_lightning" / name).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        found += [text for text in texts if isinstance(text, str) and " " in text]
    return found


def test_every_phrase_is_still_the_librarys():
    library = sentences("rewrite", "monitor", "ops", "lightning", "composer")
    assert [phrase for phrase in PHRASES if not any(phrase in text for text in library)] == []


def test_no_advice_of_the_rewrite_or_the_monitors_is_left_in_python():
    worded = [for_recipe(text) for text in sentences("rewrite", "monitor")]
    in_python = re.compile(r"=(True|False|['\"]\w)|\b[Cc]all \S+\(|Liger\(|TrainingGuard's")
    assert [x for x in worded if in_python.search(x) and not any(part in x for part in FOR_SCRIPTS)] == []


def test_the_keys_exist_and_the_overrides_load():
    texts = [for_recipe(text) for text in sentences("rewrite", "monitor")]
    texts = [*PHRASES.values(), *(text for text in texts if "algorithms.liger" in text)]
    overrides = {override for text in texts for override in OVERRIDE.findall(text)}
    assert len(overrides) > 15
    for override in overrides:
        liger_options(load_recipe(SMOKE, [override], Notices()), Notices())
    keys = {key for text in PHRASES.values() for key in re.findall("`(.*?)`", text)}
    assert keys - recipe_keys(Recipe) == {"objective.teacher", "algorithms.liger.fp8"}  # Other classes' keys.


def test_following_the_guards_advice_ends_its_finding(work, llama):
    settings = [*pretrained(llama), "callbacks.hf_checkpointer=false", "max_duration=1ba"]
    with pytest.warns(UserWarning, match="TrainingGuard") as warned:
        (finding,) = read_jsonl(work.train(*settings) / "findings.jsonl")
    assert f"TrainingGuard: {finding['message']}" in [str(warning.message) for warning in warned]
    (advice,) = OVERRIDE.findall(finding["message"])
    assert read_jsonl(work.train(*settings, advice) / "findings.jsonl") == []


def test_the_rewrites_lines_name_overrides(work, trainer):
    settings = [f"trainer={trainer}", "algorithms.liger.keep_logits=true", "callbacks.hf_checkpointer=false"]
    run = work.train(*settings, "max_duration=1ba")
    assert "algorithms.liger.keep_logits=true leaves" in work.out
    for text in (work.out, (run / "rewrite.json").read_text()):
        assert "Use algorithms.liger.unpad=always if" in text
    assert work.command("check", SMOKE, *settings) == 0 and "liger.keep_logits=true leaves" in work.out


def test_errors_name_keys(work, trainer, monkeypatch):
    message = work.refusal("algorithms.liger={recompute: full, block: false}", command="check")
    assert "algorithms.liger.recompute=full acts" in message and "()" not in message

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(TrainingRun, "loss", run_out)
    message = work.refusal(f"trainer={trainer}")
    assert "lower `device_train_microbatch_size`, lower `max_seq_len`, or set algorithms.liger.re" in message
    assert "with `fsdp_config`" in message and "use Liger" not in work.err


def test_other_text_is_left_alone():
    text = "rows.jsonl has strict=True"
    for kind in (RecipeError, RuntimeError):
        with pytest.raises(kind, match=text), advising_for_recipes():
            raise kind(text)
    with pytest.warns(UserWarning, match=text), advising_for_recipes():
        warnings.warn(text, stacklevel=1)
