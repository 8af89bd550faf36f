"""docs/images-tutorial.md, followed as a user would."""

import math
import re
import shlex
import subprocess
import sys

import PIL.Image

from liger_lightning.recipe.config.shipped import SHIPPED
from tests.recipe.support import ROOT, column
from tests.test_tutorial import assert_shown

PAGE = (ROOT / "docs/images-tutorial.md").read_text()
STEPS = re.findall(r"^```bash\n(.*?)^```\n\n```text\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def follow(code, work, capsys):
    """Returns what a block prints. Whatever imports torch runs in this process, since that is so slow."""
    if script := re.fullmatch(r"python - <<'END'\n(.*)END\n", code, re.DOTALL):
        exec(script[1], {})
        return capsys.readouterr().out
    printed = ""
    for program, *arguments in map(shlex.split, code.replace("\\\n", "").splitlines()):
        if program == "liger-lightning":
            assert work.command(*arguments) == 0, work.err
            printed += work.out
        else:
            printed += subprocess.check_output(
                [sys.executable if program == "python" else program, *arguments], text=True
            )
    return printed


def test_a_model_learns_what_only_the_images_tell(work, tmp_path, capsys):
    assert len(STEPS) == PAGE.count("```bash")
    for code, shown in STEPS:
        assert_shown(shown, follow(code, work, capsys))
    assert column(tmp_path / "runs/shapes", "eval_loss")[-1] < 0.25 * math.log(4) / 4

    def content(path):
        return PIL.Image.open(path).tobytes() if path.suffix == ".png" else path.read_bytes()

    drawn, shipped = (
        {x.relative_to(folder): content(x) for x in folder.rglob("*.*")}
        for folder in (tmp_path / "shapes", SHIPPED / "data/shapes")
    )
    assert drawn == shipped
