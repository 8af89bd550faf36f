import re
import subprocess
import sys

import pytest

import liger_lightning
from liger_lightning.cli import main

WITHOUT_TORCH = (
    "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('liger_lightning', run_name='__main__')"
)


def run_without_torch(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", [[], ["eval"], ["train"], ["check"], ["teach"], ["recipes"], ["report"]])
def test_help_needs_no_torch(command):
    result = run_without_torch(*command, "--help")
    assert result.returncode == 0 and "usage: liger-lightning" in result.stdout


def test_the_version_needs_no_torch():
    assert run_without_torch("--version").stdout == f"liger-lightning {liger_lightning.__version__}\n"


def test_a_typo_is_one_line_before_torch_is_imported():
    result = run_without_torch("train", "smoke.yaml", "cprecision=fp32")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "smoke.yaml: unknown key `cprecision`. Did you mean `precision`?" in line


def test_checking_for_several_cards_names_no_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    result = run_without_torch("check", "smoke.yaml", "cprecision=fp32")
    assert result.stderr.startswith("liger-lightning: ")


@pytest.mark.parametrize("command", ["train", "check", "report", "export", "eval", "chat"])
def test_a_missing_path_is_named(command, tmp_path, capsys):
    assert main([command, str(tmp_path / "nowhere")]) == 1
    assert "nowhere" in capsys.readouterr().err


def test_shipped_recipes_are_listed_and_copied_with_their_data(tmp_path, capsys, monkeypatch):
    assert re.search(r"^smoke\.yaml +A tiny Llama", run_without_torch("recipes").stdout, re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    assert main(["recipes", "--copy", "mine"]) == 0
    assert main(["check", "mine/smoke.yaml", "trainer=lightning"]) == 0
    assert f"{tmp_path}/mine/data/train.jsonl" in capsys.readouterr().out
    (tmp_path / "mine/smoke.yaml").write_text("edited")
    assert main(["recipes", "--copy", "mine"]) == 1 and "Name a new folder" in capsys.readouterr().err
    assert (tmp_path / "mine/smoke.yaml").read_text() == "edited"
