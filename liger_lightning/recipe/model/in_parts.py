"""Builds and shards a model without its layers' weights, of which each rank then reads its part."""

import copy
from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedModel

from ... import distributed
from ..storage.pieces import LazyTensor, whole
from . import models
from .models import LanguageModel
from .placed import PlacedModel
from .placement import Placement
from .pretrained import PretrainedFiles
from .spec import ModelSpec
from .towers import find_wrapper


def place_in_parts(
    spec: ModelSpec, hold: Callable[[LanguageModel], nn.Module], placement: Placement
) -> PlacedModel | str:
    """Returns the sharded model, or the reason why one host has to hold all of it."""
    if not spec.settings.pretrained:
        return "its weights are random"
    if spec.weights_from:
        return "its weights come from `load_path`"
    if spec.adapters:
        return "its adapters come from an export"
    if spec.adapters_change_base:
        return "its adapters start by changing its weights"
    ranks, base = placement.ranks, _without_weights(spec)
    found = _sources(spec, base)
    sources = {name: source for name, source in found.items() if source is not None}
    if missing := next(filter(None, ranks.on_all(lambda: _first_missing(found))), None):
        return f"{missing} cannot be read alone from safetensors files"
    built: list[nn.Module] = []

    def build() -> dict[str, str] | None:
        """Returns each placeholder's name in what is trained, and in the base model."""
        waiting = _read_all_but_layers(base, sources)
        built.append(hold(spec.adapt(base)))
        weights = dict(built[0].named_parameters())
        if any(weight.isnan().any() for weight in weights.values() if weight not in waiting):
            return None
        return {name: waiting[weight] for name, weight in weights.items() if weight in waiting}

    if (waiting := ranks.on_main(build)) is None:
        return "its adapters start from its weights"
    placed = PlacedModel(built.pop() if built else hold(spec.on_meta()), placement)
    for name, base_name in waiting.items():
        placed.fill(name, sources[base_name])
    return placed


def _without_weights(spec: ModelSpec) -> PreTrainedModel:
    """Returns the model with no weights. Its buffers are real, since files hold few of them."""
    from accelerate import init_empty_weights

    config = copy.deepcopy(spec.config)
    base = models.from_config(spec.settings, config, init_empty_weights(include_buffers=False))
    base.tie_weights()
    return base


def _sources(spec: ModelSpec, base: PreTrainedModel) -> dict[str, LazyTensor | None]:
    """Returns each tensor's place in the files, by its first name. A tied one may be stored under any."""
    files, wrapper = PretrainedFiles(spec.settings), find_wrapper(spec.config, base)
    sources: dict[str, LazyTensor | None] = {}
    firsts: dict[int, str] = {}
    for name, x in base.state_dict(keep_vars=True).items():
        found = files.find(base, name, x.shape)
        if wrapper and not found:
            found = files.find(wrapper.skeleton, wrapper.names[name], x.shape)
        first = firsts.setdefault(id(x), name)
        # transformers unties what the files hold twice, if the two differ.
        if found and (earlier := sources.get(first)):
            sources[first] = None if _differ(found, earlier) else found
        else:
            sources[first] = sources.get(first) or found
    return sources


def _differ(first: LazyTensor, second: LazyTensor) -> bool:
    length = min(first.shape.numel(), 1 << 20)
    return not torch.equal(first.run(0, length), second.run(0, length))


def _first_missing(sources: dict[str, LazyTensor | None]) -> str | None:
    return next((name for name, source in sources.items() if source is None), None)


def _read_all_but_layers(base: PreTrainedModel, sources: dict[str, LazyTensor]) -> dict[nn.Parameter, str]:
    """Reads FSDP's root unit, which each rank holds whole in every step. Returns the layers' placeholders."""
    in_layers = {weight for layer in distributed.units(base) for weight in layer.parameters()}
    waiting, tensors = {}, base.state_dict(keep_vars=True)
    for name, source in sources.items():
        old = tensors[name]
        if not isinstance(old, nn.Parameter):
            old.copy_(whole(source))
            continue
        is_waiting = old in in_layers
        value = distributed.placeholder(old) if is_waiting else whole(source).to(old.dtype, copy=True)
        torch.utils.swap_tensors(old, nn.Parameter(value, old.requires_grad))
        if is_waiting:
            waiting[old] = name
    return waiting
