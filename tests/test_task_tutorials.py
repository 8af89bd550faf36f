"""docs/preferences-tutorial.md and docs/sharding-tutorial.md, followed as a user would.

Commands are forked, which saves their imports, and a tiny model stands for SmolLM2. LIGER_TUTORIAL=whole
gives each block to a shell instead, with the real model, and compares the replies too.
"""

import io
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.recipe.processes import command, finish, group
from tests.recipe.support import ROOT, column, cpu_environment, free_port, save_tiny_model, weights
from tests.test_tutorial import MODEL, assert_shown

IS_WHOLE = os.environ.get("LIGER_TUTORIAL") == "whole"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def steps_of(page):
    """Each shell block, and the output that the page shows for it."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"^```bash\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", text, re.MULTILINE | re.DOTALL)


def in_a_shell(code, folder):
    variables = cpu_environment(folder) | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "HF_HUB_OFFLINE": "0",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(free_port()),
    }
    result = subprocess.run(["bash", "-ec", code], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def reading(typed, *arguments):
    sys.stdin = io.TextIOWrapper(io.BytesIO(typed.encode()))
    return command(*arguments)


def follow(code, folder):
    """Returns what a block prints."""
    piped, _, line = code.replace("\\\n", "").rpartition("|\n")
    start = (
        r"\s*(?:(\w+)=(\w+) )?(?:liger-lightning|torchrun --nproc_per_node (\d) -m liger_lightning) (.*)\n"
    )
    if IS_WHOLE or not (found := re.fullmatch(start, line)):
        return in_a_shell(code, folder)
    name, value, ranks, arguments = found.groups()
    variables = group(int(ranks)) if ranks else [{name: value} if name else {}]
    return finish(folder, variables, reading, in_a_shell(piped, folder), *shlex.split(arguments))


def assert_follows(code, shown, folder):
    """Returns what a block prints, which is what the page shows but for the widths of columns."""
    printed = follow(code, folder)
    assert_shown(*(re.sub(r" +-?(?=\d)| +", " ", text) for text in (shown, printed)))
    return printed


def test_preferences_are_learned(folder):
    if not IS_WHOLE:
        save_tiny_model(folder / MODEL, "llama")
    *steps, (chat, replies) = steps_of("preferences-tutorial.md")
    printed = "".join(assert_follows(code, shown, folder) for code, shown in steps)
    assert_follows(chat, replies if IS_WHOLE else "", folder)

    dpo, orpo = folder / "runs/pairs", folder / "runs/short"
    assert column(dpo, "initial_eval_loss") == pytest.approx([math.log(2)])
    assert column(dpo, "eval_margin")[-1] > 0
    assert re.search(rf"(?m)^margin +\S+ +{column(dpo, 'eval_margin')[-1]:.4f}$", printed)
    assert column(orpo, "eval_lm_loss")[-1] < column(orpo, "initial_eval_lm_loss")[0]


def test_two_ranks_and_a_resumed_run_end_where_one_process_does(folder):
    for code, shown in steps_of("sharding-tutorial.md"):
        assert_follows(code, shown, folder)
    one, two, resumed = (folder / "runs" / name for name in ("one", "two", "resumed"))
    assert column(one, "loss")[-1] < 0.7 * column(one, "loss")[0]
    assert column(two, "loss") == pytest.approx(column(one, "loss"), rel=1e-5)
    assert column(resumed, "loss")[-8:] == pytest.approx(column(one, "loss")[-8:], rel=1e-5)
    for run in (two, resumed):
        ours, alone = (torch.cat([x.flatten() for x in weights(each).values()]) for each in (run, one))
        assert (ours - alone).abs().mean() < 1e-6
