"""What every benchmark's output shares."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def save_results(path: Path, results: list[dict[str, Any]]) -> None:
    """Whole or not at all, because a run may be stopped at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "results": results}) + "\n")
    partial.replace(path)


def load_results(path: Path) -> list[dict[str, Any]]:
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} cannot be read: {error}") from None
    if not isinstance(stored, dict) or stored.get("format_version") != FORMAT_VERSION:
        raise SystemExit(f"{path} holds no results of format {FORMAT_VERSION}. Name a file that a run wrote.")
    return stored["results"]


def publish(path: Path, *sections: str) -> None:
    text = "\n\n".join(filter(None, sections))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")
    print(f"\n{text}\n\nWritten to {path.parent}", flush=True)


def report_failure(name: str, result: dict[str, Any]) -> None:
    print(f"{name} FAILED: {result['error']}\n{result['details'][-700:]}", flush=True)
