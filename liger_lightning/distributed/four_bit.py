"""Lets FSDP2 shard the weights that bitsandbytes has packed into 4 bits.

A packed weight is sharded as a plain fp32 parameter with the same bytes, which bitsandbytes reads too. torch
2.7 shards no integers, and a copy in half precision may change the bits of what looks like a NaN. The scales
stay whole on every rank, in the layer's own `quant_state`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.four_bit import QuantState, is_packed

SHARDED_AS = torch.float32


class PackedBytes(NamedTuple):
    values: int
    scales: int


def packed_sizes(root: nn.Module) -> dict[nn.Parameter, PackedBytes]:
    """Returns the size of each packed weight."""
    return {
        weight: PackedBytes(weight.nbytes, _scale_bytes(weight.quant_state))  # type: ignore[attr-defined]
        for weight in filter(is_packed, root.parameters())
    }


def _scale_bytes(state: QuantState | None) -> int:
    return 0 if state is None else state.absmax.nbytes + _scale_bytes(state.state2)


def broadcast_packed(weight: Any, source: int, device: torch.device) -> nn.Parameter:
    """Gives every rank a copy of the packed `weight` of the rank `source`, with its scales."""
    from bitsandbytes.nn import Params4bit

    is_source = dist.get_rank() == source
    parts = {"": weight.data} | weight.quant_state.as_dict(packed=True) if is_source else {}
    manifest = [{name: (x.shape, x.dtype) for name, x in parts.items()}]
    dist.broadcast_object_list(manifest, source)
    copies = {}
    for name, (shape, dtype) in manifest[0].items():
        copies[name] = torch.empty(shape, dtype=dtype, device=device)
        if is_source:
            _bytes(copies[name]).copy_(_bytes(parts[name]))
        dist.broadcast(_bytes(copies[name]), source)
    return Params4bit.from_prequantized(copies.pop(""), copies, device=device)


def _bytes(x: Tensor) -> Tensor:
    return x.view(-1).view(torch.uint8)


def give_weight(layer: Any, weight: Any) -> None:
    """Makes a packed weight the layer's own."""
    if not hasattr(layer, "quant_storage"):
        raise ValueError(
            f"Rank 0 has 4-bit weights where this rank has a {type(layer).__name__}. "
            "Load the model with the same quantization_config on every rank."
        )
    layer.weight, layer.quant_state, layer.quant_storage = weight, weight.quant_state, weight.dtype


def make_shardable(layers: Iterable[Any]) -> None:
    """Gives these 4-bit layers weights that FSDP2 can take, and keeps their ties."""
    made: dict[Tensor, nn.Parameter] = {}
    for layer in layers:
        plain = nn.Parameter(_bytes(layer.weight.data).view(SHARDED_AS)[:, None], requires_grad=False)
        layer.weight = made.setdefault(layer.weight, plain)
        layer.support_avx512bf16_for_cpu = False  # An evaluation would repack what was gathered.
