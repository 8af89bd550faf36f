"""Replays add large weights' gradients into `.grad`, and read casts that outlast them."""

import copy
import dataclasses
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch

from liger_lightning import apply
from liger_lightning.ops import _accumulation as in_place
from liger_lightning.rewrite.core.patch import rewrite_of
from liger_lightning.rewrite.runtime.graphs import accumulation, capture
from liger_lightning.rewrite.runtime.read_ahead import leaves_weights_alone
from tests.accumulating import CHANGES, SITUATIONS, assert_accumulates_alike, backward
from tests.accumulating import added as added
from tests.accuracy import distance
from tests.models import assert_same, batch, gradients, loss_and_gradients
from tests.rewrite.runtime.graphs import test_on_a_gpu as real
from tests.rewrite.runtime.graphs.twins import OPTIONS, narrow, runner_of, twins
from tests.rewrite.runtime.graphs.twins import graphs_anywhere as graphs_anywhere

HALF = torch.float16
ON_A_CPU = {"a tensor's hook", "retain_graph"}


@pytest.fixture(autouse=True)
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(accumulation, "LEAST_BYTES", 256)
    monkeypatch.setattr(accumulation, "MOST_GROWTH", 1000)


def groups_in(model):
    captures = runner_of(model).stack.captures.values()
    return [group for known in captures for own in known.values() for group in own.groups]


def accumulating(model):
    """Returns the model, rewritten, and with every further training forward a replay for accumulation."""
    model = copy.deepcopy(model)
    model.report = apply(model, graphs=True, **OPTIONS)
    model(**batch((3,)))
    runner_of(model).accumulates = True
    return model


@pytest.mark.parametrize(
    "situation", [x if x in ON_A_CPU else pytest.param(x, marks=pytest.mark.gpu) for x in SITUATIONS]
)
def test_what_looks_on_sees_the_originals(situation):
    reference = narrow(num_hidden_layers=1)
    replayed = accumulating(reference)
    assert_accumulates_alike(reference, replayed, situation)
    assert replayed.report.ran["graphs"] == 1 and all(len(x.products) == 7 for x in groups_in(replayed))


def test_products_leave_the_graphs_only_once_gradients_accumulate(added):
    eager, replayed = twins(narrow(num_hidden_layers=1))
    inputs = batch((6,))
    for count in (1, 1, 2):
        assert not added and not any(x.products for x in groups_in(replayed))
        for _ in range(count):
            backward(replayed, inputs)
        ours = gradients(replayed)
    assert all(x.products for x in groups_in(replayed)) and len(added) == 7
    backward(eager, inputs, scale=2 / 3)
    assert_same(ours, gradients(eager))


@pytest.mark.parametrize("growth", [0, 1000], ids=["added from the pool", "added in the product"])
def test_layers_that_share_a_weight_in_one_group(growth, monkeypatch, added):
    monkeypatch.setattr(capture, "GROUP_BYTES", 2**20)
    monkeypatch.setattr(accumulation, "MOST_GROWTH", growth)
    reference = narrow()
    first, second = reference.model.layers
    second.mlp.up_proj.weight = first.mlp.up_proj.weight
    replayed = accumulating(reference)
    inputs = batch((5,))
    for model in (reference, reference, replayed, replayed):
        backward(model, inputs)
    assert_same(gradients(replayed), gradients(reference))
    assert len(set(added)) == 13 and all(bool(x.products) == bool(growth) for x in groups_in(replayed))


def test_each_replay_reads_the_weights_as_they_are():
    replayed, plain = (accumulating(model) for model in [narrow(num_hidden_layers=1)] * 2)
    runner_of(plain).accumulates = False  # Its graph casts for itself.
    inputs, change = batch((3,)), CHANGES["one value through .data"]

    def assert_alike():
        assert_same(*(loss_and_gradients(model, inputs, HALF) for model in (replayed, plain)))
        assert replayed.report.ran["graphs"] == 1

    assert_alike()
    change(plain), change(replayed)
    assert_alike()
    assert leaves_weights_alone(replayed.model, rewrite_of(replayed.model).watched)
    casts = runner_of(replayed).stack.casts
    assert casts.bytes == sum(2 * x.numel() for x in replayed.model.layers.parameters() if x.ndim == 2)
    for model in (plain, replayed):  # It runs after the casts would have been refreshed.
        model.model.embed_tokens.register_forward_pre_hook(lambda *_, own=model: change(own))
    assert_alike()
    old, up = weakref.ref(replayed.model.layers[0].mlp.up_proj.weight), replayed.model.layers[0].mlp.up_proj
    up.weight = torch.nn.Parameter(up.weight.detach().clone())
    gc.collect()
    assert old() is None


