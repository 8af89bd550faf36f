"""FSDP2 without its copies gives what it gives with them, as one rank of four whose peers are imagined.

`tests/distributed` trains with real ranks. Here the collectives are slow, so on a GPU a missing wait shows.
"""

import copy
import weakref
from collections import Counter
from contextlib import nullcontext
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

import liger_lightning
from liger_lightning import distributed, kernels
from liger_lightning._compat import coalescing
from liger_lightning.block import linear
from liger_lightning.distributed import ShardingPlan, fsdp
from liger_lightning.ops._precision import product
from tests.accuracy import DEVICE
from tests.models import batch, tiny

RANKS, LAYERS = 4, 3
known_fsdp = pytest.mark.skipif(not coalescing.IS_KNOWN_FSDP, reason="this torch's FSDP2 is left as it is")


def dawdle():
    if DEVICE == "cuda":
        torch.cuda._sleep(10_000_000)


def gather(output_tensor, input_tensor, **_):
    """Each imagined rank has this one's values, times a factor of its own."""
    dawdle()
    factors = torch.arange(RANKS, 0, -1, device=DEVICE)[:, None] / RANKS
    output_tensor.view(RANKS, -1).copy_(factors * input_tensor)


def scatter(output, input, **_):
    """Every rank's chunk counts, each with a factor of its own."""
    dawdle()
    output.copy_(sum(chunk / 2**rank for rank, chunk in enumerate(input.view(RANKS, -1))))


@pytest.fixture
def calls(monkeypatch):
    """Counts the coalesced collectives. `calls.inputs` refers weakly to what they were given to sum."""
    counts = Counter()
    counts.inputs = []

    def each(group, function, outputs, inputs, options):
        counts[function.__name__] += 1
        counts.inputs += [weakref.ref(x) for x in inputs if function is scatter]
        for pair in zip(outputs, inputs, strict=True):
            function(*pair)

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    for name in ("all_gather_into_tensor", "all_gather_single"):
        monkeypatch.setattr(dist, name, gather, raising=False)
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        monkeypatch.setattr(dist, name, scatter, raising=False)
    monkeypatch.setattr(dist.ProcessGroup, coalescing.GATHER, partialmethod(each, gather))
    monkeypatch.setattr(dist.ProcessGroup, coalescing.SCATTER, partialmethod(each, scatter))
    yield counts
    dist.destroy_process_group()


def gradients(model, plan, dtype=torch.bfloat16, change=None, rewrites=True, steps=2, kind=torch.Tensor):
    """Returns the shards' gradients in each step, which has two microbatches and an evaluation."""
    model = distributed.shard(copy.deepcopy(model), None, plan, dtype=dtype)
    for unit in model.modules() if change else ():
        if isinstance(unit, FSDPModule):
            change(unit)
    if rewrites:
        liger_lightning.apply(model)
    torch.manual_seed(1)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(steps):
        for is_last in (False, True):
            with distributed.accumulating(model, not is_last):
                with torch.autocast(DEVICE, dtype) if dtype else nullcontext():
                    loss = model(**batch((12, 9))).loss
                dawdle()
                loss.as_subclass(kind).backward()
        found.append({name: x.grad.to_local().clone() for name, x in model.named_parameters()})
        with torch.inference_mode():
            model(**batch((5,)))
        optimizer.step()
        optimizer.zero_grad()
    return found


def with_copies(monkeypatch, *args, **kwargs):
    with monkeypatch.context() as patch:
        patch.setattr(fsdp, "_cut_copies", lambda *_: None)
        return gradients(*args, **kwargs)


@known_fsdp
@pytest.mark.parametrize(
    ("plan", "dtype", "sizes", "gathers", "scatters"),
    [
        # A microbatch gathers the root and the head, and each layer twice. The head has one weight to sum.
        (
            ShardingPlan(RANKS, splits_head=True, prefetch=2),
            None,
            {"vocab_size": 260},
            2 * (2 * 8 + 5),
            2 * 2 * 4,
        ),
        # Rows that the ranks do not divide are summed through a buffer.
        (
            ShardingPlan(RANKS, 1),
            torch.bfloat16,
            {"vocab_size": 259, "intermediate_size": 50},
            2 * (2 * 6 + 4),
            0,
        ),
    ],
    ids=["fp32", "uneven"],
)
def test_the_gradients_are_fsdps_own(calls, monkeypatch, launches, plan, dtype, sizes, gathers, scatters):
    model = tiny(num_hidden_layers=LAYERS, tie_word_embeddings=False, **sizes)
    expected = with_copies(monkeypatch, model, plan, dtype)
    assert not calls
    monkeypatch.setattr(fsdp, "use_triton", lambda *_: True)
    torch.testing.assert_close(gradients(model, plan, dtype), expected, rtol=0, atol=0)
    assert (calls["gather"], calls["scatter"]) == (gathers, scatters)
    assert ("chunks_kernel" in launches) == (not scatters)
    assert not any(x() is not None for x in calls.inputs)


