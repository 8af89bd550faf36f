"""AdamW with 8-bit moments, against torch's AdamW in float64."""

import copy
import io

import pytest
import torch
from torch import nn

from liger_lightning.optim import AdamW
from liger_lightning.optim._eight_bit import KEYS, Packed, decode, encode, pack, unpack
from tests.accuracy import BACKENDS, DEVICE, distance
from tests.optim.test_adamw import flat, give_gradients, parameters, twins

backends = pytest.mark.parametrize("backend", BACKENDS)
SHAPES = [(), (0,), (7,), (33, 40), (2, 1024)]


def decoded(optimizer, param):
    return decode(Packed(*(optimizer.state[param][key] for key in KEYS)))


def noise_like(x):
    return torch.randint(-(2**31), 2**31, x.shape, dtype=torch.int32)


def moments(octaves, size=64 * 200 + 5):
    """Second moments that span so many powers of two in each block, at any height, with some zeros."""
    heights = torch.randint(-40, 40, (size // 64 + 1,)).repeat_interleave(64)[:size]
    square = 2 ** (heights - octaves * torch.rand(size)) * (torch.rand(size) > 0.1)
    return torch.randn(size) * square.sqrt(), square


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_steps_follow_float64(backend, dtype, launches):
    ours = parameters(dtype, SHAPES)
    start, truth = flat(ours).double(), twins(ours, torch.float64)
    settings = {"lr": 0.5, "eps": 1e-3, "weight_decay": 0.1}
    optimizer = AdamW(ours, **settings, max_grad_norm=5.0, state_bits=8, backend=backend)
    reference = torch.optim.AdamW(truth, **settings)
    for step in range(3):
        give_gradients(ours, truth)
        nn.utils.clip_grad_norm_(truth, 5.0)
        optimizer.step(), reference.step()
        if step == 0 and dtype is torch.float32:  # Nothing is rounded before it is used.
            assert distance(flat(ours), flat(truth)) < 1e-6
    assert distance(flat(ours) - start, flat(truth) - start) < 0.02
    for number, name in enumerate(("exp_avg", "exp_avg_sq")):
        found = flat(decoded(optimizer, param)[number] for param in ours)
        assert distance(found, flat(reference.state[param][name] for param in truth)) < 0.05
    assert launches.count("_adamw_8bit_kernel") == (3 if backend == "triton" else 0)
    assert sum(x.nbytes for x in optimizer.state[ours[-1]].values()) == 2048 * (2 + 4 / 64) + 4


@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
@pytest.mark.parametrize(
    ("offset", "size"),
    [
        (0, 16384 + 1024),
        (1, 2048 + 77),
        *(pytest.param(x, 2**24 + 77, marks=pytest.mark.gpu) for x in (0, 1)),
    ],
)
def test_the_kernel_writes_the_definitions_codes(offset, size):
    mean, square = (x.to(DEVICE) for x in moments(70, size))
    grad, results = torch.randn_like(mean) * square.sqrt(), []
    for backend in ("triton", "torch"):
        buffer = torch.zeros(size + 65, device=DEVICE)
        param = nn.Parameter(buffer[offset : offset + size])
        param.grad, optimizer = grad, AdamW([param], 1.0, eps=1e-30, state_bits=8, backend=backend)
        optimizer.state[param] = {"step": torch.tensor(9.0), "exp_avg": mean, "exp_avg_sq": square}
        optimizer.step()
        results.append([buffer, *(optimizer.state[param][key] for key in KEYS)])
    assert distance(results[0][0], results[1][0]) < 1e-6
    for ours, theirs in zip(results[0][1:], results[1][1:], strict=True):
        assert (ours != theirs).float().mean() < 1e-3  # A last bit of fp32 may tip a rounding.


@pytest.mark.parametrize(("octaves", "spacing"), [(1.5, 2**-7), (15, 2**-4), (62, 2**-2)])
def test_rounding_is_unbiased_and_as_fine_as_the_block_allows(octaves, spacing):
    mean, square = moments(octaves, 64 * 20 + 5)
    draws = [decode(encode(mean, square, noise_like(mean))) for _ in range(400)]
    means, squares = (torch.stack(x).double() for x in zip(*draws, strict=True))
    assert ((squares - square).abs() <= spacing * square).all()
    assert ((squares.mean(0) - square).abs() <= 0.125 * spacing * square).all()  # Five standard errors.
    assert ((means - mean).abs() <= square.sqrt() * 5 / 63).all()
    assert ((means.mean(0) - mean).abs() <= square.sqrt() * 0.125 * 5 / 63).all()


@pytest.mark.parametrize("octaves", [0, 1, 2, 4, 8, 16, 32, 63, 64, 120])
def test_unpacking_loses_nothing(octaves):
    mean, square = moments(octaves)
    packed = encode(mean, square, noise_like(mean))
    for again, first in zip(decode(pack(*unpack(packed, "cpu"), "cpu")), decode(packed), strict=True):
        assert torch.equal(again, first)


def test_small_changes_add_up_over_many_steps():
    """At beta2=0.999 a step moves the second moment by a hundredth of its spacing, and often downwards."""
    ours = parameters(shapes=[(4096,)])
    truth, sizes = twins(ours, torch.float64), 2 ** (-7 * torch.rand(4096))
    start = flat(truth).clone()
    optimizer, reference = AdamW(ours, weight_decay=0, state_bits=8), torch.optim.AdamW(truth, weight_decay=0)
    for step in range(1000):
        ours[0].grad = ((torch.randn_like(sizes) + 0.3) * sizes * (1 if step < 200 else 0.25)).to(DEVICE)
        truth[0].grad = ours[0].grad.double()
        optimizer.step(), reference.step()
    ratio = decoded(optimizer, ours[0])[1] / reference.state[truth[0]]["exp_avg_sq"]
    assert ratio.mean().item() == pytest.approx(1, abs=0.01)
    assert (flat(ours) - start).mean().item() == pytest.approx((flat(truth) - start).mean().item(), rel=0.01)


@backends
@pytest.mark.parametrize("tiny", [1e-4, 1e-8, 1e-14])
def test_a_rare_row_beside_a_common_one_takes_adams_steps(backend, tiny):
    """Each block has a common row, a row of tiny gradients, one that is seen once, and one never seen."""
    ours = [nn.Parameter(torch.zeros(16, 4, 16, device=DEVICE))]
    truth, settings = twins(ours, torch.float64), {"lr": 1.0, "eps": 1e-20, "weight_decay": 0}
    optimizer = AdamW(ours, **settings, state_bits=8, backend=backend)
    reference = torch.optim.AdamW(truth, **settings)
    for step in range(8):
        sizes = torch.tensor([1, tiny, tiny * (step == 2), 0], device=DEVICE)
        ours[0].grad = (1 + torch.rand(ours[0].shape).to(DEVICE)) * sizes[:, None]
        truth[0].grad, before = ours[0].grad.double(), flat(ours)
        optimizer.step(), reference.step()
        assert (flat(ours) - before).abs().max() < 1.5
    assert not ours[0][:, 3].any()
    for row in range(3):
        share = (ours[0][:, row] / truth[0][:, row]).mean().item()
        # Past a ratio of 2**63 between second moments, the tiny ones are rounded up.
        assert 0 < share < 1 if row and tiny < 1e-9 else share == pytest.approx(1, abs=0.03)


@backends
def test_a_gradient_whose_square_overflows_causes_no_huge_step(backend):
    """Late in a run, no bias correction makes the largest second moment that can be stored infinite again."""
    param = nn.Parameter(torch.zeros(64, device=DEVICE))
    optimizer, ones = AdamW([param], 1.0, state_bits=8, backend=backend), torch.ones_like(param)
    optimizer.state[param] = {"step": torch.tensor(5000.0), "exp_avg": ones, "exp_avg_sq": ones}
    for size in (1e30, 1, 1):
        param.grad = torch.tensor([size] + [1.0] * 63, device=DEVICE)
        optimizer.step()
    assert param.abs().max() < 3.1


@backends
def test_a_skipped_step_changes_nothing(backend):
    ours = parameters(shapes=[(70,)])
    optimizer = AdamW(ours, state_bits=8, backend=backend)
    give_gradients(ours)
    optimizer.step()
    before = copy.deepcopy([ours[0].detach(), optimizer.state[ours[0]]])
    ours[0].grad[3], optimizer.found_inf = torch.nan, torch.ones((), device=DEVICE)
    optimizer.step()
    torch.testing.assert_close([ours[0].detach(), optimizer.state[ours[0]]], before, rtol=0, atol=0)


def stepped(make, params, steps=2):
    optimizer = make(params)
    for _ in range(steps):
        give_gradients(params)
        optimizer.step()
    return optimizer


@backends
def test_a_resumed_run_is_the_same_bit_for_bit(backend):
    ours = parameters(torch.bfloat16, [(70,), (3, 5)])
    optimizer = stepped(lambda x: AdamW(x, 0.1, state_bits=8, backend=backend), ours)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), "cpu")
    assert saved["state"][0]["format_version"] == 1 and saved["state"][0][KEYS[0]].dtype is torch.uint8
    again = twins(ours)
    resumed = AdamW(again, state_bits=8, backend=backend)
    resumed.load_state_dict(saved)
    for _ in range(2):
        give_gradients(ours, again)
        optimizer.step(), resumed.step()
    assert torch.equal(flat(ours), flat(again))
    saved["state"][0]["format_version"] = torch.tensor(2)
    with pytest.raises(ValueError, match="format version 2"):
        resumed.load_state_dict(saved)


