"""docs/images-tutorial.md, followed as a user would."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import PIL.Image
import pytest

from liger_lightning.recipe.config.shipped import SHIPPED
from tests.recipe.support import ROOT, column, cpu_environment
from tests.test_tutorial import assert_shown

PAGE = (ROOT / "docs/images-tutorial.md").read_text()
STEPS = re.findall(r"^```bash\n(.*?)^```\n\n```text\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.slow
def test_a_model_learns_what_only_the_images_tell(tmp_path):
    pytest.importorskip("lightning")
    environment = cpu_environment(tmp_path) | {"XDG_STATE_HOME": str(tmp_path / "state")}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment.pop("TRITON_INTERPRET", None)
    assert len(STEPS) == PAGE.count("```bash")
    for code, shown in STEPS:
        done = subprocess.run(
            ["bash", "-ec", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert_shown(shown, done.stdout)
    assert column(tmp_path / "runs/shapes", "eval_loss")[-1] < 0.25 * math.log(4) / 4

    def content(path):
        return PIL.Image.open(path).tobytes() if path.suffix == ".png" else path.read_bytes()

    drawn, shipped = (
        {x.relative_to(folder): content(x) for x in folder.rglob("*.*")}
        for folder in (tmp_path / "shapes", SHIPPED / "data/shapes")
    )
    assert drawn == shipped