class Constraining(torch.nn.Embedding):
    """It runs before the layers, and holds one of their weights within bounds."""

    def forward(self, ids):
        self.constrained[0].data.clamp_(-0.01, 0.01)
        return super().forward(ids)


def test_code_that_changes_a_weight_on_the_way_to_the_layers():
    model = narrow(num_hidden_layers=1)
    embedding = model.model.embed_tokens
    embedding.__class__, embedding.constrained = Constraining, [model.model.layers[0].mlp.up_proj.weight]
    replayed, inputs, results = accumulating(model), batch((3,)), []
    loss_and_gradients(replayed, inputs, HALF)
    replayed.model.layers[0].mlp.up_proj.weight.data.mul_(50)
    for _ in range(2):
        results.append(loss_and_gradients(replayed, inputs, HALF))
        assert replayed.report.ran["graphs"] == 1
    assert_same(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["cheap", "full"])
@pytest.mark.parametrize("name", [name for name, x in real.WORKLOADS.items() if not x.lora_rank])
def test_steps_of_ragged_micro_batches_are_the_eager_ones(name, level, monkeypatch, added):
    monkeypatch.setattr(capture, "GROUP_BYTES", 2**21)
    workload = real.WORKLOADS[name]
    replayed, eager = (real.rewritten(workload, graphs=x, recompute=level) for x in (True, False))
    models = replayed, eager, workload.build(real.CUDA).float()
    for _ in range(3):
        for inputs in real.batches_of(workload):
            for model in models:
                backward(model, inputs, torch.bfloat16 if model is not models[2] else None)
        for model in models:
            torch.optim.SGD(model.parameters(), 0).step()
        ours, theirs, truth = map(gradients, models)
        for key, x in theirs.items():
            assert ours[key].dtype == x.dtype, key
            assert distance(ours[key], truth[key]) <= 2 * distance(x, truth[key]) + 1e-4, key
        for weight in (x for model in models for x in model.parameters() if x.ndim == 2):
            weight.data.neg_()
    assert replayed.report.ran["graphs"] == 3, replayed.report
    assert all(x.products for x in groups_in(replayed)) and set(map(id, replayed.parameters())) & set(added)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_the_sum_is_that_of_the_micro_batches_own_gradients(graphs):
    """fp32 sums leave no room for a stale cast or a lost part, as bf16's distance from the truth might."""
    workload = dataclasses.replace(real.LLAMA, model=real.LLAMA.model | {"vocab_size": 4096}, rows=2)
    model, batches = real.rewritten(workload, graphs=graphs), real.batches_of(workload)
    twin = real.rewritten(workload, graphs=graphs)
    for change in [None, None, CHANGES["one value through .data"], CHANGES["foreach on .data"]]:
        total = dict.fromkeys(dict(model.named_parameters()), 0)
        for number, inputs in enumerate(batches):
            if change and number == 2:
                change(model), change(twin)
            backward(model, inputs, torch.bfloat16, 0.25)
            backward(twin, inputs, torch.bfloat16, 0.25)
            total = {name: total[name] + x for name, x in gradients(twin).items()}
        torch.optim.SGD(model.parameters(), 0).step()
        assert_same(gradients(model), total, 1e-5)
    assert runner_of(model).accumulates and not runner_of(twin).accumulates


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("settings", [{}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}])
def test_ddp_that_was_built_on_another_stream_waits_for_the_products(graphs, settings, tmp_path, monkeypatch):
    """Lightning builds it so. Each product is held back, so a reducer that did not wait would miss it."""
    add_product, waits = in_place.add_product, []

    def slowly(*arguments):
        waits.append(torch.cuda._sleep(2_000_000))
        add_product(*arguments)

    monkeypatch.setattr(in_place, "add_product", slowly)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    model, twin = (real.rewritten(real.LLAMA, graphs=graphs) for _ in range(2))
    batches = real.batches_of(real.LLAMA)[:3]
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            wrapped = torch.nn.parallel.DistributedDataParallel(model, **settings)
        torch.cuda.synchronize()
        for _ in range(3):
            for inputs in batches:
                with nullcontext() if inputs is batches[-1] else wrapped.no_sync():
                    backward(wrapped, inputs, torch.bfloat16, 1)
            ours = {name: x.clone() for name, x in gradients(model).items()}
            each = [loss_and_gradients(twin, inputs, torch.bfloat16) for inputs in batches]
            assert_same(ours, {name: sum(own[name] for own in each) for name in ours}, 1e-5)
    finally:
        torch.distributed.destroy_process_group()
    assert waits and ("graphs" in model.report.ran) == graphs
