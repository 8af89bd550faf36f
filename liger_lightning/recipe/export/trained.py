"""Reads the model that a run trains, whether it is sharded, packed or inside an objective's holder."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from ... import distributed
from ..._compat.wrappers import unwrapped
from ...rewrite.runtime.fp8.choice import without_fp8
from ..data.feed import Batch
from ..model.placed import PlacedModel
from ..model.spec import ModelSpec
from .merging import Tensors
from .streaming import StreamedModel, logits_of


class TrainedModel:
    """Reads a trained model's tensors and logits. Every rank makes every call, and none changes the model."""

    def __init__(self, spec: ModelSpec, placed: PlacedModel) -> None:
        self.spec, self.placed, self.ranks = spec, placed, placed.placement.ranks
        first = next(iter(spec.skeleton.state_dict()))
        self.prefix = "" if first in placed.shapes else "model."  # A holder puts this before each name.

    def gather(self, names: Iterable[str], prefix: str) -> Tensors:
        """Gives rank 0 these tensors, by their names after `prefix`. A tied weight is gathered once."""
        found, firsts = {}, {name: self.placed.first_names[name] for name in names}
        for first in dict.fromkeys(firsts.values()):
            value = self.placed.whole(first)
            found[first] = value if self.ranks.is_main else value.new_empty(0)
        return {name.removeprefix(prefix): found[first] for name, first in firsts.items()}

    def names_by_layer(self, model: nn.Module, prefix: str) -> dict[nn.Module, list[str]]:
        """Groups the names under `prefix` by the layers of `model`, which itself stands for the rest."""
        layers = set(distributed.units(model))
        paths = {f"{prefix}{path}.": module for path, module in model.named_modules() if module in layers}
        groups: dict[nn.Module, list[str]] = {module: [] for module in (model, *paths.values())}
        for name in self.placed.shapes:
            if name.startswith(prefix):
                groups[next((paths[path] for path in paths if name.startswith(path)), model)].append(name)
        return groups

    def logits(self, batch: Batch) -> Tensor:
        """Returns the logits of the model itself, with its fused layers and in its own dtype."""

        def score(module: nn.Module) -> Tensor:
            with torch.autocast(self.ranks.device.type, enabled=False), without_fp8(module):
                return logits_of(module.get_submodule(self.prefix.rstrip(".")), batch, self.ranks.device)

        return self.placed.at_rest(score)

    def exact_logits(self, batch: Batch) -> Tensor:
        """Returns the logits of its weights under plain transformers and peft, computed in fp32."""
        model, device = self.spec.on_meta(), self.ranks.device
        groups = self.names_by_layer(model, self.prefix)
        names = self._link(model)
        gathered: Tensors = {}

        def hold(group: list[str], *_: object) -> None:
            gathered.update({name: self.placed.whole(name) for name in group})

        def drop(group: list[str], *_: object) -> None:
            for name in group:
                del gathered[name]

        def fetch(weight: Tensor, dtype: torch.dtype) -> Tensor:
            value = gathered[names[weight]] if names[weight] in gathered else self.placed.whole(names[weight])
            return value.to(device, dtype if value.is_floating_point() else None, copy=True)

        # Ranks must gather in one order, and the order in which a layer reads its experts may vary.
        for module, group in groups.items() if self.placed.placement.is_sharded else ():
            module.register_forward_pre_hook(partial(hold, group))
            module.register_forward_hook(partial(drop, group))
        return StreamedModel(model, device, fetch).logits(batch)

    def _link(self, model: nn.Module) -> dict[Tensor, str]:
        """Gives a model on the meta device the trained one's buffers. Returns the name of each weight."""
        names: dict[Tensor, str] = {}
        for path, module in model.named_modules():
            path = f"{self.prefix}{path}".rstrip(".")
            buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            for name, value in (vars(module) | buffers).items():
                if isinstance(value, Tensor) and value.is_meta:
                    setattr(module, name, getattr(unwrapped(self.placed.module.get_submodule(path)), name))
            # Each name gets its own weight, since files can untie what the config ties.
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                module.register_parameter(name, own := nn.Parameter(weight.data, requires_grad=False))
                names[own] = f"{path}.{name}".lstrip(".")
        return names
