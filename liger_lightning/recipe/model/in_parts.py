"""Builds and shards a model without its layers' weights, of which each rank then reads its part."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from ... import distributed
from ..ranks import Ranks
from ..storage.pieces import LazyTensor, whole
from . import four_bit, models, quantisation
from .adapters import add_adapters
from .models import LanguageModel
from .packed_parts import StoredPacked, fill_packed
from .placed import PlacedModel
from .placement import Placement
from .pretrained import PretrainedFiles
from .spec import ModelSpec
from .towers import find_wrapper
from .vocabulary import grow


def place_unread(
    spec: ModelSpec, hold: Callable[[LanguageModel], nn.Module], placement: Placement
) -> tuple[PlacedModel, dict[str, LazyTensor]] | str:
    """Returns the model and the sources of its placeholders, or why one host has to hold all of it."""
    if not spec.settings.pretrained:
        return "its weights are random"
    if spec.weights_from:
        return "its weights come from `load_path`"
    if spec.adapters and (placement.is_sharded or spec.adapters_replace_weights):
        return "its adapters come from an export"
    if spec.adapters_change_base:
        return "its adapters start by changing its weights"
    # Where nothing is sharded, each rank builds its own copy.
    ranks = placement.ranks if placement.is_sharded else Ranks(0, 1, 1, placement.ranks.device)
    base = _without_weights(spec)
    found = _sources(spec, base)
    sources = {name: source for name, source in found.items() if source is not None}
    if missing := next(filter(None, ranks.on_all(lambda: _first_missing(found))), None):
        return f"{missing} cannot be read alone from safetensors files"
    built: list[nn.Module] = []

    def build() -> dict[str, str] | None:
        """Returns each placeholder's name in what is trained, and in the base model."""
        later = _read_all_but_layers(base, sources, _packed_names(spec))
        _pack(spec, base)
        waiting = {base.get_parameter(name): name for name in later}
        built.append(hold(spec.adapt(base)))
        weights = dict(built[0].named_parameters())
        if any(weight.isnan().any() for weight in weights.values() if weight not in waiting):
            return None
        return {name: waiting[weight] for name, weight in weights.items() if weight in waiting}

    if (waiting := ranks.on_main(build)) is None:
        return "its adapters start from its weights"
    placed = PlacedModel(built.pop() if built else hold(to_be_filled(spec)), placement)
    return placed, {name: sources[base_name] for name, base_name in waiting.items()}


def place_in_parts(
    spec: ModelSpec, hold: Callable[[LanguageModel], nn.Module], placement: Placement
) -> PlacedModel | str:
    """Returns the sharded model, or the reason why one host has to hold all of it."""
    if isinstance(found := place_unread(spec, hold, placement), str):
        return found
    placed, unread = found
    for name, source in unread.items():
        if name not in placed.packed:
            placed.fill(name, source)
    fill_packed(
        placed, {name: x for name, x in unread.items() if name in placed.packed}, spec.base_skeleton.dtype
    )
    return placed


def to_be_filled(spec: ModelSpec) -> LanguageModel:
    """Returns the model for a rank that gets its weights from rank 0."""
    if not spec.packed:
        return spec.on_meta()
    base = _without_weights(spec)
    _pack(spec, base)  # peft has another kind of adapter for 4-bit layers, so the skeleton's will not do.
    grow(base, spec.grown_to)
    return add_adapters(base, spec.settings)


def _pack(spec: ModelSpec, base: PreTrainedModel) -> None:
    if spec.packed:
        four_bit.pack(base, spec.packed, torch.device("cpu"))
        four_bit.settle(base, spec.base_skeleton.dtype)


def _packed_names(spec: ModelSpec) -> set[str]:
    return {f"{name}.weight" for name in spec.packed}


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
    packed = _packed_names(spec) if quantisation.is_stored_packed(spec.config) else ()
    for name, x in base.state_dict(keep_vars=True).items():
        find = partial(StoredPacked.find, files) if name in packed else files.find
        found = find(base, name, x.shape)
        if wrapper and not found:
            found = find(wrapper.skeleton, wrapper.names[name], x.shape)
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


def _read_all_but_layers(
    base: PreTrainedModel, sources: dict[str, LazyTensor], packed: set[str]
) -> list[str]:
    """Reads FSDP's root unit, which each rank holds whole in every step. Returns the placeholders' names."""
    in_layers = {weight for layer in distributed.units(base) for weight in layer.parameters()}
    waiting, tensors = [], base.state_dict(keep_vars=True)
    for name, source in sources.items():
        old = tensors[name]
        if not isinstance(old, nn.Parameter):
            old.copy_(whole(source))
            continue
        is_waiting = old in in_layers or name in packed
        value = distributed.placeholder(old) if is_waiting else whole(source).to(old.dtype, copy=True)
        torch.utils.swap_tensors(old, nn.Parameter(value, old.requires_grad))
        if is_waiting:
            waiting.append(name)
    return waiting
