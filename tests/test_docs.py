"""The Python snippets, the YAML and the links of the README and the docs."""

import importlib
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from omegaconf import OmegaConf
from torch.testing._internal.distributed.fake_pg import FakeStore

import liger_lightning
from benchmarks.workloads import LLAMA_1B
from liger_lightning import Report, ops
from liger_lightning.cli import main
from liger_lightning.cli.arguments import build_parser
from liger_lightning.recipe import memory
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.shipped import SHIPPED
from liger_lightning.recipe.memory import advice
from liger_lightning.recipe.objectives.registry import read_objective
from liger_lightning.recipe.plan import liger_options
from tests.lightning.modules import batches, finetuner
from tests.models import BEFORE_5, batch, tiny
from tests.recipe.support import TOKENIZER, save_tiny_model

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text()
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
}
TESTED_APART = ("tutorial", "migrating")
LOCAL = ["model.pretrained_model_name_or_path=model", "trainer=lightning"]
QUIET = {"logger": False, "enable_checkpointing": False, "max_epochs": 1, "accelerator": "cpu"}


def blocks(language):
    pattern = re.compile(rf"^```(?:{language})\n(.*?)^```", re.MULTILINE | re.DOTALL)
    found = [(path, n, code) for path, text in PAGES.items() for n, code in enumerate(pattern.findall(text))]
    return [pytest.param(code, id=f"{x.stem}-{n}") for x, n, code in found if x.stem not in TESTED_APART]


def surroundings(code, folder):
    """What a snippet takes for granted: a model, data and a trainer's names."""
    model, inputs = tiny().cpu(), {name: x.cpu() for name, x in batch().items()}
    names = {"model": model, "batch": inputs, "loss": model(**inputs).loss, "ops": ops, **inputs}
    if "argparse" in code:
        pytest.skip("tests/test_trainer_pages.py runs it as a script")
    if "BitsAndBytesConfig" in code:
        pytest.importorskip("bitsandbytes")
        return names | {"model_name": save_tiny_model(folder / "model", "llama")}
    if "BalancedBatchSampler" in code:
        pytest.skip("tests/distributed/balanced.py runs it on two ranks")
    if "distributed.shard" in code:
        torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
        return names | {"torch": torch, "liger_lightning": liger_lightning, "microbatches": [inputs] * 2}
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
        # Sharded fits need ranks, and are in tests/distributed.
        code = code.replace("trainer.fit(module, loader)", "").replace(
            ', parallelism_config={"fsdp": {}}', ""
        )
    elif "fsdp" in code:
        pytest.skip("it would start a process group")
    monkeypatch.chdir(tmp_path)
    names = surroundings(code, tmp_path)
    given = dict(names)
    try:
        exec(code, names)
    finally:
        if "distributed.shard" in code:
            torch.distributed.destroy_process_group()
    assert any(given.get(name) is not value for name, value in names.items() if name != "__builtins__")
    if "model_name" in given:
        assert names["report"].fused["block"] == 2


def load(path, overrides=()):
    """Checks every key and value, and reads neither the model nor the data."""
    notices = Notices()
    recipe = load_recipe(path, list(overrides), notices)
    liger_options(recipe, notices)
    read_objective(recipe.objective, notices)


@pytest.mark.parametrize("code", blocks("bash|sh"))
def test_commands_have_real_arguments_and_files(code):
    for line in code.replace("\\\n", " ").splitlines():
        words = line.partition("#")[0].split()
        for program in {"liger-lightning", "liger_lightning"}.intersection(words):
            command = build_parser().parse_args(words[words.index(program) + 1 :])
            if "recipe" in command and (path := SHIPPED / Path(command.recipe).name).exists():
                # An earlier command would have written that checkpoint.
                load(path, [x for x in command.overrides if not x.startswith("load_path=")])
        for word in words:
            if re.match(r"(yamls|recipes|benchmarks|tests)/", word):
                assert (ROOT / word).exists(), word
            if word.startswith("benchmarks."):
                assert (ROOT / f"{word.replace('.', '/')}.py").exists(), word


@pytest.mark.parametrize("code", [x for x in blocks("yaml") if "class_path" not in x.values[0]])
def test_a_recipe_or_a_part_of_one_is_accepted(code, tmp_path, monkeypatch):
    """A part is laid over the recipe that docs/recipes.md starts with."""
    pytest.importorskip("bitsandbytes" if "load_in_4bit" in code else "lightning")
    if "target_parameters" in code and BEFORE_5:
        pytest.skip("needs transformers 5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    whole, part = PAGES[ROOT / "docs/recipes.md"].split("```")[1].removeprefix("yaml"), yaml.safe_load(code)
    recipe = OmegaConf.merge(yaml.safe_load(whole), {"train_loader": part} if "dataset" in part else part)
    if "mix" in recipe.train_loader.dataset:
        del recipe.train_loader.dataset.hf_name
    if "early_stopper" in code:
        recipe.eval_loader = recipe.train_loader
    OmegaConf.save(recipe, "recipe.yaml")
    load(Path("recipe.yaml"))
    if "objective" in part or recipe.train_loader.dataset.get("hf_name") != "train.jsonl":
        return  # It needs data or models of its own.
    Path("train.jsonl").write_text('{"prompt": "Hi", "response": "Hello"}\n')
    save_tiny_model("model", "qwen3_moe" if "experts" in code else "llama")
    assert main(["check", "recipe.yaml", *LOCAL]) == 0


@pytest.mark.parametrize("code", [x for x in blocks("yaml") if "class_path" in x.values[0]])
def test_a_lightning_cli_config_gives_the_callback(code, tmp_path, monkeypatch):
    pl, cli = pytest.importorskip("lightning.pytorch"), pytest.importorskip("lightning.pytorch.cli")
    pytest.importorskip("jsonargparse")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])
    built = cli.LightningCLI(finetuner(pl), args=yaml.safe_load(code), run=False, trainer_defaults=QUIET)
    assert "Liger" in [type(callback).__name__ for callback in built.trainer.callbacks]


def test_the_memory_table_is_what_check_prints(tmp_path, monkeypatch, capsys):
    """Its first row, with the settings that the page gives for each column."""
    pytest.importorskip("bitsandbytes")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    # Probing a large model takes seconds.
    monkeypatch.setattr(memory, "rewrite_report", lambda _: Report({"unpad": 1, "loss": 1, "block": 16}))
    monkeypatch.setattr(advice, "_USUAL_CARDS", ())
    page = PAGES[ROOT / "docs/memory.md"]
    peaks = re.search(r"^\| Llama-3.2-1B \| (.*) \|$", page, re.MULTILINE)[1].split(" | ")
    columns = re.findall(r"^\| (?:LoRA|Every weight|With 8|And `in).* \| `(.*)` \|$", page, re.MULTILINE)
    transformers.AutoConfig.for_model(**LLAMA_1B).save_pretrained("model")
    Path("train.jsonl").write_text(f'{{"input_ids": {[5] * 2048}}}\n' * 8)
    command = ["check", "llama-3-8b-qlora.yaml", "train_loader.dataset.hf_name=train.jsonl", *LOCAL]
    command.append(f"tokenizer.name={TOKENIZER}")
    for peak, setting in zip(peaks, ["algorithms.liger.recompute=full", *columns], strict=True):
        command += setting.split()
        assert main(command) == 0
        assert f"about {peak} GiB" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", PAGES.get(path, ""), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
        ], anchor
