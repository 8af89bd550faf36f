"""What a release exports keeps working, and what it stored keeps opening. Add to these; remove nothing."""

import dataclasses
import importlib
import inspect
import json
import shutil
import typing
from pathlib import Path

import pytest

from liger_lightning.cli import main
from liger_lightning.recipe.config.schema import Recipe
from liger_lightning.recipe.objectives.registry import OBJECTIVES
from tests.recipe.support import TOKENIZER, column

STORED = Path(__file__).parent / "stored"
PINNED = json.loads((STORED / "surface.json").read_text())


def signature(value):
    """Each parameter with its default; keyword-only ones have a star."""
    parameters = inspect.signature(value).parameters.values()
    return [
        "*" * (p.kind is not p.POSITIONAL_OR_KEYWORD)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]


def recipe_keys(kind, prefix=""):
    if not dataclasses.is_dataclass(kind):
        options = typing.get_args(kind)
        if typing.get_origin(kind) is typing.Literal:
            return {f"{prefix[:-1]}={option}" for option in options}
        return set().union(*(recipe_keys(option, prefix) for option in options))
    hints, keys = typing.get_type_hints(kind), {prefix + name for name in kind.IDLE}
    for field in dataclasses.fields(kind):
        keys |= {prefix + field.name} | recipe_keys(hints[field.name], f"{prefix}{field.name}.")
    return keys


@pytest.mark.parametrize("name", PINNED["modules"])
def test_names_and_arguments(name):
    if name.endswith(("composer", ".lightning")):
        pytest.importorskip(name.rpartition(".")[2])
    module = importlib.import_module(name)
    assert set(module.__all__) == PINNED["modules"][name].keys(), "pin each new public name"
    for member, pinned in PINNED["modules"][name].items():
        if pinned is not None:
            now, positional = signature(getattr(module, member)), [p for p in pinned if p[0] != "*"]
            assert now[: len(positional)] == positional and set(pinned) <= set(now), member
            assert all("=" in added for added in set(now) - set(pinned)), member


def test_recipe_keys():
    keys = recipe_keys(Recipe)
    for name, objective in OBJECTIVES.items():
        keys |= {f"objective.name={name}"} | recipe_keys(objective.Keys, "objective.")
    assert set(PINNED["recipe"]) <= keys


@pytest.fixture
def version_1(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    shutil.copytree(STORED / "1", tmp_path / "stored")
    shutil.copytree(TOKENIZER, tmp_path / "stored/tokenizer")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("run", ["text", "shards", "stored-teacher"])
def test_a_run_that_was_stopped_goes_on_as_it_would_have(version_1, run):
    """Each folder has the metrics of four steps, and the checkpoint of the second."""
    expected = column(Path(run), "loss")
    shutil.copy(f"{run}/recipe.yaml", "recipe.yaml")
    assert main(["export", run, "--step", "2"]) == 0
    assert main(["train", "recipe.yaml"]) == 0
    assert column(Path(run), "step") == [1, 2, 3, 4]
    assert column(Path(run), "loss") == pytest.approx(expected, rel=1e-4)
    assert main(["report", run]) == 0


def test_a_run_whose_rows_are_now_read_in_full_goes_on_with_a_notice(version_1, capsys):
    """Version 1 left out these rows' `system`."""
    before = column(Path("talks"), "loss")
    shutil.copy("talks/recipe.yaml", "recipe.yaml")
    assert main(["train", "recipe.yaml", "train_loader.dataset.shuffle=false"]) == 1
    assert main(["train", "recipe.yaml"]) == 0
    assert "goes on from the same step with the corrected tokens" in capsys.readouterr().out
    after = column(Path("talks"), "loss")
    assert len(after) == 4 and after[:2] == before[:2] and after[2] != pytest.approx(before[2], rel=1e-4)
    # Its new checkpoints are held to their data, as is a run whose rows are read as they always were.
    for rows, run in (("talks.jsonl", "talks"), ("rows.jsonl", "text")):
        Path(rows).write_text(Path(rows).read_text().replace("?", "!"))
        shutil.copy(f"{run}/recipe.yaml", "recipe.yaml")
        assert main(["train", "recipe.yaml"]) == 1
        assert "other data" in capsys.readouterr().err
