"""Batches with pictures: the layers run as one, eagerly or replayed, whatever is added between them."""

import pytest
import torch

from liger_lightning.rewrite.core.layout import Layout
from liger_lightning.rewrite.discovery.plans import LayerPlan
from liger_lightning.rewrite.runtime import deferred
from liger_lightning.rewrite.runtime.graphs import capture
from tests.accuracy import DEVICE, assert_accurate
from tests.block.test_block import with_lora
from tests.models import BEFORE_5, assert_same, assert_trains_alike, batch, loss_and_gradients, pair
from tests.rewrite.discovery.test_two_way import model_of
from tests.rewrite.discovery.test_vision_language import IMAGE, qwen
from tests.rewrite.runtime.graphs.twins import NARROW, OPTIONS, graphs_anywhere, runner_of  # noqa: F401

pytestmark = pytest.mark.skipif(BEFORE_5, reason="its configs are laid out otherwise")
# The first layer's output gets a picture's features.
SMALL = NARROW | {"head_dim": 8, "hidden_size": 8}


def with_pictures(lengths, starts, side="right"):
    """Each row with a start has a picture of four tokens there. The model works the positions out."""
    inputs = batch(lengths, side)
    tokens = inputs["input_ids"].clamp_(max=IMAGE - 1)
    for row, start in starts.items():
        tokens[row, start : start + 4] = IMAGE
    return inputs | {
        "mm_token_type_ids": (tokens == IMAGE).long(),
        "pixel_values": torch.randn(16 * len(starts), 12, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * len(starts), device=DEVICE),
    }


def replaying(model):
    """Only the layers run on kernels, which are slow in the interpreter."""
    reference, replayed = pair(model, graphs=True, strict=True, **OPTIONS)
    replayed(**batch((3,)))
    return reference, replayed


@pytest.fixture
def restorations(monkeypatch):
    calls, restore = [], Layout.restore
    monkeypatch.setattr(Layout, "restore", lambda self, x: calls.append(x.shape) or restore(self, x))
    return calls


@pytest.mark.parametrize("checkpoints", [None, True, False], ids=["kept", "reentrant", "checkpointed"])
def test_eager_layers_get_their_padding_back_only_at_the_end(checkpoints, restorations):
    reference, fused = pair(qwen("qwen3_vl", num_hidden_layers=3), graphs=False)
    if checkpoints is not None:
        fused.model.language_model.gradient_checkpointing_enable({"use_reentrant": checkpoints})
    inputs = with_pictures((9, 6, 7), {0: 1, 2: 3}, "left")
    restorations.clear()
    assert_trains_alike(reference, fused, inputs)
    assert len(restorations) == 1 and fused.report.ran["block"] == 3


@pytest.mark.parametrize("group_bytes", [1, 2**28], ids=["a graph for each layer", "one graph"])
def test_features_at_inner_layers_are_replayed_with_their_gradients(group_bytes, monkeypatch):
    monkeypatch.setattr(capture, "GROUP_BYTES", group_bytes)
    reference, replayed = replaying(qwen("qwen3_vl", **SMALL))
    for inputs in (with_pictures((7, 5), {0: 2, 1: 0}), with_pictures((4, 9), {1: 3}, "left")):
        assert_trains_alike(reference, replayed, inputs)
        assert replayed.report.ran["graphs"] == 2
    assert len(runner_of(replayed).stack.captures) == 1


def test_adapters_take_turns_on_pictures_and_text():
    reference, replayed = replaying(
        with_lora(qwen("qwen3_vl", **SMALL), target_modules=["q_proj", "up_proj"])
    )
    text = batch((5, 3))
    text["input_ids"].clamp_(max=IMAGE - 1)
    for inputs in (with_pictures((7, 5), {0: 1}), text):
        assert_trains_alike(reference, replayed, inputs)
        assert replayed.report.ran["graphs"] == 2


def test_gradients_reach_features_that_alone_train():
    model = qwen("qwen3_vl", **SMALL).requires_grad_(False)
    model.model.visual.deepstack_merger_list.requires_grad_()
    reference, replayed = replaying(model)
    assert_trains_alike(reference, replayed, with_pictures((7, 5), {0: 1}))
    assert replayed.report.ran["graphs"] == 2


def test_positions_on_three_axes_are_replayed():
    reference, replayed = replaying(qwen("qwen2_5_vl", **SMALL | {"num_hidden_layers": 1}))
    assert_trains_alike(reference, replayed, with_pictures((7, 5), {0: 2, 1: 0}))
    assert replayed.report.ran["graphs"] == 1


