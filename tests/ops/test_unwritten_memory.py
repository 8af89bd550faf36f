"""No op reads memory that it has not written. Deterministic mode fills what `empty` gives with NaN."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from liger_lightning import losses, ops
from tests.accuracy import DEVICE
from tests.block.test_block import with_lora
from tests.models import batch, pair, tiny
from tests.ops.test_higher_derivatives import FUSED, sample

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm)


class WholeTiles(TorchDispatchMode):
    """Fails if a product's operand or destination has a NaN anywhere in its storage, as AMX may read one."""

    products = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in PRODUCTS:
            self.products += 1
            for x in filter(torch.is_tensor, (*args, *(kwargs or {}).values())):
                assert not x.new_empty(0).set_(x.untyped_storage()).isnan().any(), (function, x.shape)
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def nans_in_empty():
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(3, device=DEVICE).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_chunked_losses_on_a_cpu(dtype):
    x, weight, bias = (torch.randn(n, dtype=dtype, requires_grad=True) for n in ((11, 8), (37, 8), (37,)))
    target, stored = torch.randint(37, (11,)), losses.TopK(torch.randn(11, 2), torch.randint(37, (11, 2)))
    with WholeTiles() as mode:
        total = (
            ops.linear_cross_entropy(x, weight, target, bias) + losses.token_logprobs(x, weight, target).sum()
        )
        for teacher in ((x.detach() + 1, weight), stored):
            total = total + losses.distill(x, weight, target, teacher).loss
        total.backward()
    assert mode.products >= 12 and x.grad.isfinite().all() and weight.grad.isfinite().all()


@pytest.mark.parametrize("adapted", [False, True])
def test_a_model_on_a_cpu(adapted):
    model = tiny(vocab_size=131)
    fused = pair((with_lora(model) if adapted else model).cpu().bfloat16())[1]
    inputs = {name: x.cpu() for name, x in batch().items()}
    with WholeTiles() as mode:
        fused(**inputs).loss.backward()
    assert mode.products and fused.report.ran["block"]
    assert all(x.grad.isfinite().all() for x in fused.parameters() if x.requires_grad)


@pytest.mark.parametrize("name", FUSED)
def test_the_kernels_write_all_that_they_return(name):
    y = FUSED[name](x := sample(), "triton")
    y.sum().backward()
    assert y.isfinite().all() and x.grad.isfinite().all()
