"""As `tests/kernels/compile_ahead.py`, for the kernels that only cards with FP8 can run."""

import torch

from liger_lightning.kernels import fp8, launch, norm
from liger_lightning.ops._fp8 import E4M3
from tests.kernels import compile_ahead


def exercise():
    x, vector = torch.zeros(4, 896, dtype=torch.bfloat16), torch.zeros(896)
    checksum, columns = torch.zeros((), dtype=torch.int64), torch.zeros(896, 128, dtype=E4M3)
    (values, scales, _), _, rstd = fp8.norm(x, x, vector, vector, 1e-5, True, 0.0, x.dtype)
    norm.backward(x, x, vector, vector, rstd, True, 0.0, False, x, values, None, scales)
    fp8.activate(x, x, "silu", None)
    fp8.activate_backward(x, x, x, "silu", True)
    fp8.checksum([x])
    fp8.balance(scales, scales, True)
    fp8.transpose(values, scales, columns, (checksum, checksum))
    fp8.transpose_normed(x, vector, vector, rstd, True, 0.0, scales, columns)
    fp8.by_row(torch.zeros(4, 20000, dtype=x.dtype), False, None, (checksum, checksum))


if __name__ == "__main__":
    compile_ahead.POINTERS |= {E4M3: "*fp8e4nv"}
    launch._run = compile_ahead.build
    exercise()
