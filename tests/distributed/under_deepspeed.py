"""ZeRO-2 and ZeRO-3 through Lightning's strategy and in a plain loop, on a CPU."""

import sys
from argparse import Namespace
from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest import mock

import deepspeed
import lightning.pytorch as pl
import pytest
import torch

import liger_lightning
from liger_lightning import distributed
from liger_lightning.lightning import Liger
from tests.distributed import some_images, under_lightning
from tests.distributed.case import (
    LAYERS,
    Case,
    _one_process,
    _update_error,
    gathered,
    judge,
    own_rows,
    steps,
    targets,
)


def first_device(device_rank):
    return Namespace(device_rank=0)


def by_layer(case):
    model = case.whole_model()
    if case.engine == "zero3":
        distributed.gather_by_layer(model)
    return model


@contextmanager
def on_a_cpu():
    # Lightning allows DeepSpeed on GPUs alone. DeepSpeed's own shared-memory collectives need a compiler.
    with (
        mock.patch.object(pl.strategies.deepspeed, "CUDAAccelerator", pl.accelerators.CPUAccelerator),
        mock.patch.object(pl.strategies.deepspeed, "_validate_device_index_selection"),
        mock.patch.object(pl.strategies.deepspeed, "argparse", mock.Mock(Namespace=first_device)),
        mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None),
    ):
        yield


def fit(case):
    with on_a_cpu(), mock.patch.object(Case, "model", by_layer):
        return under_lightning.fit(case)


_CASES = [Case(engine, tied=tied) for engine in ("zero2", "zero3") for tied in (False, True)]
_CASES += [Case("zero3", rewrite_first=True), Case("zero3", logits="beside", may_refuse=True)]
CASES = {case.name: partial(judge, case, fit) for case in _CASES}


def in_a_loop(case, has_leaves=True, calls_twice=False):
    """Each step has the same rows in both of its microbatches."""
    model = by_layer(case) if has_leaves else case.model()
    if case.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    # Every weight is freed after each use.
    zero = {"stage": 3, "reduce_bucket_size": 10**5, "stage3_param_persistence_threshold": 0}
    zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
    config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    with mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None):
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=case.optimizer(model.parameters()), config=config
        )
    with pytest.raises(ValueError, match="must be called before"):
        distributed.gather_by_layer(model)
    report, start = liger_lightning.apply(model, **dict(case.options)), gathered(case, model)
    for inputs, _ in product(steps(), range(2)):
        rows = own_rows(inputs)
        parts = [{name: x[n : n + 1] for name, x in rows.items()} for n in (0, 1)] if calls_twice else [rows]
        loss = sum(engine(**part).loss * 2 * targets(part) / targets(inputs) for part in parts)
        assert not any(x.numel() for x in model.get_decoder().layers[0].parameters())
        engine.backward(loss)
        engine.step()
        assert report.ran.get("block", 0) == (LAYERS if has_leaves else 0), report.ran
    end, truth = gathered(case, model), _one_process(case, start)
    assert max(_update_error(end[name], truth[name], x) for name, x in start.items()) <= 2e-4
    assert ("gather_by_layer(model)" in str(report)) != has_leaves, report


def refuses_two_calls():
    with pytest.raises(RuntimeError, match="several forward passes"):
        in_a_loop(Case("zero3"), calls_twice=True)


def with_images(model):
    module, strategy = some_images.Finetuner(model), pl.strategies.DeepSpeedStrategy
    loader = torch.utils.data.DataLoader(some_images.microbatches(), batch_size=None)
    with on_a_cpu():
        under_lightning.trainer_for(strategy(stage=3, logging_batch_size_per_gpu=1), Liger()).fit(
            module, loader
        )


# With LoRA, the first layer's input needs no gradient.
CASES["zero3 loop, lora"] = partial(in_a_loop, Case("zero3", lora=True))
CASES["zero3 loop, recomputed"] = partial(in_a_loop, Case("zero3", options=(("recompute", "full"),)))
CASES["zero3 loop, checkpointed"] = partial(in_a_loop, Case("zero3", checkpointing=True))
CASES["zero3 loop, two calls and no leaves"] = partial(in_a_loop, Case("zero3"), False, True)
CASES["zero3 loop, two calls"] = refuses_two_calls
CASES["zero3, images on one rank"] = partial(some_images.refused, with_images)
