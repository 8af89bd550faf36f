"""Implements the `liger-lightning` command.

Heavy imports wait until a command needs them, so `--help` is instant.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

__all__ = ["main"]


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(text)


def _step(text: str) -> str:
    if not (text.isdecimal() or text == "best"):
        raise argparse.ArgumentTypeError("give a step's number, or best")
    return text


def _parser() -> argparse.ArgumentParser:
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


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments, rest = _parser().parse_known_args(argv)
    # argparse stops taking overrides at the first flag.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        _parser().error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides = [*arguments.overrides, *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Data and paths get printed, and the terminal's encoding may not hold them.
        sys.stdout.reconfigure(errors="backslashreplace")
    rank = ""
    try:
        if arguments.command == "report":
            _report(arguments.run_dirs, arguments.output)
        elif arguments.command == "recipes":
            _recipes(arguments.copy)
        else:
            rank = _rank()  # Now, since Lightning's teardown removes WORLD_SIZE.
            _run_recipe(arguments)
        return 0
    except KeyboardInterrupt:
        message, status = "interrupted", 128 + signal.SIGINT
    except _Failure as failure:
        message, status = failure.args
    print(f"liger-lightning{rank}: {message}", file=sys.stderr, flush=True)
    return status


class _Failure(Exception):
    """A command has failed. The arguments are a message and an exit status."""


def _rank() -> str:
    from .recipe import slurm
    from .recipe.errors import RecipeError

    try:
        slurm.describe_task()
    except RecipeError as error:
        raise _Failure(str(error), 1) from None
    rank = os.environ.get("RANK")  # `check` may be given a world size and no rank.
    return f" (rank {rank})" if rank and os.environ.get("WORLD_SIZE", "1") != "1" else ""


def _report(run_dirs: list[Path], output: Path | None) -> None:
    from .monitor.report import write_report

    page = output or run_dirs[0] / "report.html"
    # A stranger's folder could point the page at any of the user's files.
    if output is None and page.is_symlink():
        raise _Failure(f"{page} is a link, and is not written through. Name a page with --output.", 1)
    try:
        print(write_report(run_dirs, page))
    except (ValueError, OSError) as error:
        raise _Failure(str(error), 1) from None


def _recipes(folder: Path | None) -> None:
    from .recipe.config import shipped
    from .recipe.errors import RecipeError

    try:
        if folder is not None:
            shipped.copy_to(folder)
    except RecipeError as error:
        raise _Failure(str(error), 1) from None
    print(shipped.listing() + (f"\nCopied to {folder}" if folder else ""))


def _run_recipe(arguments: argparse.Namespace) -> None:
    from .recipe.config.load import load_recipe
    from .recipe.config.parse import Notices
    from .recipe.config.redaction import scrub
    from .recipe.config.shipped import find_recipe
    from .recipe.errors import RecipeError, Terminated

    path = (
        arguments.run_dir / "recipe.yaml" if arguments.command == "export" else find_recipe(arguments.recipe)
    )
    try:
        notices = Notices()
        # Before torch is imported, so that a typo is reported at once.
        recipe = load_recipe(path, arguments.overrides, notices)
        if arguments.command == "check":
            from .recipe.check import check

            print(check(recipe, path, notices, arguments.show))
        elif arguments.command == "export":
            from .recipe.export_run import ExportRequest, export_run

            typed = {override.partition("=")[0] for override in arguments.overrides}
            request = ExportRequest(arguments.step, arguments.output, typed, arguments.trust)
            export_run(recipe, arguments.run_dir.resolve(), notices, request)
        elif arguments.command == "teach":
            from .recipe.teach import teach

            print(teach(recipe, path, notices, arguments.output, arguments.top_k, arguments.also))
        else:
            from .recipe.train import train

            train(recipe, path, notices)
    except RecipeError as error:
        raise _Failure(scrub(f"{path}: {error}"), 1) from None
    except Terminated as error:
        raise _Failure(*error.args) from None
