"""Replayed layers against the same rewrite run eagerly. Without a GPU, a tape stands for the graphs."""

import copy
import random
import weakref

import pytest
import torch
import transformers

from liger_lightning.rewrite.runtime.graphs.capacity import Capacity, rounded_up
from liger_lightning.rewrite.runtime.graphs.pool import Pool
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import (
    BEFORE_4_53,
    BEFORE_5,
    VOCABULARY,
    assert_same,
    batch,
    gradients,
    loss_and_gradients,
)
from tests.rewrite.runtime.graphs.twins import (
    EXPERTS,
    NARROW,
    assert_alike,
    narrow,
    runner_of,
    twins,
)
from tests.rewrite.runtime.graphs.twins import graphs_anywhere as graphs_anywhere
from tests.rewrite.runtime.shared_rows import HYBRID, forked, stats_of, with_slow_decays


def test_only_a_batch_that_sets_a_record_gets_no_spare_rows():
    captured = []
    for tokens in (1600, 1056, 2480, 2496, 2400, 3008):
        captured.append(Capacity(tokens, 3).widened(captured))
    assert [x.tokens for x in captured] == [1600, 1152, 2480, 2560, 2432, 3008]
    assert Capacity(16, 9).widened([]).segments == Capacity(16, 2).widened([Capacity(32, 16)]).segments == 16


def test_a_record_is_captured_again_for_a_batch_just_above_it():
    eager, replayed = twins(narrow(num_hidden_layers=1))
    for lengths, capacities in (((70, 60), [144]), ((72, 72), [144]), ((73, 72), [160]), ((70, 60), [160])):
        assert_alike(eager, replayed, batch(lengths), layers=1)
        assert [x.tokens for x in runner_of(replayed).stack.capacities()] == capacities


def test_only_the_native_allocator_keeps_lent_memory_in_place(monkeypatch):
    _, replayed = twins(narrow())
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    assert "not cudaMallocAsync" in runner_of(replayed).stack._obstacle(torch.device("cuda"))


def test_many_slabs_take_one_allocation_each(monkeypatch):
    """The allocator that stands in here takes new memory unless a block has been freed."""
    alive, reserved, sizes, empty = weakref.WeakSet(), [0], [], torch.empty

    def allocate(size, **_):
        sizes.append(size)
        alive.add(block := empty(0))
        reserved[0] = max(reserved[0], len(alive) * size)
        return block

    pool = object.__new__(Pool)
    pool.device, pool.bytes, pool.slabs = None, 0, 0
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: {"max_split_size": 32 << 20})
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: reserved[0])
    monkeypatch.setattr(torch, "empty", allocate)
    pool.grow_to(3000 << 20)
    assert sizes == [30 << 20] * 100 and reserved == [pool.slabs] and not alive


def test_capacities_are_few_and_waste_little():
    draw = random.Random(0)
    for rows in (1, 2, 6, 16):
        counts = [
            sum(min(round(draw.lognormvariate(5.9, 0.6)), 1024) for _ in range(rows)) for _ in range(5000)
        ]
        capacities = list(map(rounded_up, counts))
        assert all(
            capacity >= count and capacity % 16 == 0
            for capacity, count in zip(capacities, counts, strict=True)
        )
        assert 1 - sum(counts) / sum(capacities) < (0.1 if rows < 6 else 0.03) and len(set(capacities)) <= 32
    assert [rounded_up(n) for n in (1, 512, 513, 2049, 4096, 4097)] == [16, 512, 640, 2176, 4096, 4352]


def test_ragged_batches_share_a_capture_and_nothing_held_is_overwritten():
    eager, replayed = twins(narrow())
    packed = batch((9,)) | {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]], device=DEVICE)}
    del packed["attention_mask"]
    first = assert_alike(eager, replayed, batch((6, 4)))
    before = copy.deepcopy(first)
    for inputs in (batch((3, 7, 5), "left"), batch((12, 7)), packed, batch((8, 8))):
        assert_alike(eager, replayed, inputs)
    assert all(torch.equal(first[name], before[name]) for name in first)
    (captures,) = runner_of(replayed).stack.captures.values()
    assert sorted(captures) == [16, 32] and "CUDA graphs replay the layers." in replayed.report.notes