@pytest.mark.parametrize("bits", [8, None])
def test_state_loads_across_precisions(bits):
    first = parameters(shapes=[(33, 40)])
    optimizer = stepped(torch.optim.AdamW if bits else lambda x: AdamW(x, state_bits=8), first, 5)
    start, second = flat(first), twins(first)
    other = AdamW(second, state_bits=bits)
    other.load_state_dict(optimizer.state_dict())
    assert (KEYS[0] in other.state[second[0]]) == bool(bits) != ("exp_avg" in other.state[second[0]])
    give_gradients(first, second)
    optimizer.step(), other.step()
    assert distance(flat(second) - start, flat(first) - start) < (0.02 if bits else 0.003)
    with pytest.raises(RuntimeError, match="shape"):
        AdamW(parameters(shapes=[(5,)]), state_bits=bits).load_state_dict(optimizer.state_dict())


def test_the_stored_format_keeps_its_meaning():
    """The base is 1.0, the spacing 2**20 and the unit 2**-5."""
    codes = torch.tensor([[160, 112, 128], [16, 32, 0]], dtype=torch.uint8)
    mean, square = decode(Packed(*codes, torch.tensor([0x3F80_04_7A], dtype=torch.int32)))
    assert (mean.tolist(), square.tolist()) == ([2, -2, 0], [4, 16, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"state_bits": 4}, "Use 8"), ({"state_bits": 8, "betas": (0.9, 0.5)}, "no bound on a step")],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        AdamW(parameters(), **settings)
