"""Reads a checkpoint, ours or a trainer's, without running its code, and finds damage before it is used."""

import pickle
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from ..config.values import SHARDS_INDEX
from ..errors import RecipeError, first_line
from . import shards, shards_v1, torch_files
from .pieces import StoredWeights, whole

FILE_FORMAT_VERSION = 1
_BLOCK_BYTES = 1 << 24


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            total = zlib.crc32(block, total)
    return total


def find_damage(path: Path, part: slice = slice(None)) -> str | None:
    """Returns what is wrong with a checkpoint, if anything.

    Ranks may each take a `part` of a folder's files.
    """
    if not path.is_dir():
        return _damage_in_archive(path)
    if damage := _damage_in_archive(path / SHARDS_INDEX):
        return damage
    index = _read_file(path / SHARDS_INDEX)
    if index["format_version"] == 1:
        return next(
            filter(None, map(_damage_in_archive, _files_of_format_1(path, index["shards"])[part])), None
        )
    for name, expected in list(index["checksums"].items())[part]:
        if not (path / name).is_file():
            return f"{name} is missing"
        if checksum(path / name) != expected:
            return f"{name} does not match its checksum"
    return None


def _damage_in_archive(path: Path) -> str | None:
    """Returns what is wrong with a torch file, by the CRC-32 of each record, which torch never reads."""
    try:
        with zipfile.ZipFile(path) as archive:
            # `torch.serialization.set_crc32_options(False)` leaves them 0.
            for record in (record for record in archive.infolist() if record.CRC):
                with archive.open(record) as content:
                    while content.read(_BLOCK_BYTES):
                        pass
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError) as error:
        return f"{path.name}: {first_line(error)}"
    return None


def _files_of_format_1(folder: Path, count: int) -> list[Path]:
    return [folder / f"rank{rank}.pt" for rank in range(count)]


def read_checkpoint(path: Path, trusted: bool) -> dict[str, Any]:
    """Returns a checkpoint. Its tensors are read from the disk only where they are used."""
    if not path.is_dir():
        return _read_file(path, trusted)
    index = _read_file(path / SHARDS_INDEX)
    try:
        if index["format_version"] == 1:
            return index | shards_v1.read(
                [_read_file(file) for file in _files_of_format_1(path, index["shards"])]
            )
        return index | shards.read(path, index["trained"])
    except (OSError, RuntimeError, ValueError, KeyError, pickle.UnpicklingError) as error:
        raise RecipeError(f"{path} cannot be read ({first_line(error)}). Use another.") from None


def _read_file(path: Path, trusted: bool = False) -> dict[str, Any]:
    try:
        if trusted:
            state = torch.load(path, map_location="cpu", weights_only=False, mmap=True)
        else:
            state = torch_files.load_file(path)
    except torch_files.HoldsCode:
        raise RecipeError(
            f"{path} holds Python objects, and loading them would run code. If you trust whoever "
            "wrote it, name it in `load_path` and set `load_trusted: true`."
        ) from None
    except (OSError, RuntimeError, EOFError, ImportError, pickle.UnpicklingError) as error:
        raise RecipeError(
            f"{path} cannot be read ({first_line(error)}). Remove it, or use another."
        ) from None
    if not isinstance(state, dict):
        raise RecipeError(f"{path} is not a checkpoint. Name one that a recipe, Composer or Lightning wrote.")
    if state.get("format_version", FILE_FORMAT_VERSION) not in (FILE_FORMAT_VERSION, shards.FORMAT_VERSION):
        raise RecipeError(f"{path} has format version {state['format_version']}. Upgrade liger-lightning.")
    return state


def stored_weights(state: dict[str, Any]) -> StoredWeights:
    """Returns the model's part of our checkpoint, Composer's or Lightning's, or a bare state dict."""
    return state.get("weights") or state.get("state", {}).get("model") or state.get("state_dict") or state


def fitting_weights(
    stored: StoredWeights, needed: Collection[str], shapes: Mapping[str, torch.Size], path: Path | None
) -> StoredWeights:
    """Returns the stored weights by the model's names, on which a trainer's wrapper may have put a prefix."""
    first = next(iter(needed))
    prefix = min((name.removesuffix(first) for name in stored if name.endswith(first)), key=len, default="")
    weights = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
    problems = [f"it lacks {name}" for name in needed if name not in weights]
    for name, value in weights.items():
        if name not in shapes:
            problems.append(f"the model has no {name}")
        elif value.shape != shapes[name]:
            problems.append(f"{name} is {tuple(value.shape)} there and {tuple(shapes[name])} here")
    if problems:
        raise RecipeError(
            f"{path} does not fit the recipe's model: {problems[0]}. Use the model that wrote it."
        )
    return weights


def load_weights(model: torch.nn.Module, stored: StoredWeights, path: Path | None) -> None:
    """Loads weights into a model that is not sharded. Every trained weight must be there."""
    own = model.state_dict()
    needed = [name for name, weight in model.named_parameters() if weight.requires_grad]
    for name, value in fitting_weights(stored, needed, {n: x.shape for n, x in own.items()}, path).items():
        own[name].copy_(whole(value))
