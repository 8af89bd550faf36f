"""Gradients are added into `.grad` inside their products, and whatever looks on sees the original's."""

import threading
from functools import partial

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.flop_counter import FlopCounterMode

from liger_lightning import ops
from liger_lightning.block import tiles
from tests.accumulating import SITUATIONS, assert_accumulates_alike, backward, micro_batches
from tests.accumulating import added as added
from tests.accuracy import DEVICE, assert_accurate
from tests.models import assert_same, gradients, pair, tiny

TIED = {"tie_word_embeddings": True}


@pytest.fixture(scope="module")
def tied():
    torch.manual_seed(0)
    return pair(tiny(**TIED), graphs=False)


def matrices(model):
    return {id(x) for name, x in model.named_parameters() if x.ndim == 2 and "embed" not in name}


@pytest.mark.parametrize("recompute", ["cheap", "full"])
@pytest.mark.parametrize(
    "settings", [TIED, {"attention_bias": True, "mlp_bias": True}], ids=["tied", "biases"]
)
def test_every_matrix_adds_in_place_from_the_second_micro_batch_on(settings, recompute, added):
    reference, fused = pair(tiny(**settings), recompute=recompute, graphs=False)
    first, *later = micro_batches()
    for model in (reference, fused):
        backward(model, first)
    assert not added
    held = [x.grad for x in fused.parameters()]
    for inputs in later:
        added.clear()
        for model in (reference, fused):
            backward(model, inputs)
        assert set(added) == matrices(fused) | {id(fused.lm_head.weight)}
    assert all(x.grad is grad for x, grad in zip(fused.parameters(), held, strict=True))
    assert_same(gradients(fused), gradients(reference))


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("situation", SITUATIONS)
def test_what_looks_on_sees_the_originals(tied, situation):
    assert_accumulates_alike(*tied, situation)


def test_only_the_layer_of_a_hooked_weight_keeps_to_autograds_addition(tied, added):
    fused, (first, second, _) = tied[1], micro_batches()
    backward(fused, first)
    with fused.model.layers[0].input_layernorm.weight.register_hook(lambda grad: None):
        backward(fused, second)
    fused.zero_grad()
    assert set(added) == matrices(fused.model.layers[1]) | {id(fused.lm_head.weight)}


def test_looking_for_hooks_leaves_the_next_steps_gradients_uncopied(added):
    """Stacked weights' gradients stay in one matrix only if autograd takes them as they come."""
    _, fused = pair(tiny(), graphs=False)
    nodes = [get_gradient_edge(x).node for x in fused.parameters()]  # DDP holds them like this.
    mlp = fused.model.layers[0].mlp
    for _ in range(2):
        fused.zero_grad()
        for inputs in micro_batches()[:2]:
            backward(fused, inputs, torch.float16)
    assert nodes and mlp.gate_proj.weight.grad.untyped_storage() is mlp.up_proj.weight.grad.untyped_storage()
    assert id(mlp.up_proj.weight) in added


@pytest.mark.parametrize("grads", ["from one product", "apart"])
def test_under_autocast_with_a_loss_scale(grads, added):
    reference, fused = pair(tiny(**TIED, attention_bias=True), graphs=False)
    exact = tiny(**TIED, attention_bias=True).double()
    exact.load_state_dict(reference.state_dict())
    for inputs in micro_batches():
        for model in (reference, fused, exact):
            backward(model, inputs, None if model is exact else torch.float16, scale=1024 / 3)
        for x in fused.parameters() if grads == "apart" else ():
            x.grad = x.grad.clone()
    ours, plain, truth = map(gradients, (fused, reference, exact))
    assert matrices(fused) <= set(added)
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name], name, torch.float16)


def test_an_overflow_in_a_later_micro_batch_stays_for_the_scaler_to_find(tied):
    fused = tied[1]
    for inputs, scale in zip(micro_batches(), (1, 2.0**40, 1), strict=True):
        backward(fused, inputs, torch.float16, scale)
    assert not any(grad.isfinite().all() for grad in gradients(fused).values())


