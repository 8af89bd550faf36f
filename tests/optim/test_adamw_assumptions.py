"""fp16 weights, what a scaler's step leaves behind, and changes that the cached table must notice."""

import copy

import pytest
import torch
from torch import nn

from liger_lightning.optim import AdamW
from tests.accuracy import DEVICE
from tests.optim.test_adamw import backends, give_gradients, parameters, twins


@backends
@pytest.mark.parametrize("start", [1.0, -0.02, 1e-5, 0.0])  # The last two are below fp16's normal range.
def test_fp16_weights_move_as_far_as_in_float64(backend, start):
    param = nn.Parameter(torch.full((8192,), start, device=DEVICE, dtype=torch.float16))
    (truth,), before = twins([param], torch.float64), param[0].item()
    lr = max(abs(start), 1e-4) * 1e-4  # Far below the weights' resolution.
    optimizers = (
        AdamW([param], lr, weight_decay=0, backend=backend),
        torch.optim.AdamW([truth], lr, weight_decay=0),
    )
    param.grad = torch.full_like(param, 1e-4)  # Its square is zero in fp16.
    truth.grad = param.grad.double()
    for optimizer in optimizers * 5:
        optimizer.step()
    assert param.double().mean().item() - before == pytest.approx(truth.mean().item() - before, rel=0.05)


@backends
def test_a_resumed_fp16_run_is_the_straight_run(backend):
    (param,) = parameters(torch.float16, [(100,)])
    straight, param.grad = AdamW([param], backend=backend), 1e-4 * torch.randn_like(param)
    straight.step()
    (twin,) = twins([param])
    resumed, twin.grad = AdamW([twin], backend=backend), param.grad.clone()
    resumed.load_state_dict(copy.deepcopy(straight.state_dict()))
    straight.step(), resumed.step()
    assert torch.equal(param, twin)
    assert torch.equal(straight.state[param]["exp_avg_sq"], resumed.state[twin]["exp_avg_sq"])


@backends
def test_moments_that_were_stored_in_fp16_load(backend):
    ours = parameters(torch.float16, [(100,)])
    theirs = twins(ours)
    earlier = torch.optim.AdamW(theirs, eps=1e-3)
    give_gradients(ours, theirs)
    earlier.step()
    ours[0].data.copy_(theirs[0])
    optimizer = AdamW(ours, backend=backend)
    optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
    assert torch.equal(optimizer.state[ours[0]]["exp_avg"], earlier.state[theirs[0]]["exp_avg"].float())
    optimizer.step(), earlier.step()
    torch.testing.assert_close(ours[0], theirs[0], rtol=2**-9, atol=1e-4)


@backends
@pytest.mark.parametrize("limit", [None, 0.1])
def test_a_scalers_step_leaves_the_gradients_that_torchs_does(backend, limit):
    ours = parameters(shapes=[(6, 8), (5,), (4, 4)])
    theirs = twins(ours)
    optimizers = AdamW(ours, max_grad_norm=limit, backend=backend), torch.optim.AdamW(theirs, fused=True)
    for overflows, is_strided in ((False, False), (False, False), (True, False), (False, True)):
        give_gradients(ours, theirs)
        if is_strided:
            ours[2].grad = ours[2].grad.T.contiguous().T
        for optimizer, params in zip(optimizers, (ours, theirs), strict=True):
            params[1].grad[0] = torch.inf if overflows else 1
            scaler = torch.amp.GradScaler(DEVICE, init_scale=64)
            scaler.scale(torch.ones((), device=DEVICE))
            scaler.step(optimizer)
        torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs], rtol=0, atol=0)
        assert ours[1].grad[0] == (torch.inf if overflows else 1 / 64)


@pytest.mark.parametrize("changed", ["weight", "exp_avg", "exp_avg_sq"])
def test_a_transpose_at_the_same_address_is_seen(changed):
    ours = parameters(shapes=[(4, 4)])
    theirs = twins(ours)
    optimizers = AdamW(ours, 0.1, backend="triton"), torch.optim.AdamW(theirs, 0.1, foreach=False)
    for step in range(4):
        for optimizer, (param,) in zip(optimizers, (ours, theirs), strict=True) if step == 2 else ():
            tensor = param if changed == "weight" else optimizer.state[param][changed]
            tensor.data = tensor.data.T
        give_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_of_another_size_is_never_read_by_address():
    (param,) = parameters(shapes=[(64,)])
    optimizer, param.grad = AdamW([param], backend="triton"), torch.ones_like(param)
    optimizer.step()
    param.grad.data = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()
