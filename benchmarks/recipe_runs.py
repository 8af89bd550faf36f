"""Runs a recipe inside a worker, through the command line's own entry point."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from liger_lightning import cli

from .processes import Result

TRAINERS = ["composer", "lightning"]
_MODULES = {"composer": "composer", "lightning": "lightning.pytorch"}


def imports_for(trainers: list[str]) -> list[str]:
    runners = [name for t in trainers for name in (_MODULES[t], f"liger_lightning.recipe.run.{t}_runner")]
    return ["transformers.models.llama.modeling_llama", "liger_lightning.recipe.train", *runners]


def run_recipe(settings: dict[str, Any], liger: bool, folder: Path) -> Result:
    """Train with clipping and no export. Returns each step's loss."""
    folder.mkdir()
    os.environ["HF_DATASETS_CACHE"] = str(folder.parent / "tokens")
    algorithms = {"gradient_clipping": {"clipping_threshold": 1.0}} | ({"liger": {}} if liger else {})
    fixed = {
        "run_dir": str(folder / "run"),
        "algorithms": algorithms,
        "callbacks": {"hf_checkpointer": False},
    }
    (folder / "recipe.yaml").write_text(json.dumps(settings | fixed | {"progress_bar": False}))
    with (folder / "errors").open("w") as errors, contextlib.redirect_stderr(errors):
        status = cli.main(["train", str(folder / "recipe.yaml")])
    if status:
        raise RuntimeError((folder / "errors").read_text().rpartition("recipe.yaml: ")[2])
    rewrite = json.loads((folder / "run/rewrite.json").read_text())
    expected = "triton" if torch.cuda.is_available() else "torch"
    if liger and not (rewrite["backend"] == expected and rewrite["fused"]):
        raise RuntimeError(f"Liger was to run on the {expected} back end, but reported {rewrite}.")
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return {"losses": [row["loss"] for row in rows], "backend": rewrite["backend"], "fused": rewrite["fused"]}


def trl_settings() -> dict[str, object]:
    """Returns what lets TRL's trainer run beside a recipe: the same precision, and nothing that slows it."""
    on_gpu = torch.cuda.is_available()
    quiet: dict[str, object] = {"gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    return quiet | {"bf16": on_gpu, "use_cpu": not on_gpu}
