"""Checkpoints: one file a step, the same under both trainers, read without running its pickle."""

import datetime
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import RecipeError, first_line
from .storage import PARTIAL, atomically

FORMAT_VERSION = 1
_NAME = re.compile(r"ba(\d+)\.pt")


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep

    def all(self) -> list[Path]:
        """Oldest first."""
        steps = {path: _NAME.fullmatch(path.name) for path in self.folder.glob("ba*.pt")}
        return [path for _, path in sorted((int(match[1]), path) for path, match in steps.items() if match)]

    def latest(self) -> Path | None:
        return next(reversed(self.all()), None)

    def save(self, step: int, state: dict[str, Any]) -> Path:
        path = self.folder / f"ba{step}.pt"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for abandoned in self.folder.glob(f"ba*.pt{PARTIAL}"):
                abandoned.unlink()
            with atomically(path) as partial, partial.open("wb") as file:
                torch.save({"format_version": FORMAT_VERSION, "step": step, **state}, file)
        except (OSError, RuntimeError) as error:  # torch's writer turns a full disk into the second.
            cause = first_line(error.__context__ or error)
            kept = (
                f"The last good checkpoint is {self.latest()}" if self.latest() else "There is no earlier one"
            )
            raise RecipeError(
                f"{path} could not be written ({cause}). {kept}. "
                "Free some space, then rerun with autoresume=true."
            ) from None
        if self._keep > 0:
            for old in self.all()[: -self._keep]:
                old.unlink()
        return path


def read_checkpoint(path: Path, trusted: bool) -> dict[str, Any]:
    # Plain data that Composer's checkpoints hold beside their tensors.
    array_builder: Any = np.zeros(0).__reduce__()[0]
    harmless: list[Any] = [
        datetime.timedelta,
        datetime.datetime,
        torch.torch_version.TorchVersion,
        np.ndarray,
        np.dtype,
        type(np.dtype(np.uint32)),
        *((array_builder, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    ]
    try:
        with torch.serialization.safe_globals(harmless):
            state = torch.load(path, map_location="cpu", weights_only=not trusted, mmap=True)
    except pickle.UnpicklingError:
        raise RecipeError(
            f"{path} holds Python objects, and loading them would run code. If you trust whoever "
            "wrote it, name it in `load_path` and set `load_trusted: true`."
        ) from None
    except (OSError, RuntimeError, EOFError, ImportError) as error:
        raise RecipeError(
            f"{path} cannot be read ({first_line(error)}). Remove it, or use another."
        ) from None
    if not isinstance(state, dict):
        raise RecipeError(f"{path} is not a checkpoint. Name one that a recipe, Composer or Lightning wrote.")
    if state.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise RecipeError(f"{path} has format version {state['format_version']}. Upgrade liger-lightning.")
    return state


def trained_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict without frozen weights, which the recipe builds again."""
    frozen = {
        name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad
    }
    return {name: value for name, value in model.state_dict().items() if name not in frozen}


def stored_weights(state: dict[str, Any]) -> dict[str, Any]:
    """The model's part of our checkpoint, Composer's or Lightning's, or a bare state dict."""
    return state.get("weights") or state.get("state", {}).get("model") or state.get("state_dict") or state


def load_weights(model: torch.nn.Module, stored: dict[str, Any], path: Path) -> None:
    """Every trained weight must be there. A trainer's wrapper may have put a prefix on the names."""
    needed = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    first = next(iter(needed))
    prefix = min((name.removesuffix(first) for name in stored if name.endswith(first)), key=len, default="")
    weights = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
    own = model.state_dict()
    problems = [f"it lacks {name}" for name in needed if name not in weights]
    for name, value in weights.items():
        if name not in own:
            problems.append(f"the model has no {name}")
        elif value.shape != own[name].shape:
            problems.append(f"{name} is {tuple(value.shape)} there and {tuple(own[name].shape)} here")
    if problems:
        raise RecipeError(
            f"{path} does not fit the recipe's model: {problems[0]}. Use the model that wrote it."
        )
    model.load_state_dict(weights, strict=False)
