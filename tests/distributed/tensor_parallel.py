"""Tensor-parallel modules are called as they are, and the report says what was not fused."""

from functools import partial

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import liger_lightning
from liger_lightning import distributed
from tests.distributed.case import Case, steps
from tests.models import assert_same, loss_and_gradients


def split(model):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    mesh = distributed.device_mesh(torch.device("cpu"), 2)
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def compare(rewrite_first):
    plain, model, inputs = Case("tp").whole_model(), Case("tp").whole_model(), steps()[0]
    if rewrite_first:
        liger_lightning.apply(model)
    split(model)
    if not rewrite_first:
        report = liger_lightning.apply(model)
        assert "block" not in report.fused and "loss" not in report.fused and report.skipped, report
    ours = loss_and_gradients(model, inputs)
    ours = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in ours.items()}
    assert_same(ours, loss_and_gradients(plain, inputs))


CASES = {"split, then rewritten": partial(compare, False), "rewritten, then split": partial(compare, True)}
