"""The Python snippets, the YAML and the links of the README and the docs."""

import importlib
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from liger_lightning import ops
from liger_lightning.cli import _parser, main
from tests.lightning.modules import batches, finetuner
from tests.models import batch, tiny

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
QUIET = {"logger": False, "enable_checkpointing": False, "max_epochs": 1, "accelerator": "cpu"}


def blocks(language):
    pattern = re.compile(rf"^```(?:{language})\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = [(path, n, code) for path, text in PAGES.items() for n, code in enumerate(pattern.findall(text))]
    return [pytest.param(code, id=f"{path.stem}-{n}") for path, n, code in found]


def surroundings(code, folder):
    """What a snippet takes for granted: a model, data and a trainer's names."""
    model, inputs = tiny().cpu(), {name: x.cpu() for name, x in batch().items()}
    names = {"model": model, "batch": inputs, "loss": model(**inputs).loss, "ops": ops, **inputs}
    if "algorithms=" in code:
        composer = pytest.importorskip("composer")
        held = composer.models.HuggingFaceModel
        names |= {"composer": composer, "Trainer": composer.Trainer, "HuggingFaceModel": held}
        names |= {"metrics": [composer.metrics.LanguagePerplexity()]}
        names |= {"Liger": importlib.import_module("liger_lightning.composer").Liger}
        return names | ({} if "HuggingFaceModel" in code else {"model": held(model)})
    if "transformers.Trainer" in code:
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
        return names | {"transformers": transformers, "arguments": arguments, "rows": [inputs]}
    pl = pytest.importorskip("lightning.pytorch")
    trainer = partial(pl.Trainer, **QUIET)
    names |= {"lightning": SimpleNamespace(Trainer=trainer), "Trainer": trainer}
    return names | {"module": finetuner(pl)(), "loader": batches()}


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_snippet_runs(code, tmp_path, monkeypatch):
    if "fsdp" in code and not torch.cuda.is_available():
        # Sharded fits need ranks, and are in tests/sharding.
        code = code.replace("trainer.fit(module, loader)", "").replace(
            ', parallelism_config={"fsdp": {}}', ""
        )
    elif "fsdp" in code:
        pytest.skip("it would start a process group")
    monkeypatch.chdir(tmp_path)
    names = surroundings(code, tmp_path)
    given = dict(names)
    exec(code, names)
    assert any(given.get(name) is not value for name, value in names.items() if name != "__builtins__")


@pytest.mark.parametrize("code", blocks("bash|sh"))
def test_commands_have_real_arguments_and_files(code):
    for line in code.replace("\\\n", " ").splitlines():
        words = line.partition("#")[0].split()
        if "liger-lightning" in words:
            assert _parser().parse_args(words[words.index("liger-lightning") + 1 :]).command
        for word in words:
            if re.match(r"(yamls|recipes|benchmarks|tests)/", word):
                assert (ROOT / word).exists(), word
            if word.startswith("benchmarks."):
                assert (ROOT / f"{word.replace('.', '/')}.py").exists(), word


def test_the_sample_recipe_is_accepted(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    (recipe,) = [block.values[0] for block in blocks("yaml") if "max_duration" in block.values[0]]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    Path("recipe.yaml").write_text(recipe)
    Path("train.jsonl").write_text('{"prompt": "Hi", "response": "Hello"}\n')
    tiny(vocab_size=512).config.save_pretrained("model")
    local = ["model.pretrained_model_name_or_path=model", f"tokenizer.name={ROOT}/yamls/tiny-tokenizer"]
    assert main(["check", "recipe.yaml", "trainer=lightning", *local]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
        ], anchor
