"""Lets a worker run another checkout of this package, such as an earlier release."""

import importlib
import subprocess
import sys
from pathlib import Path

PACKAGE = "liger_lightning"
ROOT = Path(__file__).parents[1]


def locate(source: str, scratch: Path) -> tuple[str, Path]:
    """Returns a label and a folder for `source`, which is a folder or a git revision."""
    if Path(source).is_dir():
        folder = Path(source).resolve()
        if not (folder / PACKAGE / "__init__.py").is_file():
            raise SystemExit(f"{source} has no {PACKAGE}/__init__.py. Name the root of a checkout.")
        return folder.name, folder
    folder, archive = scratch / "checkout", scratch / "checkout.tar"
    folder.mkdir()
    try:
        command = ["git", "archive", f"--output={archive}", "--end-of-options", source, PACKAGE]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = str(getattr(error, "stderr", error)).strip()
        raise SystemExit(f"{source} is neither a folder nor a git revision of {PACKAGE}: {reason}") from None
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return source, folder


def import_package(folder: Path | None) -> None:
    """Imports the package from `folder`, or from its usual place if that is None."""
    if folder:
        sys.path.insert(0, str(folder))
    found = Path(importlib.import_module(PACKAGE).__path__[0])
    if folder and found != folder / PACKAGE:
        raise RuntimeError(f"{PACKAGE} was already imported from {found}, so {folder} cannot be timed.")
