import copy
import io
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

from liger_lightning.optim import AdamW
from tests.accuracy import BACKENDS, DEVICE, assert_accurate

SHAPES = [(), (0,), (7,), (33, 40), (16384 + 24,), (0, 3), (1,)]
backends = pytest.mark.parametrize("backend", BACKENDS)


def parameters(dtype=torch.float32, shapes=SHAPES):
    return [nn.Parameter(torch.randn(shape).to(DEVICE, dtype)) for shape in shapes]


def twins(params, dtype=None):
    return [nn.Parameter(param.detach().to(dtype or param.dtype, copy=True)) for param in params]


def give_gradients(*models):
    for params in zip(*models, strict=True):
        grad = torch.randn(params[0].shape).to(params[0])
        for param in params:
            param.grad = grad.to(param.dtype, copy=True)


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def moments(optimizer, params, name):
    return flat(optimizer.state[param][name] for param in params)


def groups(params):
    return [
        {"params": params[:3], "lr": 0.3, "weight_decay": 0},
        {"params": params[3:], "betas": (0.0, 0.95)},
    ]


@backends
# The kernel makes its bf16 values from bits, so the interpreter gets them right too.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("max_norm", [None, 50.0])
def test_steps_match_float64(backend, dtype, max_norm, launches):
    ours = parameters(dtype)
    plain, truth = twins(ours), twins(ours, torch.float64)
    alike = twins(ours, torch.float32 if dtype == torch.float16 else dtype)  # Its moments have our dtype.
    settings = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2}
    optimizers = [AdamW(groups(ours), **settings, max_grad_norm=max_norm, backend=backend)]
    optimizers += [torch.optim.AdamW(groups(params), **settings) for params in (alike, truth, plain)]
    for _ in range(3):
        give_gradients(ours, plain, alike, truth)
        grads = flat(param.grad for param in ours)
        if max_norm:
            nn.utils.clip_grad_norm_(plain, max_norm)
            nn.utils.clip_grad_norm_(alike, max_norm)
            norm = nn.utils.clip_grad_norm_(truth, max_norm)
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(flat(param.grad for param in ours), grads)
        if max_norm:
            assert optimizers[0].grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    for part in (slice(0, 3), slice(3, None)):
        assert_accurate(flat(ours[part]), flat(plain[part]), flat(truth[part]))
    for name in ("exp_avg", "exp_avg_sq"):
        states = [moments(*pair, name) for pair in zip(optimizers[:3], (ours, alike, truth), strict=True)]
        assert_accurate(*states, name)
    assert launches.count("_adamw_kernel") == (6 if backend == "triton" else 0)


@backends
def test_odd_layouts_mixed_dtypes_and_missing_gradients(backend):
    buffer = torch.randn(20000, device=DEVICE)
    before = buffer.clone()
    ours = [nn.Parameter(buffer[1:17001]), nn.Parameter(torch.randn(5, 8, device=DEVICE).t())]
    ours += parameters(shapes=[(4, 6), (9,)]) + parameters(torch.float16, [(40,)])
    truth = twins(ours, torch.float64)
    optimizer = AdamW(ours, 0.1, max_grad_norm=math.inf, backend=backend)
    reference = torch.optim.AdamW(truth, 0.1)
    for step in range(3):
        give_gradients(ours, truth)
        ours[0].grad = torch.cat([buffer[:3], ours[0].grad])[3:]
        ours[2].grad = ours[2].grad.t().contiguous().t()
        if step == 1:
            ours[3].grad = truth[3].grad = None
            ours[2].data = ours[2].data.clone()
        optimizer.step()
        reference.step()
        norm = flat(param.grad for param in truth if param.grad is not None).norm()
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    for param, expected in zip(ours, truth, strict=True):
        tolerance = 4 * torch.finfo(param.dtype).eps
        torch.testing.assert_close(param.double(), expected, atol=tolerance, rtol=tolerance)
    assert [optimizer.state[param]["step"].item() for param in ours] == [3, 3, 3, 2, 3]
    assert buffer[0] == before[0] and torch.equal(buffer[17001:], before[17001:])


def moved_weight(params, optimizer):
    params[2].data = params[2].data.clone()


def moved_moment(params, optimizer):
    optimizer.state[params[3]]["exp_avg"] = optimizer.state[params[3]]["exp_avg"] * 2


def missing_gradient(params, optimizer):
    params[2].grad = None


def strided_gradient(params, optimizer):
    params[3].grad = params[3].grad.T.contiguous().T