def test_more_examples_than_a_capture_has_segments_for():
    eager, replayed = twins(narrow(num_hidden_layers=1))
    for lengths in ((6, 4), (4, 1, 1, 1, 2, 1, 1, 1, 3)):
        assert_alike(eager, replayed, batch(lengths, prompt=1), 1)


def test_nan_in_the_padding_and_in_spare_rows_reaches_nothing():
    eager, replayed = twins(narrow(num_hidden_layers=1, attention_bias=True))
    inputs = batch((8, 7))
    embedded = torch.randn(2, 8, 16, device=DEVICE, requires_grad=True)
    poisoned = {"input_ids": None, "inputs_embeds": embedded * float("nan")}
    loss_and_gradients(replayed, inputs | poisoned)
    inputs = batch((8, 3))
    with torch.no_grad():
        embedded[1, 3:] = float("nan")
    found = assert_alike(eager, replayed, inputs | {"input_ids": None, "inputs_embeds": embedded}, 1)
    assert all(x.isfinite().all() for x in found.values() if x is not None)


def test_accumulation_and_both_kinds_of_zero_grad():
    models, batches = twins(narrow(num_hidden_layers=1)), [batch((5, 3)), batch((4,))]
    results = []
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for to_none in (False, True):
            for inputs in batches:
                model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad(to_none)
        results.append(dict(model.named_parameters()))
    assert models[1].report.ran["graphs"] == 1
    assert_same(*results)


@pytest.mark.parametrize("level", ["none", "mlp", "full", "auto", "the user's"])
def test_every_level_with_new_dropout_masks_at_each_replay(level):
    if level == "the user's" and BEFORE_4_53:
        pytest.skip("its backbone does the checkpointing")
    model = with_lora(narrow(num_hidden_layers=1), lora_dropout=0.25, target_modules=["v_proj", "down_proj"])
    if level == "the user's":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    eager, replayed = twins(model, recompute="cheap" if level == "the user's" else level)
    inputs = batch((5, 3))
    first = assert_alike(eager, replayed, inputs, 1)["loss"]
    assert replayed(**inputs).loss != first and replayed.report.ran["graphs"]


def test_adapters_inside_the_activation_kernels(launches):
    model = with_lora(narrow(num_hidden_layers=1), target_modules=["gate_proj", "up_proj", "down_proj"])
    assert_alike(*twins(model), batch((5, 3)), 1)
    assert "lora_mlp_backward_kernel" in launches


@pytest.mark.skipif(BEFORE_5, reason="its experts are a list of modules")
@pytest.mark.parametrize("level", ["cheap", "full"])
def test_experts(level):
    eager, replayed = twins(narrow("qwen3_moe", num_hidden_layers=1, **EXPERTS), recompute=level)
    for lengths in ((5, 3), (2, 4, 3)):
        assert_alike(eager, replayed, batch(lengths), 1)
    assert replayed.report.ran["experts"] == 1
    with pytest.warns(UserWarning, match="router logits are asked for"):
        assert_alike(eager, replayed, batch((3, 4)) | {"output_router_logits": True}, 0)


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_a_delta_rule():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "layer_types": ["linear_attention"]}
    heads |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    eager, replayed = twins(narrow("qwen3_5_text", num_hidden_layers=1, **heads))
    for lengths in ((5, 3), (2, 4, 3)):
        assert_alike(eager, replayed, batch(lengths), 1)
    assert replayed.report.ran["delta_rule"] == 1


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_mamba():
    heads = {"num_heads": 1, "head_dim": 32, "n_groups": 1, "state_size": 8}
    eager, replayed = twins(narrow("mamba2", num_hidden_layers=1, **heads))
    assert_alike(eager, replayed, batch((5, 3)), 1)
    assert_alike(eager, replayed, batch((2, 7)), 1)
    assert replayed.report.ran["mamba"] == 1


