"""Writes the page and the terminal summary of `liger-lightning report`."""

from pathlib import Path

from ..._compat.extras import install_command
from .runs import read_runs
from .summary import terminal_summary


def write_report(run_dirs: list[Path], output: Path) -> str:
    """Writes one self-contained HTML page and returns the summary. A user's mistake is a ValueError."""
    runs, output = read_runs([Path(folder) for folder in run_dirs]), Path(output)
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise ValueError(
            f"{output} exists and is not an HTML file. Name the page to write, such as report.html."
        )
    try:
        from .page import render
    except ModuleNotFoundError as error:
        raise ValueError(f"The report needs {error.name}. Run: {install_command('recipes')}") from error

    page = render(runs)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ValueError(
            f"Cannot write {output}: {error.strerror}. Choose another place for the page."
        ) from error
    return f"{terminal_summary(runs)}\n\nReport: {output.absolute()}"
