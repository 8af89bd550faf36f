"""What only real CUDA graphs can show: half precision, their memory, other threads, and failed captures."""

import copy
import dataclasses
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import distributed

from benchmarks.workloads import LLAMA_1B, QWEN_HYBRID, QWEN_MOE, Workload, on_device
from liger_lightning import apply
from liger_lightning.rewrite.runtime.fp8 import choice
from liger_lightning.rewrite.runtime.graphs import capture, pool
from liger_lightning.rewrite.runtime.graphs.host_bound import SlowStep
from tests.accuracy import distance
from tests.models import gradients, loss_and_gradients
from tests.rewrite.runtime.graphs.twins import runner_of

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SHARED_KEYS = {"layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"model_type": "gemma4_text", "global_head_dim": 512, "vocab_size_per_layer_input": 512}
LLAMA = Workload("ragged", LLAMA_1B | SMALL, 3, 300, "mixed", padded=True, pad_to=1, steps=5)


def variant(model=None, **changes):
    return dataclasses.replace(LLAMA, model=LLAMA.model | (model or {}), **changes)


def batches_of(workload):
    return [on_device(batch, CUDA) for batch in workload.batches(500)[1]]


def rewritten(workload, **options):
    model = workload.build(CUDA)
    model.report = apply(model, **options)
    return model


def assert_as_eager(replayed, eager, inputs, exact=None):
    """As near to the results in fp32 as the eager path is; without those, within bf16's last bit of it."""
    results = []
    for model in (replayed, eager):
        torch.manual_seed(1)
        results.append(loss_and_gradients(model, inputs, torch.bfloat16))
    ours, theirs = results
    truth = exact and loss_and_gradients(exact, inputs)
    for name, x in theirs.items():
        assert ours[name].dtype == x.dtype, name
        if truth:
            assert distance(ours[name], truth[name]) <= 2 * distance(x, truth[name]) + 1e-4, name
        else:
            assert distance(ours[name], x) <= 2**-7, name


WORKLOADS = {
    "fp32 weights": LLAMA,
    "bf16 weights": variant(precision="bf16"),
    "heads of 256": variant({"head_dim": 256}),
    "a window": variant({"model_type": "mistral", "head_dim": 32, "sliding_window": 40}),
    "dense": variant({"head_dim": 128}, padded=False, length=100),
    "dropout": variant(precision="bf16", lora_rank=8, lora_dropout=0.1),
    "hybrid": dataclasses.replace(LLAMA, model=QWEN_HYBRID | SMALL | {"full_attention_interval": 3}),
    "shared keys, heads of 512": dataclasses.replace(LLAMA, model=SMALL | SHARED_KEYS),
    "4 bits": variant(precision="bf16", lora_rank=8, four_bit=True),
    "experts": dataclasses.replace(
        LLAMA, model=QWEN_MOE | SMALL | {"num_experts": 8, "moe_intermediate_size": 64}
    ),
}


@pytest.mark.parametrize("level", ["cheap", "full"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_results_are_the_eager_ones(name, level, monkeypatch):
    workload = WORKLOADS[name]
    if workload.four_bit:
        pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(capture, "GROUP_BYTES", 2**21)
    replayed, eager = (rewritten(workload, graphs=x, recompute=level) for x in (True, False))
    exact = None if workload.lora_rank else workload.build(CUDA).float()
    for inputs in batches_of(workload) * 2:
        assert_as_eager(replayed, eager, inputs, exact)
    assert replayed.report.ran["graphs"] == 3, replayed.report


@pytest.mark.parametrize("name", ["fp32 weights", "dropout"])
def test_fp8(name, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with FP8")
    monkeypatch.setattr(choice, "LEAST_TOKENS", 0)
    monkeypatch.setattr(choice, "LEAST_WIDTH", 0)
    replayed, eager = (rewritten(WORKLOADS[name], graphs=x, fp8=True) for x in (True, False))
    exact = rewritten(WORKLOADS[name], graphs=False)
    for inputs in batches_of(WORKLOADS[name]):
        results = []
        for model in (replayed, eager, exact):
            torch.manual_seed(1)
            results.append(loss_and_gradients(model, inputs, torch.bfloat16))
        ours, theirs, truth = results
        assert all(distance(ours[n], x) <= 2 * distance(theirs[n], x) + 1e-3 for n, x in truth.items())
    assert replayed.report.ran["graphs"] == 3 and replayed.report.ran["fp8"] == 21


def test_a_grad_scaler_skips_the_same_steps():
    scales = []
    for graphs in (True, False):
        model, scaler = rewritten(LLAMA, graphs=graphs), torch.amp.GradScaler(init_scale=2.0**24)
        optimizer, history = torch.optim.SGD(model.parameters(), 0.01), []
        for inputs in batches_of(LLAMA) * 3:
            with torch.autocast("cuda", torch.float16):
                loss = model(**inputs).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append((scaler.get_scale(), loss.item()))
        assert ("graphs" in model.report.ran) == graphs
        scales.append(torch.tensor(history))
    assert scales[0][-1, 0] == scales[0][-2, 0] < 2**24
    torch.testing.assert_close(*scales, rtol=1e-3, atol=0)


@pytest.mark.parametrize("settings", [{}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}])
def test_ddp(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(capture, "GROUP_BYTES", 2**21)
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        results = []
        for graphs in (True, False):
            model = rewritten(LLAMA, graphs=graphs)
            wrapped, reduced = torch.nn.parallel.DistributedDataParallel(model, **settings), []

            def halve(seen, bucket):
                seen.append(bucket.index())
                return (
                    distributed.all_reduce(bucket.buffer().div_(2), async_op=True)
                    .get_future()
                    .then(lambda x: x.value()[0])
                )

            wrapped.register_comm_hook(reduced, halve)
            for inputs in batches_of(LLAMA):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = wrapped(**inputs).loss
                loss.backward()
            assert ("graphs" in model.report.ran) == graphs and reduced.count(0) == LLAMA.steps
            results.append(gradients(model))
    finally:
        distributed.destroy_process_group()
    assert all(distance(results[0][name], x) <= 2**-7 for name, x in results[1].items())


def test_another_threads_calls_do_not_break_a_capture():
    replayed, eager = (rewritten(LLAMA, graphs=x) for x in (True, False))
    stop, rounds = threading.Event(), []

    def load():
        while not stop.wait(0.001):
            pinned = torch.ones(2 ** (10 + len(rounds) % 14)).pin_memory()
            rounds.append(pinned.to(CUDA, non_blocking=True)[-1].item())

    thread = threading.Thread(target=load)
    thread.start()
    try:
        for inputs in batches_of(LLAMA):
            assert_as_eager(replayed, eager, inputs)
        assert thread.is_alive() and set(rounds) == {1}
    finally:
        stop.set()
        thread.join()
    assert replayed.report.ran["graphs"] == 3


FAULTS = {
    "their capture failed": lambda x: x.sum().item(),
    "no room": lambda x: x.new_empty(2**42),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_the_process_is_whole_after_a_capture_that_fails(reason, monkeypatch):
    (replayed, eager), run = (rewritten(LLAMA, graphs=x) for x in (True, False)), capture._run
    with monkeypatch.context() as patched, pytest.warns(UserWarning, match=reason):
        patched.setattr(capture, "_run", lambda *args: FAULTS[reason](run(*args)))
        for inputs in batches_of(LLAMA):
            assert_as_eager(replayed, eager, inputs)
    assert "graphs" not in replayed.report.ran
    torch.cuda.empty_cache()
    assert torch.rand(64, device=CUDA).std() > 0
    again = rewritten(LLAMA, graphs=True)
    for inputs in batches_of(LLAMA):
        assert_as_eager(again, eager, inputs)
    assert again.report.ran["graphs"] == 3


def test_capacities_share_one_pool_even_as_they_grow():
    workload = variant(
        {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8},
        precision="bf16",
        length=4096,
    )
    draw, sizes = torch.Generator().manual_seed(0), []
    for lengths in ([4000, 4000], [1000, *range(1000, 4001, 300)]):
        model = rewritten(workload, graphs=True)
        for length in lengths:
            loss_and_gradients(model, on_device(workload.batch([length, 9], 500, draw), CUDA))
        assert model.report.ran["graphs"] == 8
        sizes.append(runner_of(model).pool_bytes)
    print(f"MiB for one capacity, and for eleven: {[size >> 20 for size in sizes]}")
    assert 0 < sizes[1] <= 1.5 * sizes[0]


@pytest.mark.parametrize("settings", ["max_split_size_mb:128", "expandable_segments:True", ""])
def test_the_pool_grows_by_what_is_missing(settings):
    code = """
import torch
from liger_lightning.rewrite.runtime.graphs.pool import Pool
pool = Pool(torch.device("cuda", 0))
for mib in (400, 300, 1000):
    with pool.capture():
        pool.grow_to(mib * 2**20)
        [torch.zeros(10 * 2**20, dtype=torch.uint8, device="cuda") for _ in range(mib // 10 - 1)]
    print(pool.bytes >> 20)
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    first, second, third = map(int, output.split())
    assert 380 <= first == second <= 440 and 980 <= third <= 1060


def test_a_replay_on_memory_that_holds_nan(monkeypatch):
    lent, pool_lent = [], pool.Pool.lent
    monkeypatch.setattr(pool.Pool, "lent", staticmethod(lambda x: lent.append(pool_lent(x)) or lent[-1]))
    replayed, eager = (rewritten(LLAMA, graphs=x) for x in (True, False))
    for inputs in batches_of(LLAMA) * 2:
        for x in lent:
            x.fill_(float("nan"))
        assert_as_eager(replayed, eager, inputs)
    assert lent and replayed.report.ran["graphs"] == 3


def test_auto_replays_only_where_the_device_waits():
    model, inputs = rewritten(LLAMA), batches_of(LLAMA)[0]
    busy = copy.deepcopy(model)
    busy.report = apply(busy)
    for _ in range(5):
        torch.cuda._sleep(10**9)
        loss_and_gradients(busy, inputs | {"attention_mask": None, "use_cache": False}, torch.bfloat16)
    assert "graphs" not in busy.report.ran and "keeps ahead of the device" in str(busy.report)
    for _ in range(200):  # Other work on the card may hold ours up for a while.
        loss_and_gradients(model, inputs, torch.bfloat16)
        if "graphs" in model.report.ran:
            break
    assert "because the host was the limit" in str(model.report)


@pytest.mark.parametrize(("host_ms", "gains"), [(1e-3, False), (1e6, True)])
def test_auto_gives_the_pool_back_if_replays_gain_nothing(host_ms, gains):
    model, eager, inputs = rewritten(LLAMA), rewritten(LLAMA, graphs=False), batches_of(LLAMA)[0]
    for _ in range(3):
        runner_of(model).detector.observe(SlowStep(1000, host_ms))
    replayed = []
    for _ in range(10):
        assert_as_eager(model, eager, inputs)
        replayed.append("graphs" in model.report.ran)
        if len(replayed) == 2:
            handle = runner_of(model).stack.pool.handle
    assert replayed == [False, *[True] * 8, gains]
    assert any(x["segment_pool_id"] == handle for x in torch.cuda.memory_snapshot()) == gains


def test_an_evaluation_gets_the_pools_memory():
    workload = variant(
        {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}, precision="bf16"
    )
    model, draw = rewritten(workload, graphs=True), torch.Generator().manual_seed(0)
    for _ in range(3):
        loss_and_gradients(model, on_device(workload.batch([300] * 32, 500, draw), CUDA))
    held = runner_of(model).pool_bytes
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + held // 4
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(held * 3 // 4, dtype=torch.uint8, device=CUDA)
        with torch.no_grad():
            model.eval()(**batches_of(workload)[0])
        assert len(torch.empty(held * 3 // 4, dtype=torch.uint8, device=CUDA)) > 2**28
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
