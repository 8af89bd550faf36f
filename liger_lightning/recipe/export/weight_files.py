"""Writes a model's safetensors files one after another, so that the host holds one file's tensors at most."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .merging import Tensors


class WeightFiles:
    """Writes the files through `skeleton`, which gives the tensors the keys that its family publishes.

    The tensors that `keys` names get those keys instead.
    """

    def __init__(
        self, skeleton: PreTrainedModel, folder: Path, file_bytes: int, keys: dict[str, str]
    ) -> None:
        self._keys, self._renamed = keys, dict[str, Tensor]()
        self._skeleton, self._folder, self._file_bytes = skeleton, folder, file_bytes
        self._waiting: Tensors = {}
        self._files: list[Path] = []
        self._total_bytes = 0
        tensors, firsts = skeleton.state_dict(keep_vars=True), dict[int, str]()
        self._first_names = {name: firsts.setdefault(id(x), name) for name, x in tensors.items()}

    def first_name(self, name: str) -> str:
        """Returns the name under which a tied weight is stored."""
        return self._first_names.get(name, name)

    def add(self, tensors: Tensors) -> None:
        """Takes tensors to write. Those that are tied, or that files store as one, must come together."""
        if tensors and self._waiting and _bytes(self._waiting) + _bytes(tensors) > self._file_bytes:
            self._flush()
        tied = {name: first for name in tensors if (first := self.first_name(name)) != name}
        if all(torch.equal(tensors[name], tensors[first]) for name, first in tied.items()):
            tensors = {name: x for name, x in tensors.items() if name not in tied}
        else:  # An adapter or a trained copy has moved one of them.
            config = self._skeleton.config
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        self._waiting |= {name: x for name, x in tensors.items() if name not in self._keys}
        self._renamed |= {self._keys[name]: x for name, x in tensors.items() if name in self._keys}

    def finish(self, extras: Iterable[tuple[str, Tensor]]) -> None:
        """Adds `extras` under the very names that they have, then names the files and writes their index."""
        self._flush()
        for key, value in itertools.chain(self._renamed.items(), extras):
            if self._waiting and _bytes(self._waiting) + value.nbytes > self._file_bytes:
                self._flush(as_named=True)
            self._waiting[key] = value
        if self._waiting:
            self._flush(as_named=True)
        if len(self._files) == 1:
            self._files[0].rename(self._folder / SAFE_WEIGHTS_NAME)
            return
        places: dict[str, str] = {}
        for number, path in enumerate(self._files, 1):
            name = f"model-{number:05}-of-{len(self._files):05}.safetensors"
            with safe_open(path.rename(self._folder / name), "pt") as file:
                places |= dict.fromkeys(file.keys(), name)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
        (self._folder / SAFE_WEIGHTS_INDEX_NAME).write_text(
            json.dumps(index, indent=2, sort_keys=True) + "\n"
        )

    def _flush(self, as_named: bool = False) -> None:
        tensors, self._waiting = self._waiting, {}
        self._total_bytes += _bytes(tensors)
        written = self._folder / SAFE_WEIGHTS_NAME
        if as_named:
            save_file(tensors, written, {"format": "pt"})
        else:
            self._skeleton.save_pretrained(self._folder, state_dict=tensors, max_shard_size=2**62)
        self._files.append(written.rename(self._folder / f"{len(self._files)}.part"))


def _bytes(tensors: Tensors) -> int:
    return sum(x.nbytes for x in tensors.values())
