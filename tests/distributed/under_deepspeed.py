"""ZeRO-2 and ZeRO-3 through Lightning's strategy, on a CPU."""

import sys
from argparse import Namespace
from functools import partial
from unittest import mock

import deepspeed  # noqa: F401
import lightning.pytorch as pl

from tests.distributed import under_lightning
from tests.distributed.case import Case, judge


def first_device(device_rank):
    return Namespace(device_rank=0)


def fit(case):
    # Lightning allows DeepSpeed on GPUs alone. DeepSpeed's own shared-memory collectives need a compiler.
    with (
        mock.patch.object(pl.strategies.deepspeed, "CUDAAccelerator", pl.accelerators.CPUAccelerator),
        mock.patch.object(pl.strategies.deepspeed, "_validate_device_index_selection"),
        mock.patch.object(pl.strategies.deepspeed, "argparse", mock.Mock(Namespace=first_device)),
        mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None),
    ):
        return under_lightning.fit(case)


_CASES = [Case(engine, tied=tied) for engine in ("zero2", "zero3") for tied in (False, True)]
_CASES += [Case("zero3", rewrite_first=True), Case("zero3", logits="beside", may_refuse=True)]
CASES = {case.name: partial(judge, case, fit) for case in _CASES}
