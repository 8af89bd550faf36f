"""Reads any part of any weight, alone, from a pretrained model's files."""

import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from ..._compat.checkpoints import as_published
from ..config.schema import Model
from ..storage import torch_files
from ..storage.pieces import LazyTensor, whole
from .models import find_file


@dataclass
class StoredTensor(LazyTensor):
    """This is one tensor of a safetensors file."""

    path: Path
    key: str
    shape: torch.Size
    dtype: str  # As safetensors names them, fp32 is F32 and the FP8 types start with F8.

    def rows(self, first: int, count: int) -> Tensor:
        # Opened for each read, since pages that were read stay resident for as long as it is open.
        with safe_open(self.path, "pt") as file:
            return (
                file.get_slice(self.key)[first : first + count] if self.shape else file.get_tensor(self.key)
            )


@dataclass
class _MappedTensor(StoredTensor):
    """This is one tensor of a .bin file."""

    mapped: Tensor

    def rows(self, first: int, count: int) -> Tensor:
        value = self.mapped[first : first + count] if self.shape else self.mapped
        return value.clone(memory_format=torch.contiguous_format)


def _safetensors_in(path: Path) -> Iterator[StoredTensor]:
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            stored = file.get_slice(key)
            yield StoredTensor(path, key, torch.Size(stored.get_shape()), stored.get_dtype())


def _torch_tensors_in(path: Path) -> Iterator[StoredTensor]:
    content = torch_files.load_file(path)
    for key, value in content.items() if isinstance(content, dict) else ():
        if isinstance(value, Tensor):
            dtype = str(value.dtype).replace("torch.float", "F")
            yield _MappedTensor(path, key, value.shape, dtype, value)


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


def _weight_files(settings: Model, name: str) -> list[Path]:
    """Returns the file of that name, or the shards that its index lists."""
    if path := find_file(settings, name):
        return [path]
    index = find_file(settings, f"{name}.index.json")
    shards = set(json.loads(index.read_bytes())["weight_map"].values()) if index else ()
    return [path for shard in sorted(shards) if (path := find_file(settings, shard))]


class PretrainedFiles:
    """Lists a model's safetensors files, or else its .bin files.

    It is empty if none open, and transformers then says what is wrong.
    """

    def __init__(self, settings: Model) -> None:
        self.stored: dict[str, StoredTensor] = {}
        with suppress(SafetensorError, pickle.UnpicklingError, ValueError, KeyError):
            for name, read in ((SAFE_WEIGHTS_NAME, _safetensors_in), (WEIGHTS_NAME, _torch_tensors_in)):
                if paths := _weight_files(settings, name):
                    self.stored = {tensor.key: tensor for path in paths for tensor in read(path)}
                    break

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
