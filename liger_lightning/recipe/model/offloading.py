"""Chooses the layers whose frozen weights wait on the host, and loads a model so, one layer at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from ...block.memory import SPARE_SHARE
from ...distributed.layers import largest_list
from ...distributed.streaming import BUFFERS_ON_CARD, WeightStream, streamable
from ...rewrite.runtime import card, offload
from ..errors import RecipeError
from ..storage.pieces import LazyTensor, whole
from .packed_parts import read_packed
from .placed import PlacedModel
from .placement import Placement
from .quantisation import is_dequantised
from .spec import ModelSpec

_GIB = 1 << 30
T = TypeVar("T")


def spread(layers: Sequence[T], share: float) -> list[T]:
    """Returns this share of the layers, evenly spaced, so that those between give the copies more time."""
    count = round(share * len(layers))
    return [layers[number * len(layers) // count] for number in range(count)]


@dataclass(frozen=True)
class FrozenLayers:
    """It has the bytes of all of a model's weights, and of those in each layer that can wait on the host."""

    whole: int
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, root: nn.Module, spec: ModelSpec) -> "FrozenLayers":
        """`root` is on the meta device, and holds the model's skeleton or a copy."""
        sizes = {x: x.nbytes for x in root.parameters()}
        sizes |= {x: sum(size) for x, size in spec.packed_in(root).items()}
        return cls(
            sum(sizes.values()), tuple(sum(sizes[x] for x in own) for own in streamable(root).values())
        )

    def on_host(self, share: float) -> int:
        return sum(spread(self.sizes, share))

    def saved(self, share: float) -> int:
        """Returns what the card is spared, which still has the layers that are in use or on their way."""
        return sum(sorted(spread(self.sizes, share))[:-BUFFERS_ON_CARD])


def least_share(models: Sequence[FrozenLayers], excess: float) -> float:
    """Returns the least share of each model's layers that spares the card `excess` bytes, or else 1."""
    count = max(1, *(len(x.sizes) for x in models))
    shares = (number / count for number in range(count))
    return next((share for share in shares if sum(x.saved(share) for x in models) >= excess), 1.0)


def usable_memory(placement: Placement) -> float | None:
    """Returns the bytes that a run may fill on its card, beside other processes. None stands for no card."""
    if placement.fsdp and placement.fsdp.memory_gib:
        return placement.fsdp.memory_gib * _GIB
    own = card.card_of(placement.ranks.device)
    return own and own.limit() * (1 - SPARE_SHARE)


def share_for(layers: FrozenLayers, placement: Placement) -> float:
    """Returns the share of the layers to offload. Without a training step to go by, weights get half."""
    if placement.offloaded_share is not None:
        return placement.offloaded_share if layers.sizes else 0
    room = usable_memory(placement)
    return least_share([layers], layers.whole - room / 2) if room and layers.sizes else 0


def require_host_room(size: int) -> None:
    if size > (room := offload.host_room()):
        raise RecipeError(
            f"`fsdp_config.cpu_offload` needs {size / _GIB:.1f} GiB of host memory, and "
            f"{room / _GIB:.1f} GiB is free. Free some, or need less: set model.load_in_4bit=true or "
            "algorithms.liger.recompute=full, or lower `device_train_microbatch_size`."
        )


def prepare_to_build_whole(spec: ModelSpec, layers: FrozenLayers, reason: str) -> None:
    """Refuses a model that the host cannot hold whole, and otherwise says why it must."""
    is_dense_at_first = spec.base_weights_from or not spec.settings.pretrained or is_dequantised(spec.config)
    size = sum(x.nbytes for x in spec.skeleton.parameters()) if is_dense_at_first else layers.whole
    if size > (room := offload.host_room()):
        raise RecipeError(
            f"`fsdp_config.cpu_offload` builds the whole model in host memory, since {reason}. That takes "
            f"{size / _GIB:.1f} GiB, and {room / _GIB:.1f} GiB is free. Free some, or start from a 4-bit "
            "checkpoint or from a model's own safetensors files."
        )
    print(f"Notice: the whole model is built in host memory, since {reason}", flush=True)


def stream(
    placed: PlacedModel, unread: Mapping[str, LazyTensor], share: float, dtype: torch.dtype
) -> PlacedModel:
    """Moves a model from the host to its device, but for the frozen weights of a `share` of its layers.

    `unread` has the sources of the weights that are still placeholders. 4-bit ones are packed from `dtype`.
    """
    model, device = placed.module, placed.placement.ranks.device
    layers, waiting = largest_list(model), spread(list(streamable(model)), share)
    in_order, names = list(layers), {placed.weights[name]: name for name in unread}

    def load(part: nn.Module) -> nn.Module:
        for name in [names.pop(weight) for weight in part.parameters() if weight in names]:
            if name in placed.packed:
                placed.fill_packed(name, read_packed(unread[name], placed.packed[name], dtype, device))
            else:
                weight = placed.weights[name]
                weight.data = whole(unread[name]).to(device, weight.dtype, copy=True)
        return part.to(device)

    def in_turn() -> Iterator[nn.Module]:
        for layer in waiting:
            layers[in_order.index(layer)] = load(layer)
            yield layer

    for layer in waiting:
        layers[in_order.index(layer)] = nn.Identity()
    load(model)
    placed.stream = WeightStream(in_order, in_turn(), device)
    return placed
