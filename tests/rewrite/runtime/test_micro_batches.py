"""fp32 weights keep their casts between micro-batches, and no way of changing a weight leaves one stale."""

import copy

import pytest
import torch

from liger_lightning import apply
from liger_lightning.block import context
from liger_lightning.block.kept_casts import KeptCast
from liger_lightning.ops import _activation, _norm, _rope
from liger_lightning.rewrite.core.patch import rewrite_of
from liger_lightning.rewrite.runtime import card
from liger_lightning.rewrite.runtime.micro_batches import MicroBatches
from tests.accumulating import CHANGES, backward
from tests.accuracy import DEVICE, HALF_DTYPES
from tests.models import assert_same, batch, gradients
from tests.rewrite.runtime.graphs.twins import OPTIONS, narrow

HALF = torch.float16


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    if DEVICE == "cpu":
        backends = context.backends_for(torch.empty(0), "triton")._replace(
            norm=_norm.TorchNorm(), activation=_activation.TorchActivation(), rope=_rope.TorchRope()
        )
        monkeypatch.setattr(context, "_chosen", {(True, torch.device("cpu"), torch.float32): backends})


@pytest.fixture(scope="module")
def rewritten():
    torch.manual_seed(0)
    model = narrow(num_hidden_layers=1)
    apply(model, graphs=False, **OPTIONS)
    return model


def after_a_step(model, count=3):
    """Returns the model with a batch for it, after a step of `count` micro-batches that changes nothing."""
    rewrite_of(model.model).micro_batches, inputs = MicroBatches(), batch((5,))
    for _ in range(count):
        backward(model, inputs, HALF)
    torch.optim.SGD(model.parameters(), 0).step()
    model.zero_grad()
    return model, inputs


def kept_by(model):
    return [kept.matrix for kept in rewrite_of(model.model).micro_batches._kept.values()]


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_only_the_tiles_that_have_changed_are_written(dtype):
    weights = [torch.randn(rows, 1000, device=DEVICE) for rows in (25, 3)]
    weights[0][9:17] = 0  # A whole tile of zeros.
    weights[0][8], weights[1][0, :3] = 0, torch.tensor([torch.inf, 1e-7, -0.0])
    kept = KeptCast(weights, dtype)
    kept.matrix.fill_(7)
    kept.forget()
    kept.refresh(weights)
    assert torch.equal(kept.matrix, torch.cat(weights).to(dtype))
    kept.matrix[0, 0] = 7
    weights[0][24, 999] += 1
    weights[0][20:22] = weights[0][20:22].flip(0)
    weights[1][1:].neg_()
    kept.refresh(weights)
    assert (kept.matrix != torch.cat(weights).to(dtype)).nonzero().tolist() == [[0, 0]]


def test_casts_last_from_a_steps_first_micro_batch_to_its_last(rewritten):
    model, inputs = after_a_step(rewritten)
    backward(model, inputs, HALF)
    first = kept_by(model)
    assert sum(map(torch.numel, first)) == sum(
        x.numel() for x in model.model.layers.parameters() if x.ndim == 2
    )
    addresses, first = [x.data_ptr() for x in first], None
    backward(model, inputs, HALF)
    assert [x.data_ptr() for x in kept_by(model)] == addresses
    backward(model, inputs, HALF)
    assert not kept_by(model)


def test_a_step_of_one_batch_keeps_nothing_and_hashes_nothing(rewritten, launches):
    model, inputs = after_a_step(rewritten, 1)
    backward(model, inputs, HALF)
    assert not kept_by(model) and "recast_kernel" not in launches


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_micro_batches_is_seen(rewritten, change, launches):
    model, inputs = after_a_step(rewritten, 2)
    backward(model, inputs, HALF)
    CHANGES[change](model)
    model.zero_grad()
    backward(model, inputs, HALF)
    assert "recast_kernel" in launches
    ours = gradients(model)
    rewrite_of(model.model).micro_batches = MicroBatches()
    backward(model, inputs, HALF)
    assert_same(ours, gradients(model), 0)


def test_a_forward_that_waits_for_its_backward_keeps_the_values_that_it_used(rewritten):
    model, inputs = after_a_step(rewritten)
    weight, results = model.model.layers[0].mlp.down_proj.weight, []
    for _ in range(2):  # The second time, the step has had its three forwards.
        with torch.autocast(DEVICE, HALF):
            loss = model(**inputs).loss
            weight.data.neg_()
            model(**inputs), model(**inputs)
            weight.data.neg_()
        loss.backward()
        results.append(gradients(model))
    assert_same(*results, 0)


@pytest.mark.parametrize("cause", ["no room", "a checkpoint", "recompute", "a hook"])
def test_nothing_is_kept_where_memory_is_short(rewritten, cause, monkeypatch):
    model = copy.deepcopy(rewritten)
    if cause == "no room":
        monkeypatch.setattr(card, "room_for_casts", lambda device: 0)
    elif cause == "a checkpoint":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif cause == "recompute":
        apply(model, graphs=False, recompute="mlp", **OPTIONS)
    else:
        model.model.layers[0].register_forward_pre_hook(lambda *_: None)
    model, inputs = after_a_step(model, 2)
    backward(model, inputs, HALF)
    assert not kept_by(model) and model.model.layers[0].mlp.up_proj.weight.grad is not None


def test_a_forward_that_runs_out_of_memory_is_tried_again_without_them(rewritten):
    model, inputs = after_a_step(rewritten)
    backward(model, inputs, HALF)
    tries = []

    def fail_beside_casts(*_):
        tries.append(len(kept_by(model)))
        if tries[-1]:
            raise torch.OutOfMemoryError

    with model.model.embed_tokens.register_forward_hook(fail_beside_casts):
        backward(model, inputs, HALF)
    assert tries == [4, 0] and not kept_by(model)
