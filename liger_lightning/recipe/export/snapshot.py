"""Keeps a copy of the tokenizer, config and processor that a run started with, for all its exports."""

import copy
import hashlib
import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..config.data import Tokenizer
from ..config.schema import Recipe
from ..data.feed import Feed
from ..errors import RecipeError
from ..model import models
from ..model.spec import ModelSpec
from ..storage.ownership import listed_files
from . import companions
from .failures import explained
from .publishing import drafting, publish

FOLDER = "snapshot"
_CONFIG = "config.json"
_ROWS, _ROWS_FORMAT = ".rows.json", 1
# These would change which model a folder loads as, or are no part of it.
_NOT_COPIED = re.compile(r"\..*|adapter_.*|config\.json|.*\.(safetensors|bin|index\.json|kept)")
# These describe a base model's files, and not the model.
_OF_THE_FILES = ("quantization_config", "transformers_weights", "auto_map")
_OTHER_TOKENIZER = {"tokenizer", "tokenizer.name", "tokenizer.kwargs.revision", "tokenizer.kwargs.subfolder"}
# These say where and how a tokenizer's files are got, and change nothing in it.
_FETCHING = ("trust_remote_code", "revision", "subfolder", "cache_dir", "local_files_only", "force_download")


def exists(folder: Path) -> bool:
    return _CONFIG in listed_files(folder)


def take(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, feed: Feed) -> dict[str, bytes]:
    """Returns the files by name. This is the step that may need the Hub."""
    try:
        with explained(), tempfile.TemporaryDirectory() as name:
            companions.write(folder := Path(name), spec, tokenizer, feed)
            spec.config.to_json_file(folder / _CONFIG)
            companions.drop_secrets(folder / _CONFIG)
            (folder / _ROWS).write_text(_rows_record(feed))
            paths = filter(Path.is_file, folder.rglob("*"))
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except RecipeError as error:
        raise RecipeError(f"the tokenizer and processor could not be kept for the export: {error}") from None


def _rows_record(feed: Feed) -> str:
    rows = np.unique(np.concatenate([tokenised.fingerprints for tokenised in feed.sets]))
    return json.dumps({"format_version": _ROWS_FORMAT, "sha256": hashlib.sha256(rows).hexdigest()}) + "\n"


def has_other_rows(folder: Path, feed: Feed) -> bool:
    """Returns whether the run is known to have trained on other rows than these."""
    return (folder / _ROWS).is_file() and (folder / _ROWS).read_bytes() != _rows_record(feed).encode()


def store(folder: Path, files: dict[str, bytes], run_id: str | None = None) -> None:
    with drafting(folder) as draft:
        for name, content in files.items():
            _write(draft / name, content)
        publish(draft, folder, run_id)


def copy_into(export: Path, folder: Path) -> None:
    """Copies all that an export takes from the snapshot in `folder`.

    That is neither a file that the user has added, nor a link, by which a stranger's snapshot could bring
    this machine's files into an export.
    """
    if not exists(folder):
        raise RecipeError(f"{folder} is gone")
    for name, path in listed_files(folder).items():
        if not _NOT_COPIED.fullmatch(path.name):
            _write(export / name, path.read_bytes())


def choose_tokenizer(recipe: Recipe, stored: Path, overridden: Collection[str]) -> bool:
    """Points the recipe at the snapshot's tokenizer, unless the command line names another.

    Returns whether the snapshot is exported as it is. The recipe's own keywords have done their work in it.
    """
    if not exists(stored) or not _OTHER_TOKENIZER.isdisjoint(overridden):
        return False
    given = recipe.tokenizer.kwargs
    typed = {key.split(".")[2] for key in overridden if key.startswith("tokenizer.kwargs.")}
    changes = {
        key: value
        for key, value in given.items()
        if (key in typed or "tokenizer.kwargs" in overridden)
        and not (key in _FETCHING or models.is_login(key, value))
    }
    trust = {key: value for key, value in given.items() if key == "trust_remote_code"}
    recipe.tokenizer = Tokenizer(name=str(stored), kwargs=trust | changes)
    return not changes


def restore_config(spec: ModelSpec, folder: Path) -> None:
    """Gives `spec` the config that the run started with, if the base's has changed since."""
    now = json.loads(spec.config.to_json_string())
    with explained():
        stored = json.loads((folder / _CONFIG).read_bytes())
        values = {key: value for key, value in stored.items() if key not in _OF_THE_FILES}
        values |= {key: now[key] for key in (*_OF_THE_FILES, "transformers_version") if key in now}
        if values == now:
            return
        source, spec.config = spec.config.name_or_path, type(spec.config).from_dict(values)
        spec.config.name_or_path = source
    base = models.build_model(spec.settings, copy.deepcopy(spec.config), torch.device("meta"))
    with torch.device("meta"):
        spec.skeleton = spec.adapt(base)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
