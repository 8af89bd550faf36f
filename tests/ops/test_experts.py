"""The experts' kernels against one dense MLP for each choice, in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from liger_lightning.kernels import experts as kernels
from liger_lightning.ops._experts import ExpertActivation, Matrices, experts
from tests.accuracy import BACKENDS, DEVICE, DTYPES, HALF_DTYPES
from tests.ops.compare import check, outputs_and_grads, randn


def clamped(x):
    gate, up = x[..., ::2].clamp(max=1.6), x[..., 1::2].clamp(-1.6, 1.6)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def soft_capped(x):
    gate, up = x.chunk(2, -1)
    return 2 * torch.tanh(gate / 2) * torch.sigmoid(gate) * torch.tanh(up)


FORMS = {
    "soft caps": (ExpertActivation("silu", caps=(2.0, 1.0)), soft_capped),
    "swiglu": (ExpertActivation("silu"), lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]),
    "clamped": (ExpertActivation("silu", True, True, 1.702, 1.6, 1.0), clamped),
    "no gate": (ExpertActivation("relu2", False), lambda x: F.relu(x).square()),
}


def problem(form, dtype, count, width, inner, tokens, choices, extras=False, transposed=False):
    """The input, the routing weights, and up's and down's weight, bias, A and B."""
    tensors = [randn(tokens, width, dtype=dtype), randn(tokens, choices, dtype=dtype)]
    for outputs, inputs in ((inner * (1 + FORMS[form][0].gated), width), (width, inner)):
        shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
        weight = randn(*shape, dtype=dtype, scale=inputs**-0.5)
        more = [(count, outputs), (count, 4, inputs), (count, outputs, 4)]
        tensors += [weight.mT if transposed else weight]
        tensors += [randn(*shape, dtype=dtype, scale=0.2) if extras else None for shape in more]
    if form == "clamped":  # The slope jumps at the limit, so no rounding may carry a value across it.
        for index, (least, value) in {
            0: (0.8, 1),
            2: (1.7 * width**-0.5, 0.25),
            3: (0.1, 0.5),
            4: (0.5, 0.5),
        }.items():
            if (x := tensors[index]) is not None:
                x.copy_(x.sign() * (x.abs() > least) * value)
        tensors[5] = None if tensors[5] is None else tensors[5].sign() / 2
    return tensors


def routes(tokens, choices, among):
    return torch.tensor(among, device=DEVICE)[torch.rand(tokens, len(among)).argsort(1)[:, :choices]]


def ours(form, index, backend="triton"):
    def run(x, weights, *tensors):
        up, down = Matrices(*tensors[:4]), Matrices(*tensors[4:])
        return experts(x, index, weights, up, down, FORMS[form][0], backend)

    return run


def every_expert_on_every_token(form, index):
    def project(x, weight, bias, a, b):
        y = x @ weight.mT
        y = y if bias is None else y + bias[:, None]
        return y if a is None else y + x @ a.mT @ b.mT

    def run(x, weights, *tensors):
        y = project(FORMS[form][1](project(x, *tensors[:4])), *tensors[4:])
        chosen = y[index, torch.arange(len(x), device=DEVICE)[:, None]]
        return (chosen * weights[..., None]).sum(1).to(x.dtype)

    return run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("form", "extras", "transposed"),
    [("swiglu", False, False), ("clamped", True, True), ("no gate", True, False), ("soft caps", False, True)],
)
def test_each_form_with_an_empty_expert(form, extras, transposed, dtype, backend, launches):
    index, tensors = routes(35, 2, [0, 2]), problem(form, dtype, 3, 40, 24, 35, 2, extras, transposed)
    check(ours(form, index, backend), every_expert_on_every_token(form, index), *tensors)
    assert ("experts_outer_kernel" in launches) == (backend == "triton")


@pytest.mark.parametrize("seed", range(4 if DEVICE == "cpu" else 10))
def test_random_shapes_and_all_tokens_on_one_expert(seed):
    pick = random.Random(seed)
    count, tokens = (
        pick.randint(2, 5),
        pick.choice([63, 64, 65, 130] if DEVICE == "cpu" else [129, 700, 1025]),
    )
    among = [count - 1] if seed % 2 else list(range(count))
    index, sizes = routes(tokens, min(2, len(among)), among), [pick.choice([24, 64, 136]) for _ in range(2)]
    tensors = problem("swiglu", HALF_DTYPES[-1], count, *sizes, *index.shape, transposed=seed % 3 == 0)
    check(ours("swiglu", index), every_expert_on_every_token("swiglu", index), *tensors)


@pytest.mark.parametrize("form", ["swiglu", "clamped", "no gate"])
def test_round_torchs_grouped_product(form, monkeypatch, launches):
    """The product is written out here, since torch's needs a Hopper card."""

    def grouped(a, b, ends):
        parts = zip([0, *ends.tolist()], ends.tolist(), strict=False)
        if b.ndim == 2:
            return torch.stack([a[:, start:end] @ b[start:end] for start, end in parts])
        return torch.cat([a[start:end] @ own for (start, end), own in zip(parts, b, strict=True)])

    monkeypatch.setattr(kernels, "grouped_mm", grouped)
    monkeypatch.setattr(kernels, "_suits_torch", lambda x, weight: min(weight.shape[1:]) > 4)
    index, tensors = (
        routes(6, 2, [0, 2]),
        problem(form, torch.float32, 3, 40, 24, 6, 2, True, form == "clamped"),
    )
    tensors[4] = tensors[5] = tensors[8] = tensors[9] = None
    check(ours(form, index), every_expert_on_every_token(form, index), *tensors)
    assert "experts_gate_kernel" in launches and "experts_product_kernel" not in launches


def test_fp32_weights_under_autocast():
    index, tensors = routes(40, 2, [0, 1, 2]), problem("swiglu", torch.float32, 3, 32, 32, 40, 2)
    plain, dtype = every_expert_on_every_token("swiglu", index), HALF_DTYPES[-1]
    check(ours("swiglu", index), plain, *tensors, autocast=dtype)


def test_one_tokens_nan_reaches_no_other():
    index, tensors = routes(20, 2, [0, 1, 2]), problem("clamped", torch.float32, 3, 16, 16, 20, 2)
    tensors[0][7] = torch.nan
    assert ours("clamped", index)(*tensors).isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "width", "inner"), [("swiglu", 2048, 768), ("swiglu", 2048, 2056), ("clamped", 2880, 2880)]
)
def test_real_widths_are_accurate_repeat_and_never_wait(form, width, inner):
    index, is_oss = routes(1500, 4, [0, 1, 2, 4, 5, 6]), form == "clamped"
    tensors = problem(form, torch.bfloat16, 8, width, inner, 1500, 4, is_oss, is_oss)
    tensors[4] = tensors[5] = tensors[8] = tensors[9] = None
    check(ours(form, index), every_expert_on_every_token(form, index), *tensors)
    first, second = (outputs_and_grads(ours(form, index), tensors) for _ in range(2))
    assert all(map(torch.equal, first, second))
    try:
        torch.cuda.set_sync_debug_mode("error")
        ours(form, index)(tensors[0].requires_grad_(), *tensors[1:]).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
