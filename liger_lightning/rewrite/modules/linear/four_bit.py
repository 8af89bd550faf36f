"""This module reads a linear layer that bitsandbytes has packed, once a probe of its class has agreed."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...._compat.four_bit import state_of
from ...._compat.modules import children_of, parameters_of
from ...._compat.wrappers import local_part
from ....block.four_bit import FourBit, definition
from ....block.linear import Linear
from ...core.hooks import can_bypass
from ...probing import stand_in
from ...probing.fingerprint import class_verdict
from ...probing.probe import agrees, any_failure_declines, observe_module, sample

_WIDTH = 64


def _unpacks_alike(module: Any, kind: str, nested: bool) -> bool:
    twin, x = stand_in.shell(module), sample(2, 3, _WIDTH)
    with any_failure_declines():
        from bitsandbytes.nn import Params4bit

        # FSDP puts a plain parameter in the place of bitsandbytes' own.
        packs: Any = Params4bit if type(module.weight) is nn.Parameter else type(module.weight)
        weight = packs(torch.randn(16, _WIDTH), quant_type=kind, compress_statistics=nested).to("cpu")
    parameters_of(twin).update(weight=weight, bias=stand_in.random_weight(16))
    vars(twin).update(compute_dtype=torch.float32, quant_state=weight.quant_state)
    matrix = definition(weight.data, weight.quant_state, torch.float32)
    return agrees(observe_module(twin, [x], [x]), partial(F.linear, x, matrix, twin.bias), [x])


def four_bit(module: nn.Module) -> Linear | None:
    own, state = parameters_of(module), state_of(module)
    if state is None or children_of(module) or not can_bypass(module):
        return None
    packed, count = own["weight"].data, state.shape[0] * state.shape[1]
    is_usual = (
        local_part(own["weight"]) is own["weight"]
        and packed.numel() * packed.itemsize * 2 == count  # FSDP1's shards are shorter.
        and count % state.blocksize == 0
        and state.absmax.device == state.code.device == packed.device
        and (state.state2 is None or state.offset.device == packed.device)
        and not getattr(state, "packing_format_for_cpu", False)
    )
    if not (is_usual and class_verdict(_unpacks_alike, module, state.quant_type, state.state2 is not None)):
        return None
    return FourBit(packed, state, own.get("bias"), vars(module).get("compute_dtype"))
