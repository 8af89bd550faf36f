"""The cases for `fp8=True`: one step on two ranks, against one process that rounds at the same places."""

from functools import partial
from unittest import mock

import torch

import liger_lightning
from liger_lightning.lightning import Liger
from liger_lightning.rewrite.runtime.fp8 import choice
from tests.accuracy import DEVICE, distance
from tests.distributed.case import Case, gathered, steps, targets
from tests.distributed.under_lightning import Finetuner, loader, strategy_for, trainer_for


def _one_process(case, in_fp8):
    """Rounding depends on the microbatch, so this has the ranks' own."""
    model, inputs = case.whole_model().to(DEVICE), steps()[0]
    liger_lightning.apply(model, fp8=in_fp8)
    for row in range(4):
        rows = {name: x[row : row + 1].to(DEVICE) for name, x in inputs.items()}
        (model(**rows).loss * (4 * targets(rows) / targets(inputs)) / 4).backward()
    return {name: -0.1 * x.grad.flatten().cpu() for name, x in model.named_parameters() if x.requires_grad}


@mock.patch.multiple(choice, LEAST_TOKENS=0, LEAST_WIDTH=0)
def one_step(case):
    torch.backends.cuda.matmul.allow_tf32 = False
    module, liger = Finetuner(case), Liger(fp8=True, **dict(case.options))
    trainer_for(strategy_for(case, module), liger, limit_train_batches=2).fit(module, loader(case))
    assert liger.report.ran["fp8"] == 14 and any("fp8 is on" in note for note in liger.report.notes)
    end, rounded, exact = gathered(case, module.model), _one_process(case, True), _one_process(case, False)
    for name, update in rounded.items():
        # A last bit may send a value the other way, but FP8 as a whole moves the update far more.
        assert distance(end[name] - module.start[name], update) < distance(exact[name], update) / 4, name


_CASES = [Case("ddp"), Case("fsdp1", options=(("recompute", "full"),)), Case("fsdp2", checkpointing=True)]
CASES = {case.name: partial(one_step, case) for case in _CASES}
