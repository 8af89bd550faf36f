"""Replayed layers that share keys and take per-layer inputs, against the model that is not rewritten."""

import pytest
import torch

from liger_lightning.rewrite.runtime.graphs import capture
from tests.block.test_block import with_lora
from tests.block.test_sides import EXPERTS, LARGER, PAIR, gemma, pytestmark  # noqa: F401
from tests.models import assert_same, assert_trains_alike, batch, loss_and_gradients, pair
from tests.rewrite.runtime.graphs.test_replay import NARROW, OPTIONS, graphs_anywhere, runner_of  # noqa: F401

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
    models = replaying(gemma(**NARROW))
    for inputs in (batch((6, 4)), batch((3, 7, 2), "left", 1)):
        assert_replays_alike(*models, inputs)
    assert len(runner_of(models[1]).stack.captures) == 1


@pytest.mark.parametrize("level", ["mlp", "full", "the user's"])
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


def test_backward_twice():
    results, inputs = [], batch((5, 3))
    for model in replaying(gemma(**NARROW | THREE)):
        loss = model(**inputs).loss
        loss.backward(retain_graph=True)
        results.append(loss_and_gradients(model, lambda _, loss=loss: loss))
    assert model.report.ran["graphs"] == 3
    assert_same(*results)


@pytest.mark.parametrize(
    ("settings", "level"), [(LARGER, "cheap"), (PAIR, "full")], ids=["larger", "sharing"]
)
def test_experts(settings, level):
    models = replaying(gemma(**NARROW | settings | EXPERTS | {"num_experts": 2}), recompute=level)
    assert_replays_alike(*models, batch((5, 3)))


def test_the_factor_is_read_at_each_replay():
    models = replaying(gemma(**NARROW | PAIR))
    for _ in range(2):
        assert_replays_alike(*models, batch((3, 2), prompt=1))
        with torch.no_grad():
            for model in models:
                model.model.layers[0].layer_scalar.mul_(2)
