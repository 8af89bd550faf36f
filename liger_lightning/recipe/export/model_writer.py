"""Turns the trained model's tensors into the files of a plain transformers model, a layer at a time."""

import re
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from ..._compat.checkpoints import fp32_patterns
from ..model import four_bit
from ..model.models import auto_class
from ..model.towers import find_wrapper
from ..storage.pieces import LazyTensor, whole
from . import companions, transformers4
from .base_files import BaseFiles
from .export_format import ExportFormat, plain_skeleton
from .merging import Tensors, without_adapters
from .rounding import to_host
from .trained import TrainedModel
from .weight_files import WeightFiles

_SMALLEST_FILE, _LARGEST_FILE = 1 << 25, 5 * 10**9
_FILES_FOR_EACH_SHARD = 4


class ModelWriter:
    """Writes a plain model on rank 0. `prefix` stands before the base model's names in the trained one."""

    def __init__(self, form: ExportFormat, trained: TrainedModel, prefix: str, folder: Path) -> None:
        self._form, self._spec, self._folder = form, trained.spec, folder
        plain = plain_skeleton(self._spec)
        self._base = BaseFiles(self._spec) if self._spec.settings.pretrained else None
        self._dtype = form.dtype or plain.dtype
        self._buffers = dict(plain.named_buffers()).keys()
        self._wrapper_names: dict[str, str] = {}
        self._tower: dict[str, LazyTensor] = {}
        self._skeleton = self._with_tower(plain).to(self._dtype)
        self._skeleton.generation_config = GenerationConfig()  # The snapshot's takes its place.
        if type(self._skeleton).__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME):
            # Otherwise version 4 saves no code for a model type that it has a class of its own for.
            self._skeleton.register_for_auto_class(auto_class(self._spec.config, self._spec.settings))
        self._fp32_patterns = fp32_patterns(self._skeleton, self._dtype)

        file_bytes, placement = _LARGEST_FILE, trained.placed.placement
        if placement.is_sharded:
            size = sum(x.nbytes for x in self._skeleton.parameters())
            share = size // (placement.shards * _FILES_FOR_EACH_SHARD)
            file_bytes = min(max(share, _SMALLEST_FILE), _LARGEST_FILE)
        nested_keys = self._base.nested_keys(self._skeleton) if self._base else {}
        self._files = WeightFiles(self._skeleton, folder, file_bytes, nested_keys)

        # Under adapters that are kept apart, 4-bit weights are written as they are.
        self._packed = {
            self._full_name(name.removeprefix(prefix).replace(".base_layer", "")): name
            for name in trained.placed.packed
            if form.apart
        }
        if self._packed:
            layers = {name.removesuffix(".weight") for name in self._packed}
            like = next(iter(trained.placed.packed.values()))
            self._skeleton.config.quantization_config = four_bit.settings(
                self._skeleton, layers, self._dtype, like
            )

    def add(self, tensors: Tensors, packed: Tensors) -> None:
        """Takes one layer's tensors, adapters and all, by their names in the base model.

        With adapters apart, `packed` has its 4-bit weights too, by their names in the trained model.
        """
        ready: Tensors = {}
        for own_name, value in without_adapters(self._spec.base_skeleton, tensors, not self._form.apart):
            name = self._full_name(own_name)
            if name in self._packed:
                stored = four_bit.stored_form(name, packed[self._packed[name]])
                ready |= {key: to_host(x, None, key) for key, x in stored.items()}
            else:
                as_trained = own_name in self._buffers or (own_name in tensors and not self._form.dtype)
                ready[name] = self._for_file(name, value, value.dtype if as_trained else self._dtype)
        self._files.add(ready)

    def finish(self) -> None:
        """Adds what was left in the base model's files, and writes the index and the config."""
        self._files.add(
            {name: self._for_file(name, whole(x), self._dtype) for name, x in self._tower.items()}
        )
        depth = getattr(self._skeleton.config.get_text_config(), "num_hidden_layers", None)
        self._files.finish(self._base.extras(depth, self._dtype) if self._base else ())
        companions.drop_secrets(self._folder / "config.json")
        transformers4.extend_config(self._folder, self._skeleton.config)

    def _full_name(self, name: str) -> str:
        return self._wrapper_names.get(name, name)

    def _for_file(self, name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.itemsize < 4 and value.is_floating_point():
            if self._base and self._base.kept_in_fp32(name):
                value, dtype = self._with_last_bits(self._base, name, value), torch.float32
            elif any(re.search(pattern, name) for pattern in self._fp32_patterns):
                dtype = torch.float32
        return to_host(value, dtype, self._files.first_name(name))  # Tied weights round alike.

    def _with_last_bits(self, base: BaseFiles, name: str, value: Tensor) -> Tensor:
        """Puts back what loading in bf16 rounded off, in each value that training has not moved."""
        if value.dtype == torch.float32 or not (found := base.files.find(self._skeleton, name, value.shape)):
            return value
        stored = whole(found).to(value.device)
        return torch.where(stored.to(value.dtype) == value, stored, value.float())

    def _with_tower(self, plain: PreTrainedModel) -> PreTrainedModel:
        """Returns the wrapper that `plain` was loaded out of, if any, and finds its other tensors."""
        if not (self._base and (wrapper := find_wrapper(self._spec.config, plain))):
            return plain
        own, tower = set(wrapper.names.values()), {}
        for name, on_meta in wrapper.skeleton.state_dict().items():
            if name in own:
                continue
            if not (found := self._base.files.find(wrapper.skeleton, name, on_meta.shape)):
                print(
                    f"Notice: the export is the language model alone, since {name} was not found", flush=True
                )
                return plain
            tower[name] = found
        self._wrapper_names, self._tower = wrapper.names, tower
        return wrapper.skeleton