@known_fsdp
@pytest.mark.parametrize("defers", [False, True])
def test_blocks_make_gradients_in_fp32_that_need_no_copy(calls, monkeypatch, defers):
    model, plan = tiny(num_hidden_layers=LAYERS), ShardingPlan(RANKS, LAYERS, defers_sum=defers)
    (expected,), asked = with_copies(monkeypatch, model, plan, steps=1), set()
    monkeypatch.setattr(
        linear, "product", lambda a, b, dtype: asked.add((a.dtype, dtype)) or product(a, b, dtype)
    )
    (found,) = gradients(model, plan, steps=1)
    assert (torch.bfloat16, torch.float32) in asked
    assert calls["scatter"] == LAYERS * (1 if defers else 2)
    for name, x in expected.items():  # FSDP2's were rounded to bf16, which has 8 bits.
        assert (found[name] - x).norm() <= 2**-8 * x.norm(), name


@known_fsdp
def test_a_users_later_settings_hold(calls, monkeypatch):
    def change(unit):
        unit.set_custom_all_gather(type(unit._get_fsdp_state()._fsdp_param_group._all_gather_comm)())

    model, plan = tiny(), ShardingPlan(RANKS, 1)
    expected = with_copies(monkeypatch, model, plan, rewrites=False)
    found = gradients(model, plan, change=change, rewrites=False)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert calls["scatter"] and not calls["gather"]


@known_fsdp
def test_the_loss_may_be_of_a_tensor_subclass(calls, monkeypatch):
    """Its `backward` turns `__torch_function__` off for the whole pass."""
    model, plan, kind = tiny(), ShardingPlan(RANKS, 1), type("Loss", (torch.Tensor,), {})
    expected = with_copies(monkeypatch, model, plan, rewrites=False, steps=1)
    found = gradients(model, plan, rewrites=False, steps=1, kind=kind)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@known_fsdp
@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch")
def test_an_unused_weight_may_get_zeros_beside_gradients_in_fp32(calls, monkeypatch):
    model, plan = tiny(), ShardingPlan(RANKS, 1)
    model.model.layers[1].unused = torch.nn.Parameter(torch.ones(RANKS, device=DEVICE))
    options = {"change": lambda x: x.set_reduce_scatter_unused_params(True), "rewrites": False, "steps": 1}
    expected = with_copies(monkeypatch, model, plan, **options)
    torch.testing.assert_close(gradients(model, plan, **options), expected, rtol=0, atol=0)
    assert calls["scatter"]


def test_another_torch_keeps_its_fsdp(calls, monkeypatch):
    for module in ("fsdp_gathers", "fsdp_sums"):
        monkeypatch.setattr(f"liger_lightning._compat.{module}.IS_KNOWN_FSDP", False)
    (found,) = gradients(tiny(), ShardingPlan(RANKS), rewrites=False, steps=1)
    assert not calls and all(x.isfinite().all() for x in found.values())


@known_fsdp
def test_a_real_back_end_takes_the_coalesced_calls(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        inputs = [torch.randn(size, device=DEVICE) for size in (5, 4096)]
        gathered, summed = ([torch.zeros_like(x) for x in inputs] for _ in range(2))
        coalescing.gather_together(gathered, inputs, dist.group.WORLD)
        coalescing.scatter_together(summed, inputs, dist.group.WORLD, dist.ReduceOp.SUM)
        torch.testing.assert_close([gathered, summed], [inputs, inputs], rtol=0, atol=0)
        assert dist.group.WORLD._get_backend(torch.device(DEVICE)).name() == backend
    finally:
        dist.destroy_process_group()


@known_fsdp
@pytest.mark.parametrize("level", [dist.DebugLevel.OFF, dist.DebugLevel.DETAIL])
def test_a_group_under_detailed_debugging_does_not_coalesce(monkeypatch, level):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.set_debug_level(level)
    try:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        two = SimpleNamespace(size=lambda: 2, _get_backend=dist.group.WORLD._get_backend)
        assert coalescing.coalesces(two, torch.device("cpu"), 9) == (level == dist.DebugLevel.OFF)
    finally:
        dist.destroy_process_group()
        dist.set_debug_level_from_env()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_kernel_lays_chunks_out_as_torch_does(launches, dtype):
    shapes = (8, 1100), (7, 3, 5), (2,), (0, 4), (4096,)
    tensors = [torch.randn(shape, device=DEVICE).to(dtype) for shape in shapes]
    expected = torch._chunk_cat([x for x in tensors if len(x)], 0, RANKS).float()
    kernels.chunks.join_chunks(tensors, out := torch.full_like(expected, torch.nan))
    assert torch.equal(out, expected) and launches == ["chunks_kernel"] * 4
