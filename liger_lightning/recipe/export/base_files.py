"""Finds what the base's files hold that the trained model does not: whole tensors, and fp32's last bits."""

import copy
import dataclasses
import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..._compat.checkpoints import as_published, ignored_patterns, loaded_names
from ..config.parse import Notices
from ..model import models, quantisation
from ..model.pretrained import PretrainedFiles, StoredTensor
from ..model.spec import ModelSpec
from ..model.towers import find_wrapper
from ..storage.pieces import whole

_SCALE = "_scale_inv"  # An FP8 weight's scales have its name with this ending.


class BaseFiles:
    """Sorts the tensors in a pretrained model's files by what transformers does with each."""

    def __init__(self, spec: ModelSpec) -> None:
        settings = dataclasses.replace(spec.settings, config_overrides={})
        # The files go by their own config, so a layer that an override removes is not taken for an extra.
        is_overridden = spec.settings.config_overrides
        self._config = models.load_config(settings, Notices()) if is_overridden else spec.config
        self.files = PretrainedFiles(settings)
        text_model = models.build_model(settings, copy.deepcopy(self._config), torch.device("meta"))
        wrapper = find_wrapper(self._config, text_model)
        self._extras, self._in_fp32 = dict(self.files.stored), set[str]()
        for model in (text_model, wrapper.skeleton) if wrapper else (text_model,):
            self._claim(model)

    def kept_in_fp32(self, name: str) -> bool:
        """Says whether the files have this tensor of the model in fp32, and most others in less."""
        return name in self._in_fp32

    def nested_keys(self, model: nn.Module) -> dict[str, str]:
        """Returns the files' key for each tensor of `model` that transformers would save one level higher.

        Version 5 drops `vision_model` from a tower's keys, and version 4 would then leave it random.
        """
        own = model.state_dict()
        saved, nested = as_published(model, own).keys(), {}
        for key, name in loaded_names(model, self.files.stored.keys() - saved).items():
            parts = key.split(".")
            if name in own and any(
                ".".join(parts[:n] + parts[n + 1 :]) in saved for n in range(1, len(parts))
            ):
                nested[name] = key
        return nested

    def extras(self, depth: int | None, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that transformers has no module for, to stand beside `depth` layers.

        They are as stored, except that FP8 becomes `dtype`, since an export is not quantised.
        """
        for key, stored in self._extras.items():
            if key.endswith(_SCALE) and key.removesuffix(_SCALE) in self._extras:
                continue
            value = whole(stored)
            if scales := self._extras.get(key + _SCALE):
                value = self._dequantised(value, scales).to(dtype)
            yield self._renumbered(key, depth), value.clone()

    def _claim(self, model: nn.Module) -> None:
        """Takes the tensors that `model` loads out of the extras."""
        stored, own, modules = self.files.stored, model.state_dict(), dict(model.named_modules())
        names = loaded_names(model, stored)
        fp32_values = sum(x.shape.numel() for x in stored.values() if x.dtype == "F32")
        is_narrow = 2 * fp32_values < sum(x.shape.numel() for x in stored.values())
        is_quantised, ignored = bool(quantisation.stored_settings(self._config)), ignored_patterns(model)
        for key, name in names.items():
            parent = name.rpartition(".")[0]
            in_a_module = parent in modules or f"{model.base_model_prefix}.{parent}" in modules
            is_scale = is_quantised and (in_a_module or ".weight." in name)
            is_leftover = in_a_module and any(re.search(pattern, name) for pattern in ignored)
            if name in own or is_scale or is_leftover:
                self._extras.pop(key, None)
            if name in own and is_narrow and stored[key].dtype == "F32":
                self._in_fp32.add(name)

    def _renumbered(self, key: str, depth: int | None) -> str:
        """Returns an extra layer's key for a model of `depth` layers, which some families number on from."""
        before = getattr(self._config.get_text_config(), "num_hidden_layers", None)
        found = re.search(r"(?<=\blayers\.)\d+", key)
        if not (before and depth and found and int(found[0]) >= before):
            return key
        return f"{key[: found.start()]}{int(found[0]) - before + depth}{key[found.end() :]}"

    def _dequantised(self, codes: Tensor, stored_scales: StoredTensor) -> Tensor:
        scales = whole(stored_scales).float()
        block = quantisation.stored_settings(self._config).get("weight_block_size")
        if block and scales.ndim >= 2:
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            scales = scales[..., : codes.shape[-2], : codes.shape[-1]]
        return codes.float() * scales
