"""Defines the commands and their arguments."""

import argparse
import math
from pathlib import Path

from .. import __version__

_TRUST = "run the code that the recipe names, though the run was not trained by you on this machine"


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(text)


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("give a whole number from 1")
    return int(text)


def _temperature(text: str) -> float:
    if not (float(text) == 0 or 0.01 <= float(text) < math.inf):
        raise argparse.ArgumentTypeError("give 0, or a number from 0.01")
    return float(text)


def _step(text: str) -> str:
    if not (text.isdecimal() or text == "best"):
        raise argparse.ArgumentTypeError("give a step's number, or best")
    return text


def _add_init(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    command.add_argument("data", metavar="DATA", help="a file, a folder or a Hub name")
    job = "settings that you have chosen, such as max_duration=5ep"
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=job)
    command.add_argument("--output", type=Path, metavar="FILE", help="a new file (default: recipe.yaml)")


def _add_run(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "run_dir", type=Path, metavar="RUN", help="a run's folder, an export or a checkpoint"
    )
    job = "keys of the run's recipe, such as where its base model has moved to"
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=job)
    job = "a step, or `best` for the lowest held-out loss (default: the latest)"
    command.add_argument("--step", type=_step, metavar="N", help=job)
    command.add_argument("--trust", action="store_true", help=_TRUST)


def _add_eval(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    command.add_argument(
        "--data", metavar="FILE", help="rows to score (default: those that the run held out)"
    )
    job = "the most answers to generate; 0 for the loss alone (default: 100). Not for GRPO"
    command.add_argument("--answers", type=_count, metavar="N", help=job)
    job = "the most tokens of an answer (default: 16 more than the expected one has)"
    command.add_argument("--max-new-tokens", type=_positive, metavar="N", help=job)
    command.add_argument(
        "--output", type=Path, metavar="FILE", help="also write the figures and answers as JSON"
    )


def _add_chat(command: argparse.ArgumentParser) -> None:
    _add_run(command)
    command.add_argument("--system", metavar="TEXT", help="a system prompt")
    job = "the most tokens of a reply (default: 512)"
    command.add_argument("--max-new-tokens", type=_positive, default=512, metavar="N", help=job)
    job = "above 0, replies are sampled (default: 0, the likeliest token)"
    command.add_argument("--temperature", type=_temperature, default=0.0, metavar="T", help=job)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="liger-lightning",
        description="Finetune Hugging Face models on fused kernels, from YAML recipes.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    job = "write a recipe for a model and its data, which fits this machine"
    _add_init(commands.add_parser("init", help=job, description=job))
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
    job = "score a run's model beside the one that it started from"
    _add_eval(commands.add_parser("eval", help=job, description=job))
    job = "talk to a run's model, a line at a time; an empty line starts a new conversation"
    _add_chat(commands.add_parser("chat", help=job, description=job))
    job = "write one of a run's checkpoints as a Hugging Face folder"
    export = commands.add_parser("export", help=job, description=job)
    export.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    job = "such as callbacks.hf_checkpointer.precision=bfloat16"
    export.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=job)
    job = "a step, or `best` for the lowest held-out loss (default: the latest)"
    export.add_argument("--step", type=_step, metavar="N", help=job)
    job = "a new folder (default: RUN_DIR/hf-ba<N>; without --step, RUN_DIR/hf if the run has none)"
    export.add_argument("--output", type=Path, help=job)
    export.add_argument("--trust", action="store_true", help=_TRUST)
    job = "upload to this repository of the Hugging Face Hub; an export that is up to date is not made again"
    export.add_argument("--push", metavar="REPO", help=job)
    export.add_argument(
        "--public", action="store_true", help="let everyone see the upload (default: private)"
    )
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
