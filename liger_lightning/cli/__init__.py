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

from .arguments import build_parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments, rest = build_parser().parse_known_args(argv)
    # argparse stops taking overrides at the first flag.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        build_parser().error(f"unrecognized arguments: {' '.join(rest)}")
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
    from ..recipe import slurm
    from ..recipe.errors import RecipeError

    try:
        slurm.describe_task()
    except RecipeError as error:
        raise _Failure(str(error), 1) from None
    rank = os.environ.get("RANK")  # `check` may be given a world size and no rank.
    return f" (rank {rank})" if rank and os.environ.get("WORLD_SIZE", "1") != "1" else ""


def _report(run_dirs: list[Path], output: Path | None) -> None:
    from ..monitor.report import write_report

    page = output or run_dirs[0] / "report.html"
    # A stranger's folder could point the page at any of the user's files.
    if output is None and page.is_symlink():
        raise _Failure(f"{page} is a link, and is not written through. Name a page with --output.", 1)
    try:
        print(write_report(run_dirs, page))
    except (ValueError, OSError) as error:
        raise _Failure(str(error), 1) from None


def _recipes(folder: Path | None) -> None:
    from ..recipe.config import shipped
    from ..recipe.errors import RecipeError

    try:
        if folder is not None:
            shipped.copy_to(folder)
    except RecipeError as error:
        raise _Failure(str(error), 1) from None
    print(shipped.listing() + (f"\nCopied to {folder}" if folder else ""))


def _run_recipe(arguments: argparse.Namespace) -> None:
    from ..recipe.config.load import load_recipe
    from ..recipe.config.parse import Notices
    from ..recipe.config.redaction import scrub
    from ..recipe.config.shipped import find_recipe
    from ..recipe.errors import RecipeError, Terminated

    path = (
        arguments.run_dir / "recipe.yaml" if arguments.command == "export" else find_recipe(arguments.recipe)
    )
    try:
        notices = Notices()
        # Before torch is imported, so that a typo is reported at once.
        recipe = load_recipe(path, arguments.overrides, notices)
        if arguments.command == "check":
            from ..recipe.check import check

            print(check(recipe, path, notices, arguments.show))
        elif arguments.command == "export":
            from ..recipe.export_run import ExportRequest, export_run

            typed = {override.partition("=")[0] for override in arguments.overrides}
            request = ExportRequest(arguments.step, arguments.output, typed, arguments.trust)
            export_run(recipe, arguments.run_dir.resolve(), notices, request)
        elif arguments.command == "teach":
            from ..recipe.teach import teach

            print(teach(recipe, path, notices, arguments.output, arguments.top_k, arguments.also))
        else:
            from ..recipe.train import train

            train(recipe, path, notices)
    except RecipeError as error:
        raise _Failure(scrub(f"{path}: {error}"), 1) from None
    except Terminated as error:
        raise _Failure(*error.args) from None
