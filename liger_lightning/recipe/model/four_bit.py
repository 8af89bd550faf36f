"""Handles linear layers whose frozen weights bitsandbytes holds in 4 bits. A run sees them unpacked."""

import copy
import math
from collections.abc import Collection
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._compat.four_bit import QuantState, state_of
from ..._compat.four_bit import is_packed as is_packed
from ...distributed.four_bit import PackedBytes, give_weight
from ...distributed.meta_init import is_placeholder

_BLOCK, _BLOCKS_IN_A_GROUP = 64, 256


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers that bitsandbytes can stand in for."""
    return {name: x for name, x in model.named_modules() if type(x) is nn.Linear or isinstance(x, Conv1D)}


def packed_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the 4-bit layers, by the names of their weights."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight": x for name, x in layers if state_of(x) is not None}


def packed_bytes(count: int, nested: bool) -> PackedBytes:
    """Returns the size of `count` packed values: half a byte each, and a scale for each block."""
    blocks = count // _BLOCK
    return PackedBytes(count // 2, blocks + 4 * blocks // _BLOCKS_IN_A_GROUP if nested else 4 * blocks)


def settings(
    model: nn.Module, packed: Collection[str], dtype: torch.dtype, like: Any = None
) -> transformers.BitsAndBytesConfig:
    """Returns transformers' settings to pack these layers: as QLoRA does, or `like` a packed layer."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4" if like is None else like.quant_state.quant_type,
        bnb_4bit_use_double_quant=like is None or like.quant_state.nested,
        bnb_4bit_quant_storage=torch.uint8 if like is None else like.quant_storage,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in linear_layers(model) if name not in packed],
    )


def pack(model: transformers.PreTrainedModel, packed: Collection[str], device: torch.device) -> None:
    """Packs layers as `settings` has transformers do, for weights that do not come from the model's files.

    A layer whose weight has no values yet gets a blank one, which takes no memory of its own.
    """
    from bitsandbytes.nn import Linear4bit

    blank = cache(_blank_parts)
    for name in filter(packed.__contains__, list(linear_layers(model))):
        dense: Any = model.get_submodule(name)
        shape = dense.weight.shape[:: -1 if isinstance(dense, Conv1D) else 1]
        layer: Any = Linear4bit(shape[1], shape[0], False, quant_type="nf4", device="meta")
        layer.bias, layer.source_cls = dense.bias, type(dense)
        if dense.weight.is_meta or is_placeholder(dense.weight):
            give_weight(layer, from_parts(*blank(shape)))
        else:
            give_weight(layer, packed_weight(dense.weight.data, layer, device))
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # peft reads it.


def packed_weight(dense: Tensor, layer: nn.Module, device: torch.device) -> nn.Parameter:
    """Packs the weight of the dense layer that `layer` stands for."""
    from bitsandbytes.nn import Params4bit

    waiting: Any = Params4bit(dense.T if _is_transposed(layer) else dense, quant_type="nf4")
    return waiting.to(device)  # The move packs it.


def _blank_parts(shape: torch.Size) -> tuple[Tensor, QuantState]:
    """Returns the values and scales of a weight that unpacks to NaNs."""
    from bitsandbytes import functional

    scales = torch.full((-(-shape.numel() // _BLOCK),), math.nan, dtype=torch.float32, device="cpu")
    code = functional.get_4bit_type("nf4", device="cpu")
    state: Any = functional.QuantState(scales, shape, code, _BLOCK, "nf4", torch.float32)
    return torch.zeros(-(-shape.numel() // 2), 1, dtype=torch.uint8, device="cpu"), state


def from_parts(values: Tensor, state: QuantState) -> nn.Parameter:
    """Returns the packed weight that has these values and scales."""
    from bitsandbytes.nn import Params4bit

    make: Any = Params4bit
    is_nested = state.state2 is not None
    return make(values, False, state, state.blocksize, is_nested, state.quant_type, values.dtype, None, True)


def copy_on(weight: Any, device: torch.device) -> nn.Parameter:
    """Returns a copy of a packed weight, with scales of its own."""
    return from_parts(weight.data.clone(), copy.deepcopy(weight.quant_state)).to(device)  # type: ignore[return-value]


def settle(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes every way of reading a weight give the same values, in `dtype`, whatever the files said."""
    for layer in packed_layers(model).values():
        give_weight(layer, layer.weight)
        layer.quant_state.dtype = dtype
        # On some CPUs, an evaluation would round the scales and repack the weights for inference, for good.
        layer.support_avx512bf16_for_cpu = False
    compute_in(model, dtype)


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Sets the dtype of bitsandbytes' own products, which do not follow autocast."""
    for layer in packed_layers(model).values():
        layer.compute_dtype, layer.compute_type_is_set = dtype, True


def values_of(weight: Any) -> Tensor:
    """Returns a packed weight's values, in the shape (outputs, inputs)."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state).view(weight.quant_state.shape)


def _is_transposed(layer: Any) -> bool:
    return issubclass(getattr(layer, "source_cls", nn.Linear), Conv1D)


def unpacked(layer: nn.Module, weight: nn.Parameter) -> Tensor:
    """Returns the layer's packed `weight` as that of the dense layer that it stands for."""
    values = values_of(weight)
    return values.T if _is_transposed(layer) else values


def unpacked_shape(layer: Any) -> torch.Size:
    return torch.Size(layer.quant_state.shape[:: -1 if _is_transposed(layer) else 1])


def stored_form(name: str, weight: Any) -> dict[str, Tensor]:
    """Returns a packed weight and its scales, as transformers' files hold them."""
    scales = weight.quant_state.as_dict(packed=True)
    return {name: weight.data} | {f"{name}.{key}": x for key, x in scales.items()}