def regrouped(params, optimizer):
    optimizer.param_groups[0]["params"].append(optimizer.param_groups[1]["params"].pop(0))


def reloaded(params, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.param_groups[0]["lr"] = 0.01


def forgotten(params, optimizer):
    optimizer.state.clear()


@pytest.mark.parametrize(
    "change", [moved_weight, moved_moment, missing_gradient, strided_gradient, regrouped, reloaded, forgotten]
)
def test_the_table_of_addresses_is_reused_until_something_changes(change, monkeypatch):
    ours = parameters()
    theirs, sorts, sort = twins(ours), [], AdamW._sorted
    monkeypatch.setattr(AdamW, "_sorted", lambda *given: sorts.append(step) or sort(*given))
    runs = [
        (ours, AdamW(groups(ours), 0.1, backend="triton")),
        (theirs, torch.optim.AdamW(groups(theirs), 0.1)),
    ]
    for step in range(6):
        earlier = [param.grad for param in ours]  # So that the new ones lie elsewhere.
        give_gradients(ours, theirs)
        for params, optimizer in runs:
            if step == 2:
                change(params, optimizer)
            optimizer.step()
        del earlier
        torch.testing.assert_close(flat(ours), flat(theirs))
    assert sorts in ([0, 2], [0, 2, 3])


def test_it_keeps_no_gradient_or_dropped_state_alive():
    params = parameters()
    optimizer = AdamW(params, backend="triton")
    for _ in range(2):
        give_gradients(params)
        optimizer.step()
    held = [weakref.ref(params[3].grad), weakref.ref(optimizer.state[params[3]]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [reference() for reference in held] == [None, None]


@backends
def test_composer_decay_follows_the_schedule_and_not_the_rate(backend):
    param = nn.Parameter(torch.ones(4, device=DEVICE))
    optimizer = AdamW([param], lr=1e-3, weight_decay=0.1, decay="composer", backend=backend)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()
    assert param.tolist() == pytest.approx([0.9 * 0.95] * 4)


@backends
def test_bf16_keeps_updates_and_decay_below_its_resolution(backend):
    param = nn.Parameter(torch.ones(4096, device=DEVICE, dtype=torch.bfloat16))
    optimizer = AdamW([param], lr=2e-4, weight_decay=0, backend=backend)
    rng = torch.get_rng_state()
    param.grad = torch.ones_like(param)
    for _ in range(10):
        optimizer.step()
    assert 1 - param.double().mean().item() == pytest.approx(2e-3, rel=0.1)
    assert param.min() > 0.97, "the same elements were lucky on every step"
    square = optimizer.state[param]["exp_avg_sq"].fill_(1)
    param.grad.zero_()
    for _ in range(10):
        optimizer.step()
    assert 1 - square.double().mean().item() == pytest.approx(1 - 0.999**10, rel=0.05)
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_back_ends_round_alike_and_keep_nans(dtype):
    kernel = parameters(dtype)
    plain = twins(kernel)
    give_gradients(kernel, plain)
    for params, backend in ((kernel, "triton"), (plain, "torch")):
        params[2].grad = torch.full_like(params[2], math.nan)
        AdamW(params, 1e-2, backend=backend).step()
        assert params.pop(2).isnan().all()
    # The last bit of the fp32 result can tip a rounding.
    assert (flat(kernel) != flat(plain)).float().mean() < 1e-3


@backends
def test_a_resumed_bf16_run_is_the_straight_run(backend):
    straight = parameters(torch.bfloat16, [(100,), (100,)])
    resumed = twins(straight)
    optimizer, saved = AdamW(straight, backend=backend), io.BytesIO()
    for step in range(3):
        give_gradients(straight, resumed)
        optimizer.step()
        fresh = AdamW(resumed, backend=backend)
        if step:
            fresh.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
        fresh.step()
        torch.save(fresh.state_dict(), saved := io.BytesIO())
    assert torch.equal(flat(straight), flat(resumed))


@backends
@pytest.mark.parametrize("fused", [False, True])
def test_state_moves_to_and_from_torch(backend, fused):
    moved = parameters(shapes=[(5,), (3, 8)])
    truth = twins(moved)
    reference, optimizer = torch.optim.AdamW(truth, 0.1), torch.optim.AdamW(moved, 0.1, fused=fused)
    for successor in (AdamW(moved, backend=backend), torch.optim.AdamW(moved, fused=fused), None):
        give_gradients(moved, truth)
        optimizer.step()
        reference.step()
        if successor:
            successor.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer = successor
    torch.testing.assert_close(flat(moved), flat(truth))


@backends
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_clips_and_skips(backend, unscale_first):
    ours = parameters(shapes=[(50,)])
    truth = twins(ours)
    optimizer = AdamW(ours, 0.1, eps=0.1, max_grad_norm=2.0, backend=backend)
    reference, scaler = torch.optim.AdamW(truth, 0.1, eps=0.1), torch.amp.GradScaler(DEVICE, init_scale=1024)
    for factor in (math.inf, 1.0, math.nan, 0.01):
        optimizer.zero_grad()
        scaler.scale(ours[0].square().sum() * factor).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if math.isfinite(factor):
            truth[0].grad = 2 * factor * truth[0].detach()
            torch.testing.assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(truth, 2.0))
            reference.step()
        torch.testing.assert_close(ours[0], truth[0])
    assert scaler.get_scale() == 256 and optimizer.state[ours[0]]["step"] == 2


@backends
def test_a_hook_that_sees_the_norm_can_cancel_the_step(backend):
    (param,) = parameters(shapes=[(3,)])
    before, optimizer = param.detach().clone(), AdamW([param], max_grad_norm=1.0, backend=backend)
    optimizer._after_norm = (lambda norm: setattr(optimizer, "found_inf", (~norm.isfinite()).float()),)
    param.grad = torch.full_like(param, math.inf)
    optimizer.step()
    assert torch.equal(param, before) and not any(x.any() for x in optimizer.state[param].values())


@backends
def test_closure_copies_and_stale_graphs(backend):
    (param,) = parameters(shapes=[(3,)])
    optimizer = AdamW([param], max_grad_norm=1.0, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm == 0
    stale = param.square().sum()
    assert optimizer.step(lambda: param.sum().backward() or "loss") == "loss"
    assert optimizer.grad_norm.item() == pytest.approx(3**0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    clone = pickle.loads(pickle.dumps(optimizer))
    (twin,) = clone.param_groups[0]["params"]
    give_gradients([param], [twin])
    optimizer.step()
    clone.step()
    assert torch.equal(twin, param) and clone.max_grad_norm == 1.0


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": -1},
        {"eps": math.nan},
        {"betas": (0.9, 1)},
        {"max_grad_norm": 0},
        {"decay": "l2"},
        {"backend": "x"},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        AdamW(parameters(), **bad)


def test_what_cannot_be_honoured_is_refused():
    params = parameters(shapes=[(4,)])
    with pytest.raises(ValueError, match="whole optimizer"):
        AdamW([{"params": params, "max_grad_norm": 1}])
    optimizer = AdamW(params)
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.load_state_dict(torch.optim.AdamW(params, amsgrad=True).state_dict())
    give_gradients(params)
    optimizer.step()
    other = AdamW(longer := parameters(shapes=[(5,)]))
    other.load_state_dict(optimizer.state_dict())
    give_gradients(longer)
    with pytest.raises(RuntimeError, match=r"state of shape \(4,\)"):
        other.step()
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()


@pytest.mark.gpu
@backends
def test_no_step_syncs_with_the_host(backend):
    params = parameters() + parameters(torch.bfloat16)
    optimizer = AdamW(params, max_grad_norm=1.0, backend=backend)
    optimizer.grad_scale, optimizer.found_inf = torch.ones((), device=DEVICE), torch.zeros(1, device=DEVICE)
    give_gradients(params)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements():
    param = nn.Parameter(torch.zeros(2**31 + 20000, device=DEVICE, dtype=torch.float16))
    param.grad = torch.zeros_like(param)
    tail = nn.Parameter(param.detach()[-30000:].normal_().clone())
    tail.grad = param.grad[-30000:].normal_().clone()
    optimizers = [AdamW([x], 0.1, eps=1e-3, max_grad_norm=math.inf) for x in (param, tail)]
    for optimizer in optimizers:
        optimizer.step()
    # Each place has its own rounding noise, so only the moments are the same bits.
    torch.testing.assert_close(param[-30000:], tail, rtol=2**-10, atol=2**-24)
    whole, alone = (
        optimizer.state[x]["exp_avg"] for optimizer, x in zip(optimizers, (param, tail), strict=True)
    )
    assert torch.equal(whole[-30000:], alone) and not param[:30000].any()
    torch.testing.assert_close(optimizers[0].grad_norm, optimizers[1].grad_norm)
    del param, optimizers, optimizer, whole
    torch.cuda.empty_cache()
