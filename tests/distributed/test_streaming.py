"""Layers whose frozen weights wait on the host compute what they do with the weights in place."""

import copy
import gc
import random

import pytest
import torch
from torch.nn.utils import parametrize

import liger_lightning
from benchmarks.workloads import _quantise
from liger_lightning.distributed import streaming
from liger_lightning.distributed.layers import largest_list
from liger_lightning.distributed.streaming import WeightStream
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import BEFORE_5, assert_same, batch, gradients, loss_and_gradients, tiny
from tests.rewrite.runtime.stand_in_card import with_room

LAYERS = 5
EXACT = 0 if DEVICE == "cpu" else 1e-5  # A GPU may sum attention's gradients in any order.


def adapted(family="llama", packed=False, **settings):
    model = tiny(family, num_hidden_layers=LAYERS, **settings)
    if packed:
        pytest.importorskip("bitsandbytes")
        _quantise(model)
    return with_lora(model, target_modules=["q_proj", "o_proj"])


def streamed(model, numbers=range(LAYERS)):
    twin = copy.deepcopy(model)
    layers = list(largest_list(twin))
    return twin, WeightStream(layers, [layers[number] for number in numbers], torch.device(DEVICE))


def buffers_held(stream):
    return sum(x._buffer.untyped_storage().nbytes() > 0 for x in stream._weights if x)


@pytest.mark.parametrize(
    ("recompute", "packed"), [(None, False), (None, True), ("cheap", False), ("offload", True)]
)
def test_the_loss_and_the_gradients_are_the_same_bits(recompute, packed):
    """Without the rewrite, autograd and bitsandbytes each keep views of the weights."""
    model, inputs = adapted(packed=packed), batch()
    ours, stream = streamed(model, (0, 1, 3, 4))
    for each in (model, ours) if recompute else ():
        report = liger_lightning.apply(each, recompute=recompute, graphs=False)
    held = []
    for layer in largest_list(ours):
        layer.register_forward_pre_hook(record := lambda *_: held.append(buffers_held(stream)))
        record.__module__ = "liger_lightning.distributed"  # The rewrite leaves the block for others' hooks.
    expected = loss_and_gradients(model, inputs)
    for _ in range(2):
        assert_same(loss_and_gradients(ours, inputs), expected, EXACT)
    assert set(held) == {2} and (not recompute or report.fused["block"] == report.ran["block"] == LAYERS)
    stream.to_host()
    assert largest_list(ours)[0].mlp.up_proj.weight.is_cpu
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)


def test_a_weight_that_is_replaced_in_its_turn_is_put_back():
    ours, stream = streamed(model := adapted())
    linear = largest_list(ours)[0].mlp.up_proj
    linear.register_forward_pre_hook(
        lambda x, _: setattr(x, "weight", torch.nn.Parameter(x.weight.data, False))
    )
    weight, inputs = linear.weight, batch()
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs), EXACT)
    stream.to_host()
    assert linear.weight is weight


def test_a_model_that_changes_its_own_frozen_weights():
    """RWKV scales them down for an evaluation, and up again to train. By then some are on the card."""
    model, inputs = tiny("rwkv", num_hidden_layers=LAYERS, rescale_every=1), batch((4,))
    model.rwkv.blocks.requires_grad_(False)
    ours, stream = streamed(model)
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(ours.eval()(**inputs).loss, model.eval()(**inputs).loss)
        found, expected = (loss_and_gradients(x.train(), inputs) for x in (ours, model))
        assert_same(found, expected, EXACT)
    stream.to_host()
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)


def test_a_parametrization_that_lasts_one_forward_costs_no_copy():
    """That is how peft adapts experts. It raises the weight's version, but changes no value."""

    class Layer(torch.nn.Linear):
        def forward(self, x):
            parametrize.register_parametrization(self, "weight", torch.nn.Identity())
            weight = self.weight.clone()
            parametrize.remove_parametrizations(self, "weight", leave_parametrized=False)
            return x @ weight

    layer, x = Layer(8, 8, device=DEVICE).requires_grad_(False), torch.ones(8, device=DEVICE)
    buffer = WeightStream([layer], [layer], torch.device(DEVICE))._weights[0]._buffer
    writes = buffer._version
    assert torch.equal(layer(x), layer(x)) and buffer._version == writes


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_the_users_checkpoints_a_step_fetches_each_layer_once_a_pass(reentrant, monkeypatch):
    model, inputs, fetched = adapted(), batch(), []
    ours, fetch = streamed(model)[0], streaming._HostWeights.fetch
    monkeypatch.setattr(streaming._HostWeights, "fetch", lambda x: fetched.append(x.is_stale) or fetch(x))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    # The two layers at each end are still there when the pass turns round. A reentrant rerun looks forward.
    assert reentrant or sum(fetched) == 2 * (LAYERS - 2)


