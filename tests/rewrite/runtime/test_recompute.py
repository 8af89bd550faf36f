"""`recompute="auto"`, the default, is "cheap" where that fits, and runs where that would not."""

import copy
import math
import warnings
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import WORKLOADS
from liger_lightning import Options, apply
from liger_lightning.block import memory
from liger_lightning.optim import AdamW
from liger_lightning.rewrite.core.patch import rewrite_of
from liger_lightning.rewrite.runtime import model_memory, recompute
from liger_lightning.rewrite.runtime.open_forwards import OpenForwards
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import BEFORE_5, assert_same, batch, loss_and_gradients, pair, tiny
from tests.rewrite.runtime.stand_in_card import on_a_card, with_room

counted = pytest.mark.skipif(DEVICE != "cpu", reason="the stand-in card counts the CPU's tensors")


@cache
def deep():
    """The CPU's plain ops take more scratch than the kernels, which many layers and short rows outweigh."""
    torch.manual_seed(0)
    return tiny(num_hidden_layers=8, intermediate_size=96)


def choice(report):
    """Returns the note of what was chosen since the last call, if there is one."""
    notes = [note for note in report.notes if "recompute" in note]
    report.notes.clear()
    return "".join(notes)


def train(size, forwards=(0,), optimizer=torch.optim.SGD, beside=0, **options):
    """Takes two steps. `forwards` has the number of the model that each of a step's forwards runs.

    Returns the card's peak, the first model's weights, and its choice in each step.
    """
    models = [copy.deepcopy(deep()) for _ in set(forwards)]
    torch.manual_seed(0)
    reports, inputs, choices = [apply(model, **options) for model in models], batch((40,) * 4), []
    optimizer = optimizer([x for model in models for x in model.parameters()], lr=1e-2)
    with on_a_card(size, *models) as card:
        other = torch.empty(int(beside), dtype=torch.uint8)
        for _ in range(2):
            sum(models[number](**inputs).loss for number in forwards).backward()
            optimizer.step()
            optimizer.zero_grad()
            choices.append(choice(reports[0]))
        del other
    return card.peak, dict(models[0].named_parameters()), choices


@cache
def at_cheap(*arguments):
    return train(math.inf, *arguments, recompute="cheap")[:2]


@counted
@pytest.mark.parametrize(
    ("forwards", "optimizer", "share"),
    [
        ((0,), torch.optim.SGD, 0.75),
        ((0,), torch.optim.Adamax, 0.8),
        ((0, 0, 0), torch.optim.SGD, 0.6),
        ((0, 1), torch.optim.SGD, 0.75),
    ],
    ids=["one forward", "another optimizer", "three forwards", "two models"],
)
def test_it_trains_alike_on_a_card_that_is_too_small_for_cheap(forwards, optimizer, share):
    peak, expected = at_cheap(forwards, optimizer)
    _, weights, (first, second) = train(share * peak, forwards, optimizer)
    assert_same(weights, expected)
    # It saves all that it can until it knows how many forwards a step has.
    assert "'full' for 8 of 8" in first and "'mlp'" in second


@counted
def test_nothing_is_recomputed_where_cheap_just_fits_and_other_tensors_count():
    peak, _ = at_cheap((0,), torch.optim.Adamax)
    arguments = 1.1 * peak, (0,), torch.optim.Adamax
    found, _, choices = train(*arguments)
    assert (found, choices) == (peak, ["", ""])
    assert all(train(*arguments, beside=0.25 * peak)[2])
    with pytest.raises(torch.OutOfMemoryError):
        train(*arguments, beside=0.25 * peak, recompute="cheap")


@counted
def test_it_allows_for_layers_as_soon_as_they_thaw():
    model, inputs = copy.deepcopy(deep()).requires_grad_(False), batch((40,) * 4)
    report, choices = apply(model), []
    with on_a_card(0.75 * at_cheap((0,), torch.optim.SGD)[0], model):
        for thawed in (model.model.layers[-1], model.model.layers[-1], model):
            thawed.requires_grad_()
            model(**inputs).loss.backward()
            model.zero_grad()
            choices.append(choice(report))
    assert not choices[1] and "'mlp'" in choices[2]


