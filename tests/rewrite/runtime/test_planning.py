"""The plan for a batch, which needs no model to test."""

import itertools
import re

import numpy as np
import pytest
import torch

from liger_lightning import Options
from liger_lightning.rewrite.core.batch_info import start_reading
from liger_lightning.rewrite.core.reasons import Reason
from liger_lightning.rewrite.discovery.plans import BackbonePlan
from liger_lightning.rewrite.runtime.planning import CallInfo, Fallback, ForwardPlan, Unpack, plan_forward

MODEL = BackbonePlan(("layers",), (), skips_mask=True)


def read(mask=None, positions=None, targets=None):
    given = [None if x is None else torch.tensor(x) for x in (mask, positions, targets)]
    return start_reading((1, 4), *given).result


FULL, PADDED = read([[1, 1, 1, 1]]), read([[1, 1, 1, 0]])
PACKED, BOTH = read(None, [[0, 1, 0, 1]]), read([[1, 1, 1, 0]], [[0, 0, 1, 0]])
READ = CallInfo(pads_are_read=Reason.NO_LABELS)


@pytest.mark.parametrize(
    ("batch", "call", "options", "expected"),
    [
        (PADDED, CallInfo(), {}, ForwardPlan(skips_mask=True)),
        (PADDED, READ, {}, Fallback(Reason.NO_LABELS)),
        (PADDED, READ, {"unpad": "always"}, ForwardPlan(skips_mask=True)),
        (FULL, READ, {"unpad": False}, ForwardPlan(skips_mask=True)),
        (PADDED, CallInfo(), {"unpad": False}, Fallback(Reason.UNPAD_OFF)),
        (PADDED, CallInfo(has_built_mask=True), {}, ForwardPlan(validates_mask=True)),
        (PACKED, CallInfo(has_extra_inputs=True), {}, Unpack(False)),
        (BOTH, READ, {}, ForwardPlan(keeps_padding=Fallback(Reason.NO_LABELS))),
        (read(None, [[0, 1, 5, 6]]), CallInfo(), {}, Fallback(Reason.POSITIONS_JUMP)),
        (
            read([[1, 1, 1, 0]], None, [[1, 1, 1, 1]]),
            CallInfo(),
            {"unpad": "always"},
            Fallback(Reason.PAD_PREDICTS),
        ),
    ],
)
def test_plans(batch, call, options, expected):
    assert plan_forward(MODEL, batch, call, Options(**options)) == expected


def test_in_every_case_padding_that_is_read_stays_and_packed_examples_are_parted():
    for switches in itertools.product((False, True), repeat=9):
        model = BackbonePlan(("layers",), (), *switches[:5])
        call = CallInfo(None, "", None, Reason.NO_LABELS, *switches[5:])
        assert type(plan_forward(model, PADDED, call, Options())) is Fallback
        plan = plan_forward(model, BOTH, call, Options())
        assert type(plan) is not Fallback and plan.keeps_padding


def test_every_reason_that_the_user_did_not_choose_names_a_fix():
    for reason in set(Reason) - {Reason.NOT_RECOGNISED, Reason.RERUN}:
        assert re.search(r"\. (Pass|Start|Turn|Leave|Undo|Remove|Set|Pad|Use|Give|Mask) ", reason.words()), (
            reason
        )


@pytest.mark.parametrize("axes", [3, 4])
def test_an_example_under_mrope_starts_where_all_its_positions_are_zero(axes):
    text, time, row, column = [0, 1, 2, 0], [0, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0]
    batch = read(None, [[x] for x in (text, time, row, column)[-axes:]])
    assert np.array_equal(batch.restarts, [[False, False, False, True]]) and not batch.jumps