@pytest.mark.parametrize("reentrant", [True, False])
def test_under_the_users_checkpointing(reentrant, added):
    reference, fused = pair(tiny(**TIED), graphs=False)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_accumulates_alike(reference, fused, "nothing")
    assert matrices(fused) <= set(added)


def test_tiles_of_an_mlp_are_still_summed_apart(monkeypatch, added):
    monkeypatch.setattr(tiles, "TILE_ROWS", 4)
    reference, fused = pair(tiny(), recompute="mlp", graphs=False)
    assert_accumulates_alike(reference, fused, "nothing")
    layer = fused.model.layers[0]
    assert matrices(layer) & set(added) == matrices(layer.self_attn)


@pytest.mark.parametrize("watcher", [partial(FlopCounterMode, display=False), torch.autograd.detect_anomaly])
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_what_watches_operators_gets_every_gradient(tied, watcher, added):
    fused, (first, second, _) = tied[1], micro_batches()
    backward(fused, first)
    loss = fused(**second).loss
    with watcher():
        loss.backward()
    fused.zero_grad()
    assert not added


@pytest.mark.skipif(DEVICE != "cpu", reason="a card has one thread for all backward passes")
def test_threads_leave_the_addition_to_autograds_lock(tied, added):
    fused, (first, second, third) = tied[1], micro_batches()
    backward(fused, first)
    thread = threading.Thread(target=backward, args=(fused, second))
    thread.start()
    thread.join()
    assert not added
    backward(fused, third)
    fused.zero_grad()
    assert added


def test_the_op_adds_its_chunks_in_place_unless_each_would_round_the_sum(monkeypatch, added):
    monkeypatch.setattr("liger_lightning.ops._chunked_head.CHUNK_ROWS", 4)
    for dtype, is_in_place in ((torch.float32, True), (torch.float16, False)):
        x, weight = (torch.randn(n, 8, device=DEVICE).to(dtype) for n in (11, 13))
        target, grads = torch.randint(13, (11,), device=DEVICE), []
        for own, fuses in ((weight.clone(), True), (weight.clone(), False), (weight.double(), False)):
            own.requires_grad_().grad, rows = torch.ones_like(own), x.to(own.dtype)
            if fuses:
                ops.linear_cross_entropy(rows, own, target, reduction="none").sum().backward()
                assert (id(own) in added) == is_in_place
            else:
                torch.nn.functional.cross_entropy(rows @ own.T, target, reduction="sum").backward()
            grads.append(own.grad)
        assert_accurate(*grads)
        added.clear()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_makes_a_new_gradient_and_leaves_the_old_one(added):
    x, weight = (torch.randn(n, 8, device=DEVICE, requires_grad=True) for n in (5, 13))
    target, weight.grad = torch.arange(5, device=DEVICE), torch.zeros_like(weight)
    held, loss = weight.grad, torch.nn.functional.cross_entropy(x @ weight.T, torch.arange(5, device=DEVICE))
    ops.linear_cross_entropy(x, weight, target, reduction="none", backend="triton").mean().backward(
        create_graph=True
    )
    assert not added and not held.any()
    assert_same({"weight": weight.grad}, {"weight": torch.autograd.grad(loss, weight)[0]})


def test_two_forwards_before_one_backward_and_a_batch_with_no_target(tied):
    first, second, third = micro_batches()
    for model in tied:
        backward(model, first)
        (model(**second).loss - model(**third).loss / 2).backward()
    backward(tied[1], first | {"labels": torch.full_like(first["labels"], -100)})
    assert_same(*map(gradients, reversed(tied)))


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_a_loss_that_reads_skipped_padding():
    tied, (first, second, _) = pair(tiny(**TIED), graphs=False), micro_batches()
    for model in tied:
        backward(model, first)
        output = model(**second)
        (output.logits.square().mean() + output.loss).backward()
    assert_same(*map(gradients, reversed(tied)))
    assert tied[1].report.ran["unpad"]
