"""Handles linear layers whose frozen weights bitsandbytes holds in 4 bits. A run sees them unpacked."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._compat.modules import parameters_of

_BLOCK, _BLOCKS_IN_A_GROUP = 64, 256


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers that bitsandbytes can stand in for."""
    return {name: x for name, x in model.named_modules() if type(x) is nn.Linear or isinstance(x, Conv1D)}


def packed_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the 4-bit layers, by the names of their weights."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight": x for name, x in layers if is_packed(parameters_of(x).get("weight"))}


def is_packed(weight: object) -> bool:
    return getattr(weight, "quant_state", None) is not None


def packed_bytes(count: int, nested: bool) -> int:
    """Returns the size of `count` packed values: half a byte each, and a scale for each block."""
    blocks = count // _BLOCK
    return count // 2 + (blocks + 4 * blocks // _BLOCKS_IN_A_GROUP if nested else 4 * blocks)


def settings(
    model: nn.Module, packed: Collection[str], dtype: torch.dtype, like: Any = None
) -> transformers.BitsAndBytesConfig:
    """Returns transformers' settings to pack these layers: as QLoRA does, or `like` a packed weight."""
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4" if like is None else like.quant_type,
        bnb_4bit_use_double_quant=like is None or like.compress_statistics,
        bnb_4bit_quant_storage=torch.uint8 if like is None else like.dtype,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in linear_layers(model) if name not in packed],
    )


def pack(model: transformers.PreTrainedModel, packed: Collection[str], device: torch.device) -> None:
    """Packs layers as `settings` has transformers do, for weights that do not come from the model's files."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name in filter(packed.__contains__, list(linear_layers(model))):
        dense = model.get_submodule(name)
        weight = dense.weight.data.T if isinstance(dense, Conv1D) else dense.weight.data
        layer: Any = Linear4bit(weight.shape[1], weight.shape[0], False, quant_type="nf4", device="meta")
        waiting: Any = Params4bit(weight, quant_type="nf4", module=layer)
        layer.weight = waiting.to(device)  # The move packs it.
        layer.bias, layer.source_cls = dense.bias, type(dense)
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # peft reads it.


def settle(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes every way of reading a weight give the same values, in `dtype`, whatever the files said."""
    for layer in packed_layers(model).values():
        layer.weight.quant_state.dtype = dtype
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


def unpacked(layer: Any) -> Tensor:
    """Returns the weight of the dense layer that it stands for."""
    values = values_of(layer.weight)
    return values.T if _is_transposed(layer) else values


def unpacked_shape(layer: Any) -> torch.Size:
    return torch.Size(layer.weight.quant_state.shape[:: -1 if _is_transposed(layer) else 1])


def stored_form(name: str, weight: Any) -> dict[str, Tensor]:
    """Returns a packed weight and its scales, as transformers' files hold them."""
    scales = weight.quant_state.as_dict(packed=True)
    return {name: weight.data} | {f"{name}.{key}": x for key, x in scales.items()}