@pytest.mark.skipif(BEFORE_5, reason="the wrapper was laid out in another way")
def test_a_vision_wrapper_with_two_kinds_of_layer():
    text = NARROW | {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "head_dim": 8, "sliding_window": 3}
    text["layer_types"] = ["sliding_attention", "full_attention"]
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model("gemma3", text_config=text, vision_config=tower)
    eager, replayed = twins(transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train())
    for lengths in ((7, 4), (3, 8)):
        inputs = batch(lengths)
        assert_alike(eager, replayed, inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])})


def test_two_forwards_evaluation_and_retain_graph():
    models, batches = twins(narrow()), [batch((5, 3)), batch((4, 4))]
    results = []
    with pytest.warns(UserWarning, match="still waiting for its backward pass"):
        for model in models:
            first, second = (model(**inputs).loss for inputs in batches)
            with torch.no_grad():
                held_out = model(**batches[1]).loss
            first.backward(retain_graph=True)
            (3 * first + second).backward()
            results.append(gradients(model) | {"held out": held_out})
    assert_same(*results)
    with pytest.raises(RuntimeError, match="a second time"):
        first.backward()
    assert_alike(*models, batches[0])


def test_a_second_derivative_is_refused_with_advice():
    replayed = twins(narrow(num_hidden_layers=1))[1]
    weight = replayed.model.layers[0].mlp.up_proj.weight
    with pytest.raises(RuntimeError, match=r"no second derivative.*revert"):
        (grad,) = torch.autograd.grad(replayed(**batch((5, 3))).loss, weight, create_graph=True)
        grad.square().sum().backward()


def test_shared_prefixes_are_replayed_with_any_tree():
    model = narrow("mistral", sliding_window=11, num_hidden_layers=1)
    replayed = twins(model)[1]
    # The first three fit one capture: a fork, a chain, and a fork without padding. The last shares nothing.
    for inputs in forked((6, 9, 0)), forked((0, 17), 9), forked((8, 8)), batch((12, 7, 9)):
        assert_same(loss_and_gradients(replayed, inputs), loss_and_gradients(model, inputs))
        assert replayed.report.ran["graphs"] == 1
        assert bool(stats_of(replayed).repeats) == (inputs["labels"][0, 0] >= 0)
    assert [len(x) for x in runner_of(replayed).stack.captures.values()] == [1, 1]


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mamba2", {"num_heads": 2, "head_dim": 16, "n_groups": 1, "state_size": 8}),
        pytest.param(
            "qwen3_5_text", HYBRID | {"num_hidden_layers": 2, "rms_norm_eps": 1e-5}, marks=pytest.mark.gpu
        ),
        pytest.param(
            "lfm2", {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}, marks=pytest.mark.gpu
        ),
    ],
)
def test_a_state_is_forked_in_a_replay_of_any_tree(family, settings):
    model = with_slow_decays(narrow(family, **{"num_hidden_layers": 1} | settings))
    replayed = twins(model)[1]
    for inputs in forked((6, 9, 0)), forked((0, 17), 9):
        assert_same(loss_and_gradients(replayed, inputs), loss_and_gradients(model, inputs))
        assert replayed.report.ran["graphs"] and stats_of(replayed).repeats
    assert [len(x) for x in runner_of(replayed).stack.captures.values()] == [1]


def test_a_capture_runs_no_checkpoint_of_the_users():
    """It would read the generators' state, which a capture on a GPU forbids."""
    if BEFORE_5:
        pytest.skip("its experts wait for the device")
    model = narrow("qwen3_moe", num_hidden_layers=1, **EXPERTS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    eager, replayed = twins(model)
    calls, layer = [], replayed.model.layers[0]
    theirs = layer._gradient_checkpointing_func
    layer._gradient_checkpointing_func = lambda *args: calls.append(1) or theirs(*args)
    replayed(**batch((3,)))  # The change makes this step an eager one.
    calls.clear()
    assert_alike(eager, replayed, batch((4, 3)), 1)
    assert not calls
