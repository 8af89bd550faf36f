"""An unrewritten model whose projections round as ours should, written without any of our code."""

import copy
import re
from functools import partial

import pytest
import torch

from liger_lightning.ops._backend import capability
from tests.accuracy import DEVICE

E4M3 = torch.float8_e4m3fn
needs_fp8 = pytest.mark.skipif(
    DEVICE == "cuda" and capability(torch.device(DEVICE)) < (8, 9), reason="this card has no FP8"
)


def rounded(x, tight, peak=None):
    """By row, unless a `peak` is given. In fp32, so that ties fall as they do in the kernels."""
    peak = x.abs().amax(-1, keepdim=True) if peak is None else peak
    scale = (peak.float() * (1 / 448)).clamp_min(2.0**-63)
    scale = scale if tight else (2 ** scale.double().log2().ceil()).float()
    return ((x.float() * (1 / scale)).to(E4M3).float() * scale).to(x.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, peak, saves_fp8):
        cast = rounded(x, True)
        ctx.save_for_backward(rounded(cast if saves_fp8 else x, False), rounded(weight, True, peak))
        return cast @ rounded(weight, True).T

    @staticmethod
    def backward(ctx, dy):
        (x, weight), dy = ctx.saved_tensors, rounded(dy, False)
        return dy @ weight, dy.flatten(0, -2).T @ x.flatten(0, -2), None, None


def _forward(module, siblings, saves_fp8, x):
    peak = max(sibling.weight.detach().abs().max() for sibling in siblings)
    y = _Product.apply(x, module.weight, peak, saves_fp8)
    return y if module.bias is None else y + module.bias


def emulated(model, but=(), saves_fp8=False):
    """Modules with a word of `but` in their names stay exact. `saves_fp8` is for recompute="none"."""
    model, groups = copy.deepcopy(model), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not any(
            word in name for word in ("lm_head", "embed_out", "lora_", *but)
        ):
            group = re.sub("[kv]_proj", "q_proj", name).replace("gate_proj", "up_proj")
            (siblings := groups.setdefault(group.removesuffix(".base_layer"), [])).append(module)
            module.forward = partial(_forward, module, siblings, saves_fp8 and "o_proj" not in name)
    return model
