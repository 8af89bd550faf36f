"""Past 2**31 elements, the last rows equal those rows run alone."""

import pytest
import torch

from liger_lightning import ops

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]
WIDTH = 4096
ROWS = 2**31 // WIDTH + 8


def vector(size=WIDTH):
    return torch.linspace(0.5, 1.5, size, device="cuda", dtype=torch.bfloat16)


def rope(x):
    q = x.view(1, len(x), -1, 128).transpose(1, 2)
    table = x.detach()[None, :, :128]
    return ops.rope(q, q[:, :1].detach(), table, table)[0].transpose(1, 2)[0]


def target(x):
    return x.detach()[:, 0].abs().mul(100).long()


OPS = {
    "rms_norm": lambda x: ops.rms_norm(x, vector()),
    "layer_norm": lambda x: ops.layer_norm(x, vector(), vector()),
    "swiglu": lambda x: ops.swiglu(x, x.detach()),
    "gelu": ops.gelu,
    "rope": rope,
    "cross_entropy": lambda x: ops.cross_entropy(x, target(x), reduction="none"),
}


@pytest.fixture(autouse=True)
def leave_the_card_empty():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", OPS)
def test_last_rows(name, launches):
    def last_rows(x):
        y = OPS[name](x.requires_grad_())
        return y[-8:].clone(), torch.autograd.grad(y, x, y.detach())[0][-8:].clone()

    x = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(last_rows(x), last_rows(x.detach()[-8:].clone()), rtol=0, atol=0)
    assert len(launches) == 4


def test_the_last_rows_of_a_divergence():
    from liger_lightning.kernels import divergence

    def last_rows(x):
        logits, values, plain = x.flip(1), x.new_empty((len(x), 2), dtype=torch.float32), (1.0, None, 1.0)
        settings = {"kind": "jsd", "beta": 0.5, "shaping": plain, "teacher_shaping": plain}
        divergence.run(logits, x, target(x), values, torch.ones_like(values), **settings)
        return values[-8:].clone(), logits[-8:].clone()

    x = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    torch.testing.assert_close(last_rows(x), last_rows(x[-8:].clone()), rtol=0, atol=0)


def test_a_head_past_the_limit(launches):
    weight = torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16).mul_(0.02).requires_grad_()
    hidden = torch.randn(8, WIDTH, device="cuda", dtype=torch.bfloat16)
    labels = torch.arange(ROWS - 8, ROWS, device="cuda")
    ours = torch.autograd.grad(2 * ops.linear_cross_entropy(hidden, weight, labels), weight)[0][-8:].clone()
    plain = torch.nn.functional.cross_entropy((hidden @ weight.T).float(), labels)
    torch.testing.assert_close(ours, torch.autograd.grad(2 * plain, weight)[0][-8:])
    assert "rescale_kernel" in launches
