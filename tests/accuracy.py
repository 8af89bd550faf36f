"""The one error measure: distance from float64, held to twice what plain PyTorch makes in the same dtype."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter gets bf16 wrong, so only a GPU can judge it.
HALF_DTYPES = [torch.float16, torch.bfloat16] if DEVICE == "cuda" else [torch.float16]
DTYPES = [torch.float32, *HALF_DTYPES]
BACKENDS = ["triton", "torch"]


def distance(value, truth):
    truth = truth.detach().double()
    return ((value.detach().to(truth) - truth).norm() / truth.norm().clamp_min(1e-30)).item()


def assert_accurate(ours, plain, truth, what="", dtype=None):
    """`dtype` is the precision of the work, where the result is stored in a wider one."""
    assert ours.shape == truth.shape, what
    assert ours.dtype == plain.dtype, what
    # PyTorch can be exact by luck, so its error counts as at least one rounding. In fp32 it counts as
    # four, because the order of a sum and the GPU's exp and rsqrt each move the last bits.
    dtype = dtype or ours.dtype
    least = torch.finfo(dtype).eps / 2 * (4 if dtype == torch.float32 else 1)
    error, allowed = distance(ours, truth), 2 * max(distance(plain, truth), least)
    assert error <= allowed, f"{what}: error {error:.3g}, allowed {allowed:.3g}"
