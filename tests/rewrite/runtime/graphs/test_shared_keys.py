"""Replayed layers that share keys and take per-layer inputs, against the model that is not rewritten."""

import pytest
import torch

from liger_lightning.rewrite.runtime.graphs import capture
from tests.accuracy import assert_accurate
from tests.block.test_block import with_lora
from tests.block.test_sides import EXPERTS, LARGER, PAIR, gemma, pytestmark  # noqa: F401
from tests.models import assert_same, assert_trains_alike, batch, loss_and_gradients, pair
from tests.rewrite.runtime.graphs.twins import NARROW, OPTIONS, graphs_anywhere, runner_of  # noqa: F401
from tests.rewrite.runtime.shared_rows import forked, stats_of

# One layer lends its keys to the next two.
THREE = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 2}


def replaying(model, **options):
    """The model as it is, and a copy whose next training forward is a replay."""
    reference, replayed = pair(model, graphs=True, strict=True, **OPTIONS | options)
    replayed(**batch((3,)))
    return reference, replayed


def assert_replays_alike(reference, replayed, inputs):
    assert_trains_alike(reference, replayed, inputs)
    assert replayed.report.ran["graphs"] == reference.config.num_hidden_layers


@pytest.mark.parametrize("group_bytes", [1, 2**28], ids=["a graph for each layer", "one graph"])
def test_borrowers_gradients_are_summed(group_bytes, monkeypatch):
    monkeypatch.setattr(capture, "GROUP_BYTES", group_bytes)
    models = replaying(gemma(**NARROW | THREE))
    assert_replays_alike(*models, batch((6, 4), "left"))
    # The next batch takes the same capture, reads the factors anew, and goes backward twice.
    inputs, results = batch((9,)), []
    for model in models:
        model.model.layers[0].layer_scalar.mul_(2)
        loss = model(**inputs).loss
        loss.backward(retain_graph=True)
        results.append(loss_and_gradients(model, lambda _, loss=loss: loss))
    assert_same(*results)
    assert model.report.ran["graphs"] == 3 and len(runner_of(model).stack.captures) == 1


@pytest.mark.parametrize("level", ["full", "the user's"])
def test_lora_at_each_level(level):
    model = with_lora(gemma(**NARROW | PAIR), target_modules=["k_proj", "per_layer_input_gate"])
    if level == "the user's":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    models = replaying(model, recompute="cheap" if level == "the user's" else level)
    assert_replays_alike(*models, batch((5, 3)))


@pytest.mark.parametrize("trained", ["layers.1.", "per_layer_model_projection"])
def test_gradients_reach_one_trained_part(trained):
    model = gemma(**NARROW | PAIR)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_replays_alike(*replaying(model), batch((4, 4)))


def test_experts():
    models = replaying(gemma(**NARROW | PAIR | EXPERTS | {"num_experts": 2}), recompute="full")
    assert_replays_alike(*models, batch((5, 3)))


def test_shared_prefixes():
    reference, replayed = replaying(gemma(**NARROW | PAIR))
    assert_replays_alike(reference, replayed, forked((3, 2)))
    assert stats_of(replayed).repeats


def test_heads_of_512_beside_narrower_ones(launches):
    model = gemma(**NARROW | LARGER | {"global_head_dim": 512, "hidden_size": 64, "intermediate_size": 64})
    model.model.layers[1].self_attn.q_norm.weight.data.mul_(0.1)  # Or else a few roundings decide the error.
    reference, replayed = pair(model, graphs=True, strict=True, **OPTIONS)
    inputs = batch((9, 5))
    truth, plain = (loss_and_gradients(reference, inputs, dtype) for dtype in (None, torch.float16))
    ours = [loss_and_gradients(replayed, inputs, torch.float16) for _ in range(2)][1]
    assert replayed.report.ran["graphs"] == 2 and "_attention_keys_backward_kernel" in launches
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name].double(), name, torch.float16)
