"""Defines the commands and their arguments."""

import argparse
from pathlib import Path


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(text)


def _step(text: str) -> str:
    if not (text.isdecimal() or text == "best"):
        raise argparse.ArgumentTypeError("give a step's number, or best")
    return text


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="liger-lightning",
        description="Finetune Hugging Face models on fused kernels, from YAML recipes.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, job in (
        ("train", "train a recipe; also works under `composer` and `torchrun`"),
        ("check", "validate a recipe and print its plan, without loading weights"),
        ("teach", "store the top-k outputs of a recipe's `objective.teacher` on its data"),
    ):
        command = commands.add_parser(name, help=job, description=job)
        command.add_argument(
            "recipe", metavar="RECIPE.yaml", help="a file, or a shipped one such as smoke.yaml"
        )
        command.add_argument(
            "overrides",
            nargs="*",
            default=[],
            metavar="key=value",
            help="such as optimizer.lr=1e-5; key=null removes a key",
        )
        if name == "check":
            job = "print the first N rows as they will be trained, with their targets marked"
            command.add_argument("--show", type=_count, default=0, metavar="N", help=job)
    command.add_argument("--output", type=Path, required=True, help="a new folder for the Parquet files")
    command.add_argument("--top-k", type=int, default=10, help="logits to keep for each token (default: 10)")
    command.add_argument(
        "--also", action="append", default=[], metavar="TEACHER", help="a further teacher; may be repeated"
    )
    job = "write one of a run's checkpoints as a Hugging Face folder"
    export = commands.add_parser("export", help=job, description=job)
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    job = "such as callbacks.hf_checkpointer.precision=bfloat16"
    export.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=job)
    job = "a step, or `best` for the lowest held-out loss (default: the latest)"
    export.add_argument("--step", type=_step, metavar="N", help=job)
    job = "a new folder (default: RUN_DIR/hf-ba<N>; without --step, RUN_DIR/hf if the run has none)"
    export.add_argument("--output", type=Path, help=job)
    job = "run the code that the recipe names, though the run was not trained by you on this machine"
    export.add_argument("--trust", action="store_true", help=job)
    job = "list the shipped recipes, or copy them"
    shipped = commands.add_parser("recipes", help=job, description=job)
    shipped.add_argument("--copy", type=Path, metavar="FOLDER", help="a new folder for them and their data")
    job = "plots and a summary of one run, or several side by side"
    report = commands.add_parser("report", help=job, description=job)
    report.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR")
    report.add_argument(
        "--output", type=Path, help="the HTML page (default: report.html in the first RUN_DIR)"
    )
    return parser