@pytest.mark.skipif(BEFORE_5, reason="needs transformers 5")
def test_its_estimate_is_close_to_a_peak_that_a_gpu_measured(monkeypatch):
    workload = WORKLOADS["sft"]  # It has fp32 weights, bf16 autocast and AdamW.
    monkeypatch.setattr(model_memory, "value_sizes", lambda _: (4, 2))
    with torch.device("meta") as device:
        model = transformers.AutoModelForCausalLM.from_config(workload.config(), dtype=torch.float32)
    apply(model)
    levels, shape = rewrite_of(model.model).levels, recompute.BatchShape(max(map(sum, workload.lengths())))
    found = levels._read(model.model, model, shape, device)
    need = memory.peak(found.layer_bytes(shape), found.loss_bytes(shape)[0], found.waiting)
    held = 3 * sum(x.nbytes for x in model.parameters())
    measured = pytest.importorskip("tests.recipe.test_memory").MEASURED
    assert (held + need) / 2**30 == pytest.approx(measured["sft"], rel=0.03)


def needs(model, inputs):
    """Returns the least room, within a tenth, at which the model's next forward stays at "cheap"."""
    room = 2e4
    while True:
        with with_room(room := 1.1 * room), mock.patch.object(recompute, "READING_SECONDS", -1):
            fused = rewrite_of(model.model).levels
            shape = recompute.BatchShape(inputs["input_ids"].numel())
            if not fused.choose(model.model, model, shape, inputs["input_ids"].device).levels:
                return room


def test_it_counts_what_the_optimizer_and_the_user_already_save():
    def need(change, rows=batch((100,) * 4)):  # noqa: B008
        model = copy.deepcopy(deep())
        apply(model)
        kept_alive = change(model)  # noqa: F841
        return needs(model, rows)

    def wrap(model):
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))

    def freeze(model):
        for module in (model.model.embed_tokens, *model.model.layers[:-1]):
            module.requires_grad_(False)

    usual = need(id)
    for change in (lambda model: model.gradient_checkpointing_enable(), wrap, freeze):
        assert need(change) < 0.6 * usual
    few = batch((4,))  # Gradients and state now outweigh the activations.
    assert need(lambda model: AdamW(model.parameters(), state_bits=8, in_backward=True), few) < 0.6 * need(
        id, few
    )


@pytest.mark.parametrize("options", [{}, {"block": False}, {"keep_logits": True}, {"fp8": True}], ids=str)
def test_with_room_it_is_cheap_in_all_that_can_be_seen(options):
    seen, model, inputs = [], tiny(), batch()
    for level in ({}, {"recompute": "cheap"}):
        with with_room(1e12), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            fused = pair(model, **options, **level)[1]
            grads = loss_and_gradients(fused, inputs)
        patches = [type(rewrite_of(module)) for module in fused.modules()]
        line = rewrite_of(fused).stats.line(Options(**options, **level))
        values = {name: x.tolist() for name, x in grads.items()}
        seen.append((values, patches, line, str(fused.report), [str(x.message) for x in warned]))
    assert seen[0] == seen[1]


def test_a_step_with_room_neither_walks_the_weights_nor_asks_the_driver(monkeypatch):
    monkeypatch.setattr(recompute, "READING_SECONDS", math.inf)
    monkeypatch.setattr(recompute, "read_memory", read := mock.Mock(wraps=recompute.read_memory))
    model = pair(with_lora(tiny()))[1]
    with with_room(1e12) as card:
        for step, length in enumerate((20, 20, 20, 9, 14, 20, 5)):
            if step == 3:
                before = read.call_count, card.driver_calls
            model(**batch((length,))).loss.backward()
            if step % 2:
                model.zero_grad()
        assert before == (3, 3) == (read.call_count, card.driver_calls)
        card.size = (
            1  # Another process has taken the memory, which shows when a batch needs more than any before.
        )
        model(**batch((21,))).loss.backward()
    assert choice(model.report) and read.call_count == 3


MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("make", "options", "call"),
    [
        (lambda: with_lora(tiny(), lora_dropout=0.3), {}, {}),
        (lambda: with_lora(tiny(), lora_dropout=0.3, use_dora=True), {}, {}),
        (lambda: tiny("gpt2"), {}, {}),
        (tiny, {"block": False}, {}),
        (tiny, {"keep_logits": True}, {}),
        (lambda: tiny(attention_dropout=0.3), {}, {"labels": None, "use_cache": False}),
        pytest.param(
            lambda: tiny("qwen3_moe", **MOE), {}, {}, marks=pytest.mark.skipif(BEFORE_5, reason="needs 5")
        ),
    ],
    ids=["lora", "dora", "gpt2", "no blocks", "padded", "own loss", "experts"],
)
def test_results_do_not_depend_on_the_room_even_with_dropout(make, options, call):
    model, inputs, found = pair(make().train(), **options)[1], batch() | call, []

    def loss(model):
        output = model(**inputs)
        return output.logits.square().mean() if output.loss is None else output.loss

    for room in (1e12, 1):
        torch.manual_seed(1)
        with with_room(room), mock.patch.object(recompute, "READING_SECONDS", -1):
            found.append(loss_and_gradients(model, loss))
        assert bool(choice(model.report)) == (room == 1)
    assert_same(*found)


def halve_scales(model):
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(0.5)


SWITCHES = {
    "eval": lambda model: model.eval(),
    "another scale": halve_scales,
    "another adapter": lambda model: model.set_adapter("other"),
    "no adapter": lambda model: model.disable_adapter_layers(),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_second_run_does_not_see_what_was_switched_after_the_first(switch):
    """DoRA keeps the layers on their own code. The next forward must see the switch."""
    model, inputs, found = with_lora(tiny(), lora_dropout=0.3, use_dora=True), batch(), []
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    trained = [name for name, x in model.named_parameters() if x.requires_grad]
    for room in (1e12, 1):
        own = pair(model.train())[1]
        torch.manual_seed(1)
        with with_room(room):
            loss = own(**inputs).loss
            SWITCHES[switch](own)
            weights = {name: own.get_parameter(name).requires_grad_() for name in trained}
            loss.backward()
            assert bool(choice(own.report)) == (room == 1)
            found.append({name: x.grad for name, x in weights.items()} | {"next": own(**inputs).loss})
    assert_same(*found)


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)


def on_two_devices(model):
    model.model.layers[1].spare = torch.nn.Parameter(torch.empty(1, device="meta"), requires_grad=False)


@pytest.mark.filterwarnings("ignore:liger_lightning")
@pytest.mark.parametrize("case", [hooked, on_two_devices, "widths_in", "allocated", "checkpoint"])
def test_what_cannot_be_planned_stays_cheap(case, monkeypatch):
    (reference, model), inputs = pair(tiny()), batch()

    def loss(model):
        if case == "checkpoint":
            return checkpoint(lambda: model(**inputs).loss, use_reentrant=False)
        return model(**inputs).loss

    with with_room(1) as card:
        if callable(case):
            case(model)
        elif case != "checkpoint":
            monkeypatch.setattr(
                card if case == "allocated" else recompute, case, mock.Mock(side_effect=KeyError)
            )
        for _ in range(2):
            assert_same(loss_and_gradients(model, loss), loss_and_gradients(reference, loss))
    assert not choice(model.report)


def test_forwards_are_expected_as_before_the_last_backward_pass():
    forwards, x = OpenForwards(), torch.ones(1, requires_grad=True)

    def run(name):
        expected, y = forwards.expected(), 2 * x
        forwards.add(name, (y,), int)
        return expected, y

    for turn in range(2):
        expected, outputs = zip(*map(run, "abc"), strict=True)
        assert expected == ((["b", "c"], ["c"], []) if turn else ([], [], []))
        sum(outputs).backward()
    # A forward whose output is dropped waits for nothing.
    assert [run("d")[0] for _ in range(2)] == [["b", "c"], []]
