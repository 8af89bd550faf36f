"""Reads any part of any weight, alone, from a pretrained model's files."""

import json
import os
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..._compat.checkpoints import as_published
from ..config.schema import Model
from ..errors import RecipeError, first_line
from ..storage.pieces import LazyTensor, whole
from .models import hub_options


def find_file(settings: Model, name: str) -> Path | None:
    """Returns a file of the model's folder or Hub repository, or None if it has no such file.

    An outage is an error, once the Hub's client has given up trying again.
    """
    source, options = str(settings.pretrained_model_name_or_path), hub_options(settings)
    if os.path.isdir(source):
        return path if (path := Path(source, name)).is_file() else None
    try:
        return Path(hf_hub_download(source, name, **options))
    except LocalEntryNotFoundError as error:
        # The cache remembers which files a repository lacked.
        is_known = try_to_load_from_cache(source, name, revision=options["revision"]) is not None
        # A mirror answers 404 without the header by which the Hub's client knows a missing file.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if is_known or status == HTTPStatus.NOT_FOUND or constants.HF_HUB_OFFLINE:
            return None
        problem = first_line(error.__cause__ or error)
    except EntryNotFoundError:
        return None
    except Exception as error:  # The client's errors have no common class.
        problem = first_line(error)
    raise RecipeError(
        f"{name} of {source} could not be fetched from the Hub ({problem}). Check the name, the network and "
        "`hf auth login`, then try again. If the model is all in the cache, set HF_HUB_OFFLINE=1."
    )


@dataclass
class StoredTensor(LazyTensor):
    """This is one tensor of a safetensors file."""

    path: Path
    key: str
    shape: torch.Size
    dtype: str  # This is safetensors' name for it, such as BF16.

    def rows(self, first: int, count: int) -> Tensor:
        # Opened for each read, since pages that were read stay resident for as long as it is open.
        with safe_open(self.path, "pt") as file:
            return (
                file.get_slice(self.key)[first : first + count] if self.shape else file.get_tensor(self.key)
            )


@dataclass
class _Rearranged(LazyTensor):
    """This is a weight that the files hold in another form, as they do experts: a tensor for each."""

    model: nn.Module
    name: str
    shape: torch.Size
    parts: dict[str, StoredTensor]

    def run(self, start: int, length: int) -> Tensor:
        # Rearranging the positions as the values were tells where each stored value belongs.
        count = self.shape.numel()
        positions = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64, device="cpu")
        values = torch.empty(length, dtype=torch.float32, device="cpu")
        for key, places in as_published(self.model, {self.name: positions.view(self.shape)}).items():
            if (wanted := (places >= start) & (places < start + length)).any():
                values[places[wanted] - start] = whole(self.parts[key])[wanted].float()
        return values


class PretrainedFiles:
    """Lists a model's safetensors files.

    It is empty if none open, and transformers then says what is wrong.
    """

    def __init__(self, settings: Model) -> None:
        self.stored: dict[str, StoredTensor] = {}
        paths = [find_file(settings, SAFE_WEIGHTS_NAME)]
        try:
            if paths == [None] and (index := find_file(settings, SAFE_WEIGHTS_INDEX_NAME)):
                names = set(json.loads(index.read_bytes())["weight_map"].values())
                paths = [find_file(settings, name) for name in sorted(names)]
            for path in filter(None, paths):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (it is no dict)
                        stored = file.get_slice(key)
                        shape = torch.Size(stored.get_shape())
                        self.stored[key] = StoredTensor(path, key, shape, stored.get_dtype())
        except (SafetensorError, ValueError, KeyError):
            self.stored = {}

    def find(self, model: nn.Module, name: str, shape: torch.Size) -> LazyTensor | None:
        """Returns the model's tensor of that name, if the files hold all of it and it can be read alone."""
        on_meta = torch.empty(shape, device="meta")
        try:
            published = as_published(model, {name: on_meta})
        except (RuntimeError, ValueError, KeyError, IndexError):  # It is stored joined with others.
            return None
        for form in (published, {name: on_meta}):
            parts = {key: part for key, x in form.items() if (part := self._part(model, key, x.shape))}
            if len(parts) == len(form) and sum(x.numel() for x in form.values()) == shape.numel():
                is_plain = next(iter(form.values())) is on_meta
                return next(iter(parts.values())) if is_plain else _Rearranged(model, name, shape, parts)
        return None

    def _part(self, model: nn.Module, key: str, shape: torch.Size) -> StoredTensor | None:
        part = self.stored.get(key) or self.stored.get(key.removeprefix(f"{model.base_model_prefix}."))
        # FP8 values mean nothing without their scales.
        return part if part and part.shape == shape and not part.dtype.startswith("F8") else None
