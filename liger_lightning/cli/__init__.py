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
            _run(arguments)
        return 0
    except KeyboardInterrupt:
        message, status = "interrupted", 128 + signal.SIGINT
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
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


def _run(arguments: argparse.Namespace) -> None:
    """Runs a command that reads a recipe. A mistake is reported with the file or folder that it is about."""
    from ..recipe.config.redaction import scrub
    from ..recipe.config.shipped import find_recipe
    from ..recipe.errors import RecipeError, Terminated

    subject = find_recipe(arguments.recipe) if "recipe" in arguments else vars(arguments).get("run_dir")
    try:
        if subject is None:
            from ..recipe.init.command import init

            print(init(arguments.model, arguments.data, arguments.output, arguments.overrides))
        elif "recipe" in arguments:
            _use_recipe(subject, arguments)
        else:
            _use_run(subject, arguments)
    except RecipeError as error:
        raise _Failure(scrub(f"{subject}: {error}" if subject else str(error)), 1) from None
    except Terminated as error:
        raise _Failure(*error.args) from None


def _use_recipe(path: Path, arguments: argparse.Namespace) -> None:
    from ..recipe.config.load import load_recipe
    from ..recipe.config.parse import Notices

    # Before torch is imported, so that a typo is reported at once.
    recipe = load_recipe(path, arguments.overrides, notices := Notices())
    if arguments.command == "check":
        from ..recipe.check import check

        print(check(recipe, path, notices, arguments.show))
    elif arguments.command == "teach":
        from ..recipe.teach import teach

        print(teach(recipe, path, notices, arguments.output, arguments.top_k, arguments.also))
    else:
        from ..recipe.train import train

        train(recipe, path, notices)


def _use_run(path: Path, arguments: argparse.Namespace) -> None:
    if arguments.command == "export":
        from ..recipe.export_run import ExportRequest, export_command

        asked = ExportRequest(arguments.step, arguments.output, arguments.overrides, arguments.trust)
        export_command(path.resolve(), asked, arguments.push, arguments.public)
        return
    from ..recipe.trained_run.chat import ChatOptions, chat
    from ..recipe.trained_run.evaluate import evaluate
    from ..recipe.trained_run.stored_run import RunRequest

    request = RunRequest(path, arguments.step, arguments.overrides, arguments.trust)
    if arguments.command == "eval":
        evaluate(request, arguments.data, arguments.output, arguments.answers, arguments.max_new_tokens)
    else:
        chat(request, ChatOptions(arguments.system, arguments.max_new_tokens, arguments.temperature))
