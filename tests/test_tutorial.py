"""docs/tutorial.md, followed as a user would, and our names in docs/migrating.md.

LIGER_TUTORIAL=whole trains every step of the tutorial, and compares the replies too.
"""

import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import liger_lightning
from liger_lightning.recipe.config.load import load_recipe
from liger_lightning.recipe.config.parse import Notices
from liger_lightning.recipe.config.schema import Recipe
from liger_lightning.recipe.objectives.registry import read_objective
from liger_lightning.recipe.plan import liger_options

ROOT = Path(__file__).parents[1]
TUTORIAL, MIGRATING = ((ROOT / f"docs/{name}.md").read_text() for name in ("tutorial", "migrating"))
# Each shell block, and the output that the page shows for it.
STEPS = re.findall(r"^```bash\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", TUTORIAL, re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def our_spans():
    """Code in the tables' last columns, and every key=value outside the tables."""
    cells = [line.split(" | ")[-1] for line in MIGRATING.splitlines() if line.startswith("| ")]
    prose = re.sub(r"(?m)^\|.*", "", MIGRATING)
    return sorted({*re.findall(r"`([^`]+)`", "\n".join(cells)), *re.findall(r"[\w.]+=[^\s`]+", prose)})


def test_our_recipe_keys_are_accepted_and_take_effect(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    Path("template.jinja").write_text("{{ messages }}")
    Path("start.pt").touch()
    # What some of the keys need beside them.
    base = ["run_name=mine", "load_path=start.pt", "model.peft_config.r=8", "objective.name=dpo"]
    base += ["eval_loader=null", "eval_first=false"]
    on_the_page = [span for span in our_spans() if re.match(r"[\w.]+=", span)]
    in_messages = [example.split()[0] for example in Recipe.FOREIGN.values()]
    assert len(on_the_page) > 40
    for setting in sorted({*on_the_page, *in_messages}):
        notices = Notices()
        recipe = load_recipe(ROOT / "yamls/quickstart.yaml", [*base, setting], notices)
        liger_options(recipe, notices)
        read_objective(recipe.objective, notices)
        peft.LoraConfig(**recipe.model.peft_config or {})
        assert not notices.lines(), setting


def test_our_python_names_and_options_exist():
    names = [span for span in our_spans() if span.startswith("liger_lightning.")]
    options = [span.removeprefix("Liger") for span in our_spans() if span.startswith("Liger(")]
    assert names and options
    for name in names:
        assert callable(pkgutil.resolve_name(name.partition("(")[0])), name
    for given in options:
        eval(f"Options{given}", {"Options": liger_lightning.Options})


def assert_shown(shown, printed):
    """The page's lines come in this order. `...` is any text, and a figure with a point may differ."""
    position = 0
    for line in shown.splitlines():
        pattern = re.sub(r"\d+\\\.\d+(e\\[-+]\d+)?", r"[-+.e\\d]+", re.escape(line))
        found = re.compile(pattern.replace(r"\.\.\.", ".*?")).search(printed, position)
        assert found, f"{line}\nis not in\n{printed}"
        position = found.end()


def first_loss(text):
    return float(re.search(r"step 0: held-out loss (\S+)", text)[1])


@pytest.mark.hub
def test_the_tutorial_prints_what_it_shows(tmp_path):
    pytest.importorskip("composer")
    try:
        transformers.AutoConfig.from_pretrained(MODEL)
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "HF_DATASETS_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    environment.pop("TRITON_INTERPRET", None)

    def run(code):
        result = subprocess.run(
            ["bash", "-ec", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    is_whole = os.environ.get("LIGER_TUTORIAL") == "whole"
    (install, _), *steps = STEPS
    assert "pip install" in install
    for code, shown in steps:
        command = "".join(re.findall(r"liger-lightning (train|eval|chat)", code))
        if is_whole or not command:
            assert_shown(shown, run(code))
        elif command == "train":
            printed = run(f"{code.strip()} max_duration=1ba scheduler.t_warmup=0ba")
            assert_shown(re.sub(r"(?m)^step [1-9].*\n", "", shown), printed)
            assert first_loss(printed) == pytest.approx(first_loss(shown), abs=0.01)
        elif command == "eval":
            lenient = re.sub(r"(?m)^trained .*|(?<=\d)  +(?=\d)|(?<=%)  +", "...", shown)
            assert_shown(lenient, scores := run(code))
            assert re.search(rf"loss +{first_loss(printed):.4f} ", scores)
        else:
            assert len(run(code).splitlines()) >= len(shown.splitlines())
