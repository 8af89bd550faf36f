"""Cast weights last from one microbatch to the next, and never outlast the values that they came from."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from liger_lightning import apply, revert
from liger_lightning.block.context import BlockContext, backends_for
from liger_lightning.block.fp8.weights import Kept, Weights
from liger_lightning.block.recompute import Recompute
from liger_lightning.optim import AdamW
from liger_lightning.rewrite.runtime.fp8 import keeping
from tests.accuracy import DEVICE
from tests.block.fp8.reference import emulated, needs_fp8, rounded
from tests.block.fp8.test_blocks import assert_rounds_alike, small
from tests.block.test_block import with_lora
from tests.models import batch, pair

pytestmark = needs_fp8
OPS = backends_for(torch.empty(0, device=DEVICE), "triton")
CALL = BlockContext(None, None, torch.float32, "triton", OPS, Recompute.CHEAP)


def read(parts, kept):
    weights = Weights(parts, kept)
    (straight, scales), (transposed, scale) = weights.straight(CALL), weights.transposed(CALL)
    return torch.stack([straight.float() * scales, transposed.float().T * scale])


def both(*parts):
    x = torch.cat(parts)
    return torch.stack([rounded(x, True), rounded(x, True, x.abs().max())])


def keepers(model):
    keeper = keeping._keepers.get(model.model.forward.rewrite.stats)
    return [use.kept for use in keeper.uses.values() if use.kept] if keeper else []


@pytest.fixture
def roomy(monkeypatch, exact_sums):
    """Other tests may have filled the card."""
    monkeypatch.setattr(keeping.card, "room_for_casts", lambda device: torch.inf)


def test_a_cast_is_skipped_only_while_the_values_stay():
    parts, kept = [torch.randn(rows, 48, device=DEVICE) for rows in (32, 16)], Kept()
    read(parts, kept)
    for matrix in kept.held[1::2]:
        matrix.view(torch.uint8).zero_()
    assert not read([part.clone() for part in parts], kept).any()  # So nothing was written.
    parts[1].data[5, 5] += 1
    assert torch.equal(read(parts, kept), both(*parts))
    assert torch.equal(read(parts[:1], kept), both(parts[0]))


def test_a_backward_pass_does_not_get_the_cast_of_a_forward_in_between():
    """As when averaged weights are swapped in for a teacher's forward, and out again."""
    weight, kept = torch.randn(32, 48, device=DEVICE), Kept()
    (waiting := Weights([weight], kept)).straight(CALL)
    weight.data.mul_(-2)
    Weights([weight], kept).straight(CALL)
    weight.data.div_(-2)
    transposed, scale = waiting.transposed(CALL)
    assert torch.equal(transposed.float().T * scale, both(weight)[1])


@pytest.mark.gpu
def test_a_graph_casts_for_itself():
    parts, kept, graph = [torch.randn(32, 48, device=DEVICE)], Kept(), torch.cuda.CUDAGraph()
    read(parts, None), read(parts, kept)
    before = kept.held
    with torch.cuda.graph(graph):
        values, scale = Weights(parts, kept).straight(CALL)
    parts[0].normal_(std=9)
    graph.replay()
    assert kept.held is before and torch.equal(values.float() * scale, rounded(parts[0], True))


def test_trained_weights_are_kept_within_a_step_that_accumulates(roomy):
    reference, fused = pair(small(), fp8=True)
    optimizer, inputs = AdamW(fused.parameters(), backend="torch"), batch((3,))
    for microbatches, expected in ((1, 0), (2, 0), (1, 4)):
        for _ in range(microbatches):
            fused(**inputs)
        assert len(keepers(fused)) == expected
        optimizer.step()
    # From here on with the kernels, which alone can keep a cast.
    backbone = fused.model.forward.rewrite
    backbone.options = replace(backbone.options, backend="triton")
    fused(**inputs)
    for weight in fused.parameters():
        weight.data.mul_(1.1)
    reference.load_state_dict(fused.state_dict())
    assert_rounds_alike(emulated(reference), fused)
    casts = [weakref.ref(kept.held[1]) for kept in keepers(fused)]
    optimizer.step()
    assert len(casts) == 4 and all(cast() is None for cast in casts)


@pytest.mark.parametrize(
    ("level", "room", "count"), [("none", 1e9, 4), ("none", 4096, 1), ("cheap", 1e9, 0), ("auto", 1e9, 0)]
)
def test_frozen_weights_are_kept_if_asked_and_as_far_as_they_fit(level, room, count, any_size, monkeypatch):
    monkeypatch.setattr(keeping.card, "room_for_casts", lambda device: room)
    model, inputs = with_lora(small(), target_modules=["q_proj"]), batch((3,))
    apply(model, fp8=True, recompute=level)
    for _ in range(2):
        model(**inputs)
        torch.optim.SGD([x for x in model.parameters() if x.requires_grad]).step()
    kept = [weakref.ref(x) for x in keepers(model.get_base_model())]
    assert len(kept) == count
    if room == 4096:
        revert(model)
        gc.collect()
        assert kept[0]() is None
