"""A build is launched again only for arguments that Triton would have given the same build."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit(do_not_specialize=["count"])
def scale_kernel(x_ptr, y_ptr, bias_ptr, count, stride, factor, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    y = tl.load(x_ptr + at * stride, at < count).to(tl.float32) * factor
    if bias_ptr is not None:
        y += tl.load(bias_ptr)
    tl.store(y_ptr + at, -y if NEGATE else y, at < count)


@pytest.mark.gpu
def test_each_call_gets_the_build_that_triton_would_choose():
    from liger_lightning.kernels.launch import _run

    usual = {"offset": 0, "dtype": torch.float32, "bias": None, "count": 512, "stride": 1, "factor": 2.0}
    usual |= {"negate": False, "block": 512}
    changes = [{"offset": 1}, {"dtype": torch.float16}, {"bias": torch.ones(1, device="cuda")}, {"count": 1}]
    changes += [{"count": 2**32}, {"stride": 3}, {"factor": 0.5}, {"negate": True}, {"block": 256}, {}]
    for change in changes * 2:
        offset, dtype, bias, count, stride, factor, negate, block = (usual | change).values()
        x, y = torch.randn(2048, dtype=dtype, device="cuda")[offset:], torch.zeros(block, device="cuda")
        arguments = x, y, bias, count, stride, factor, negate
        build = _run(scale_kernel, (1,), arguments, {"BLOCK": block})
        expected = (x[::stride][:block].float() * factor + (bias is not None)) * (-1 if negate else 1)
        expected[count:] = 0
        assert torch.equal(y, expected), change
        assert build.hash == scale_kernel[(1,)](*arguments, BLOCK=block).hash, change
