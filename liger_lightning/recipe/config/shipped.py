"""Finds, lists and copies the recipes that come with the package."""

import shutil
from pathlib import Path

from ..errors import RecipeError

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package in a wheel, beside it in a checkout.
SHIPPED = _PACKAGE / "yamls" if (_PACKAGE / "yamls").is_dir() else _PACKAGE.parent / "yamls"


def find_recipe(name: str | Path) -> Path:
    """Returns the file itself, or else the shipped recipe that `smoke.yaml` or `yamls/smoke.yaml` names."""
    path = Path(name).expanduser()
    if not path.exists() and str(path.parent) in (".", "yamls") and (SHIPPED / path.name).is_file():
        return SHIPPED / path.name
    return path


def listing() -> str:
    """Returns each recipe's name and the first line of its comment."""
    paths = sorted(SHIPPED.glob("*.yaml"))
    width = max(len(path.name) for path in paths)
    titles = (path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ") for path in paths)
    return "\n".join(f"{path.name:{width}}  {title}" for path, title in zip(paths, titles, strict=True))


def copy_to(folder: Path) -> None:
    """Copies every shipped recipe, with the sample data and the tokenizer that they name."""
    try:
        shutil.copytree(SHIPPED, folder, copy_function=shutil.copyfile)
    except OSError as error:
        raise RecipeError(
            f"{folder}: {error.strerror or error}. Name a new folder that you can write."
        ) from None
