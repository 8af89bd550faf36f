"""Fills a sharded model's 4-bit layers. The ranks take turns, so each matrix is read and packed once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...distributed.four_bit import broadcast_packed
from ..storage.pieces import LazyTensor, whole
from . import four_bit
from .placed import PlacedModel
from .pretrained import PretrainedFiles, StoredTensor


@dataclass
class StoredPacked(LazyTensor):
    """This is a weight that the files hold in 4 bits, with its scales by the ends of their names."""

    values: StoredTensor
    scales: dict[str, StoredTensor]

    @classmethod
    def find(
        cls, files: PretrainedFiles, model: nn.Module, name: str, shape: torch.Size
    ) -> LazyTensor | None:
        """Returns the weight that unpacks to `shape`. Its bytes may be stored as numbers of any width."""
        for width in (1, 2, 4):
            found = files.find(model, name, torch.Size((shape.numel() // 2 // width, 1)))
            if isinstance(found, StoredTensor):
                start = f"{found.key}."
                scales = {key[len(start) :]: x for key, x in files.stored.items() if key.startswith(start)}
                return cls(found, scales) if scales else None
        return None


def fill_packed(placed: PlacedModel, sources: dict[str, LazyTensor], dtype: torch.dtype) -> None:
    """Reads the weights of these names. Dense ones are packed from `dtype`, as transformers does it."""
    ranks, names = placed.placement.ranks, list(sources)
    for first in range(0, len(names), ranks.count):
        turn, own = names[first : first + ranks.count], None
        if ranks.rank < len(turn):
            name = turn[ranks.rank]
            own = read_packed(sources[name], placed.packed[name], dtype, ranks.device)
        for reader, name in enumerate(turn):
            placed.fill_packed(name, broadcast_packed(own, reader, ranks.device))


def read_packed(source: LazyTensor, layer: nn.Module, dtype: torch.dtype, device: torch.device) -> Any:
    from bitsandbytes.nn import Params4bit

    if not isinstance(source, StoredPacked):
        return four_bit.packed_weight(whole(source).to(dtype), layer, device)
    scales = {name: whole(x) for name, x in source.scales.items()}
    weight = Params4bit.from_prequantized(whole(source.values), scales, device=device)
    weight.quant_state.dtype = dtype
    return weight