def test_two_way_spans_are_replayed_wherever_they_lie():
    reference, replayed = replaying(model_of("gemma3", SMALL))
    for lengths, starts in [((12, 6), {0: 0, 1: 2}), ((10, 10), {1: 5})]:
        inputs = with_pictures(lengths, starts)
        inputs["token_type_ids"] = inputs.pop("mm_token_type_ids")
        inputs["pixel_values"] = torch.randn(len(inputs.pop("image_grid_thw")), 3, 8, 8, device=DEVICE)
        assert_trains_alike(reference, replayed, inputs)
        assert replayed.report.ran["graphs"] == 2
    assert len(runner_of(replayed).stack.captures) == 1


@pytest.mark.gpu
def test_a_replay_in_half_precision_is_as_good_as_pytorch():
    """One batch's rounding error in a norm's 8 weights is luck, so eight batches are pooled."""
    model = qwen("qwen3_vl")
    batches = [with_pictures((40, 25, 31), {0: 2, 2: 9}) for _ in range(8)]
    model.model.visual.requires_grad_(False)
    reference, replayed = pair(model, graphs=True, strict=True)

    def results(model, dtype):
        each = [loss_and_gradients(model, inputs, dtype) for inputs in batches]
        return {name: torch.stack([x[name] for x in each]) for name in each[0]}

    loss_and_gradients(replayed, batches[0], torch.bfloat16)
    ours = results(replayed, torch.bfloat16)
    assert replayed.report.ran["graphs"] == 2
    truth, plain = results(reference, None), results(reference, torch.bfloat16)
    for name in truth:
        assert_accurate(ours[name], plain[name], truth[name].double(), name, torch.bfloat16)


@pytest.mark.filterwarnings("ignore:liger_lightning")
def test_code_that_needs_the_values_gets_them_and_text_is_still_replayed(monkeypatch):
    tries = []

    def unknown_use(*_):
        tries.append(1)
        raise TypeError

    monkeypatch.setattr(deferred.PendingStates, "__setitem__", unknown_use)
    reference, replayed = pair(qwen("qwen3_vl", **SMALL), graphs=True, **OPTIONS)
    replayed(**batch((3,)))
    for _ in range(2):
        assert_trains_alike(reference, replayed, with_pictures((6, 4), {0: 1}))
    assert len(tries) == 1 and "between layers" in str(replayed.report)
    replayed(**batch((3,)))
    assert replayed.report.ran["graphs"] == 2


def test_features_that_do_not_fit_raise_the_models_own_error_and_change_nothing(restorations):
    reference, fused = (x.model.language_model for x in pair(qwen("qwen3_vl"), unpad="always", graphs=False))
    inputs = batch((5, 3))
    del inputs["labels"]
    inputs["visual_pos_masks"] = inputs["attention_mask"].bool()
    with pytest.raises(RuntimeError, match="must match the size"):
        fused(**inputs, deepstack_visual_embeds=[torch.randn(7, 32, device=DEVICE)])
    inputs["deepstack_visual_embeds"] = [torch.randn(8, 32, device=DEVICE)]
    restorations.clear()
    with torch.no_grad():
        found = [{"y": x(**inputs)[0][inputs["visual_pos_masks"]]} for x in (fused, reference)]
    assert_same(*found)
    assert len(restorations) == 1


MASK, FEATURES = torch.tensor([[True, False, True]]), torch.randn(2, 4)


def added_in_place(x):
    x[MASK] += FEATURES
    return x


def added_to_a_copy_that_is_dropped(x):
    added_in_place(x.clone())
    return x


def moved(x):
    x[MASK.roll(1)] = x[MASK] + FEATURES
    return x


def replaced(x):
    x[MASK] = FEATURES
    return x


def run_two_layers(between, end=lambda first, last: last):
    """Each layer doubles its input."""

    def run_all(calls):
        added = deferred.added_before(calls[1])
        return 2 * (2 * calls[0].x + (0 if added is None else added))

    def backbone(layer):
        first = layer(0, torch.ones(1, 3, 4))
        return end(first, layer(1, between(first)))

    held = deferred.DeferredLayers(
        [torch.nn.Identity()] * 2, [LayerPlan(None, frozenset(), (), ())] * 2, run_all
    )
    return held.run(backbone), backbone(lambda _, x: 2 * x)


@pytest.mark.parametrize("between", [added_in_place, added_to_a_copy_that_is_dropped, lambda x: x[:, :]])
def test_what_the_stand_in_takes_is_what_a_tensor_gives(between):
    assert torch.equal(*run_two_layers(between))


@pytest.mark.parametrize(
    "between", [moved, replaced, lambda x: added_in_place(added_in_place(x)), lambda x: x[:, 1:], torch.tanh]
)
def test_any_other_use_is_refused(between):
    with pytest.raises(deferred.CannotDefer):
        run_two_layers(between)


@pytest.mark.parametrize("end", [lambda first, last: last + first, lambda first, last: (last, [first])])
def test_a_use_after_the_last_layer_is_refused(end):
    with pytest.raises(deferred.CannotDefer):
        run_two_layers(lambda x: x, end)
