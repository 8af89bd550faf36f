"""Unpadding changes no result, and packed examples never see each other."""

import copy
import random
import warnings
from functools import cache

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.accuracy import DEVICE
from tests.models import (
    BEFORE_5,
    VOCABULARY,
    assert_same,
    assert_trains_alike,
    batch,
    loss_and_gradients,
    pair,
    tiny,
)

FAMILIES = {"llama": {}, "mistral": {"sliding_window": 4}, "mpt": {}}


@cache
def _made(family, **options):
    return pair(tiny(family, **FAMILIES[family]), **options)


def models(family="llama", **options):
    return copy.deepcopy(_made(family, **options))


def random_batch(seed):
    """Padding on either side and in the middle, with targets only where a real token predicts them."""
    draw = random.Random(seed)
    rows, length = draw.randint(1, 4), draw.randint(4, 14)
    mask = torch.zeros(rows, length, dtype=torch.bool)
    for row in mask:
        start = draw.randint(0, length - 3)
        row[start : draw.randint(start + 3, length)] = True
        if seed % 2 and row.sum() > 4:
            row[start + 2] = False
    tokens = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    labels = tokens.masked_fill(~(mask & mask.roll(1, 1)), -100)
    inputs = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
    if seed % 3 == 0:
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)
    return {name: value.to(DEVICE) for name, value in inputs.items()}


@pytest.mark.filterwarnings("error:liger_lightning")
@pytest.mark.parametrize("options", [{}, {"block": False}, {"unpad": False}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_random_masks(family, options):
    reference, fused = models(family, **options)
    for seed in range(8):
        assert_trains_alike(reference, fused, random_batch(seed))


@pytest.mark.parametrize("options", [{}, {"block": False}], ids=str)
def test_padding_costs_no_products(options):
    fused = models(**options)[1]

    def products(inputs):
        with FlopCounterMode(display=False) as counter:
            fused(**inputs).loss.backward()
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)

    assert products(batch((30, 3, 3))) == products(batch((12, 12, 12)))


def test_dynamic_rope_sees_the_padded_length():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    reference, fused = pair(tiny(rope_parameters=rope, max_position_embeddings=6))
    inputs = batch((12, 5))
    inputs["attention_mask"][0, 5:], inputs["labels"][0, 5:] = 0, -100
    assert_trains_alike(reference, fused, inputs)


@pytest.mark.parametrize("family", ["llama", "mpt"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_a_target_predicted_from_padding_takes_the_padded_path(family, side):
    reference, fused = models(family)
    inputs = batch(side=side, prompt=0)
    if side == "right":
        inputs["labels"] = inputs["input_ids"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_trains_alike(reference, fused, inputs)
    assert sum("predicted from a pad position" in str(warning.message) for warning in caught) == 1


def test_without_labels_pad_positions_are_computed():
    reference, fused = models()
    inputs = batch()
    del inputs["labels"]
    assert_trains_alike(
        reference, fused, lambda model: model(**inputs, use_cache=False).logits.square().mean()
    )


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("options", [{}, {"block": False}], ids=str)
@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_two_forwards_then_one_backward_under_checkpointing(family, options, reentrant):
    reference, fused = models(family, **options)
    fused.gradient_checkpointing_enable({"use_reentrant": reentrant})
    first, second = batch((10, 4, 7)), batch((6, 10, 5))
    assert_trains_alike(reference, fused, lambda model: model(**first).loss + 2 * model(**second).loss)


def packed(examples, padding=0):
    tokens = torch.cat([*examples, torch.zeros(padding, dtype=torch.long)])[None]
    positions = torch.cat(
        [*(torch.arange(len(x)) for x in examples), torch.zeros(padding, dtype=torch.long)]
    )[None]
    inputs = {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": tokens.masked_fill(positions == 0, -100),
    }
    if padding:
        inputs["attention_mask"] = (torch.arange(tokens.shape[1]) < tokens.shape[1] - padding).long()[None]
    return {name: value.to(DEVICE) for name, value in inputs.items()}


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("way", ["default", "unpad=False", "block=False", "hooked", "hidden states"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_examples_are_as_if_alone(family, way, padding):
    reference, fused = models(
        family, **{"unpad=False": {"unpad": False}, "block=False": {"block": False}}.get(way, {})
    )
    examples = [torch.randint(VOCABULARY, (length,)) for length in (7, 1, 9)]
    inputs = packed(examples, padding) | {"output_hidden_states": way == "hidden states"}
    if way == "hooked":
        if BEFORE_5 and family == "mpt":
            pytest.skip("it insists on building its mask, so each example gets a row of its own")
        linear = [module for module in fused.modules() if isinstance(module, torch.nn.Linear)][1]
        linear.register_forward_hook(lambda module, args, y: y.view(1, 17 + padding, -1))

    def alone(model):
        rows = [x[None].to(DEVICE) for x in examples]
        return sum(model(input_ids=x, labels=x, num_items_in_batch=14).loss for x in rows)

    assert_same(loss_and_gradients(fused, inputs), loss_and_gradients(reference, alone))


@pytest.mark.parametrize("family", FAMILIES)
def test_changing_one_packed_example_leaves_the_next_alone_without_labels(family):
    fused, second = models(family)[1], torch.randint(VOCABULARY, (5,))
    logits = []
    for _ in range(2):
        inputs = packed([torch.randint(VOCABULARY, (6,)), second])
        logits.append(fused(input_ids=inputs["input_ids"], position_ids=inputs["position_ids"]).logits[0, 6:])
    assert torch.equal(*logits)


def test_packing_that_cannot_be_isolated_is_said_aloud():
    examples = [torch.randint(VOCABULARY, (4,))] * 2
    with pytest.warns(UserWarning, match="packed examples may attend to each other, because .* use_cache"):
        models()[1](**packed(examples), use_cache=True)


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize("use_cache", [None, False])
def test_positions_that_jump(use_cache):
    inputs = batch((6, 6))
    del inputs["attention_mask"]
    inputs |= {"position_ids": torch.tensor([[0, 1, 2, 40, 41, 42]], device=DEVICE), "use_cache": use_cache}
    assert_trains_alike(*models(), inputs)


def test_a_window_changed_after_the_rewrite():
    reference, fused = pair(tiny("mistral", sliding_window=4))
    reference.config.sliding_window = fused.config.sliding_window = 2
    with pytest.warns(UserWarning, match="changed since the rewrite"):
        assert_trains_alike(reference, fused, batch())


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_a_step_waits_for_the_device_once(family, readouts):
    fused, inputs = models(family)[1].bfloat16(), batch()
    loss_and_gradients(fused, inputs)
    readouts.clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            fused(**inputs).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [w.filename for w in caught if "called a synchronizing" in str(w.message)]
    assert len(readouts) == 1
