import subprocess
import sys

import pytest

from liger_lightning.cli import main

WITHOUT_TORCH = (
    "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('liger_lightning', run_name='__main__')"
)


def run_without_torch(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", [[], ["train"], ["check"], ["report"]])
def test_help_needs_no_torch(command):
    result = run_without_torch(*command, "--help")
    assert result.returncode == 0 and "usage: liger-lightning" in result.stdout


def test_a_typo_is_one_line_before_torch_is_imported():
    result = run_without_torch("train", "smoke.yaml", "cprecision=fp32")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "smoke.yaml: unknown key `cprecision`. Did you mean `precision`?" in line


@pytest.mark.parametrize("command", ["train", "check", "report"])
def test_a_missing_path_is_named(command, tmp_path, capsys):
    assert main([command, str(tmp_path / "nowhere")]) == 1
    assert "nowhere" in capsys.readouterr().err