def test_any_order_of_forward_passes_backward_passes_and_evaluations():
    model, draw = adapted(), random.Random(0)
    ours, stream = streamed(model, (0, 2, 3, 4))
    for each in (model, ours):
        liger_lightning.apply(each, graphs=False)
    waiting = []
    for action in draw.choices(["forward", "forward", "backward", "evaluate", "read"], k=24):
        if action == "read":
            stream.to_host()
        elif action == "backward" and waiting:
            for losses in zip(*draw.sample(waiting, min(2, len(waiting))), strict=True):
                sum(losses).backward(retain_graph=True)
            assert_same(gradients(ours), gradients(model), EXACT)
        else:
            inputs = batch((6, 3))
            with torch.inference_mode(action == "evaluate"):
                losses = model(**inputs).loss, ours(**inputs).loss
            assert losses[0] == losses[1]
            waiting += [] if action == "evaluate" else [losses]
        assert buffers_held(stream) == 2


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LENDS = {"layer_types": ["full_attention"] * LAYERS, "num_kv_shared_layers": 3, "global_head_dim": 8}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 6, "attn_layer_indices": [0, 3]}


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", _EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("gemma4_text", _LENDS | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 97}),
        ("bamba", _MAMBA | {"mamba_chunk_size": 16}),
    ],
)
def test_gradients_that_enter_a_layer_from_the_side(family, settings):
    """They come from the router's loss, and from layers that borrow keys. Mamba-2 has frozen filters."""
    model, inputs = adapted(family, **settings), batch()
    ours, expected = streamed(model)[0], loss_and_gradients(model, inputs)
    assert_same(loss_and_gradients(ours, inputs), expected)
    liger_lightning.apply(ours)
    assert_same(loss_and_gradients(ours, inputs), expected, tolerance=2e-4)


def test_an_output_that_is_a_view_and_is_changed_in_place():
    class Layer(torch.nn.Linear):
        def forward(self, x, passed):
            return super().forward(x).view(x.shape), passed

    def input_grad(layers):
        x = start = torch.ones(2, 8, device=DEVICE, requires_grad=True)
        for layer in layers:
            x = layer(x, x)[0].mul_(2)
        return torch.autograd.grad(x.sum(), start)[0]

    layers = [Layer(8, 8, device=DEVICE).requires_grad_(False) for _ in range(LAYERS)]
    expected = input_grad(layers)
    WeightStream(layers, layers, torch.device(DEVICE))
    assert torch.equal(input_grad(layers), expected)


def test_graphs_and_the_sampler_decline_aloud_and_auto_still_recomputes():
    model, inputs = adapted(), batch()
    ours = streamed(model)[0]
    report = liger_lightning.apply(ours, graphs=True)
    with pytest.warns(UserWarning, match="eagerly, because the layers' weights are streamed"), with_room(1):
        assert_same(loss_and_gradients(ours, inputs), loss_and_gradients(model, inputs))
    assert "graphs" not in report.ran and "recompute='auto' chose" in str(report)
    prompt, greedy = inputs["input_ids"][:1, :4], {"max_new_tokens": 3, "temperature": 0}
    with pytest.warns(UserWarning, match="through transformers.*streamed from the host"):
        tokens = liger_lightning.generate(ours, prompt, **greedy).tokens
    assert torch.equal(tokens, model.generate(input_ids=prompt, max_new_tokens=3)[:, 4:])


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["copies", "compute"])
@pytest.mark.parametrize("packed", [False, True])
def test_either_stream_may_lag_far_behind_the_other(late, packed, monkeypatch):
    model, inputs = adapted(packed=packed), batch()
    ours, fetch = streamed(model)[0], streaming._HostWeights.fetch
    for each in (model, ours):
        liger_lightning.apply(each, graphs=False)
    expected = loss_and_gradients(model, inputs)
    loss_and_gradients(ours, inputs)

    def sleep(weights):
        is_copy = late == "copies"
        with torch.cuda.stream(streaming._copies(weights._buffer.device) if is_copy else None):
            torch.cuda._sleep(3 * 10**7)

    begin = streaming._HostWeights.begin_turn
    if late == "copies":
        monkeypatch.setattr(streaming._HostWeights, "fetch", lambda x: sleep(x) or fetch(x))
    else:
        monkeypatch.setattr(streaming._HostWeights, "begin_turn", lambda x: begin(x) or sleep(x))
    for found in [loss_and_gradients(ours, inputs) for _ in range(3)]:
        assert_same(found, expected, EXACT)


@pytest.mark.gpu
def test_the_card_holds_two_layers_and_the_pins_end_with_the_model():
    gc.collect()
    before, size = torch.cuda.memory_allocated(), 3 * 2**20
    layers = [torch.nn.Linear(1024, 768, False, DEVICE).requires_grad_(False) for _ in range(LAYERS)]
    WeightStream(layers, layers, torch.device(DEVICE))
    weight = layers[0].weight
    values = weight.clone()
    assert weight.is_pinned() and torch.cuda.memory_allocated() - before == 2 * size
    del layers
    gc.collect()
    assert not weight.is_pinned() and torch.equal(weight, values) and torch.cuda.memory_allocated() == before
