"""Run as a program, outside the interpreter: builds each kernel that `exercise` launches, for each GPU named.

No GPU is needed. Prints one line a build: kernel, architecture, bytes of machine code.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from liger_lightning import losses, ops
from liger_lightning.kernels import launch
from liger_lightning.ops import _backend
from liger_lightning.ops._attention import Segments
from liger_lightning.ops._self_attention import Heads, attend
from liger_lightning.optim import AdamW

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
}
built = set()


def build(kernel, grid, args, constants):
    options = {key: constants[key] for key in ("num_warps", "num_stages") if key in constants}
    values = dict(zip(kernel.arg_names, args, strict=False)) | constants
    signature, fixed, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        # `int` or `float` would make Triton force 32 bits, even on None or on a stride past 2**31.
        assert parameter.annotation.endswith(("tensor", "constexpr")), f"{kernel}: {name}"
        special = not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and type(value) is int and value == 1):
            signature[name], fixed[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            is_tensor = torch.is_tensor(value)
            signature[name] = POINTERS[value.dtype] if is_tensor else "i32" if abs(value) < 2**31 else "i64"
            if special and (is_tensor or value % 16 == 0):
                hints[index,] = [["tt.divisibility", 16]]
    key = repr((kernel.fn.__name__, signature, fixed))
    if key not in built:
        built.add(key)
        for architecture in map(int, sys.argv[1:]):
            source, target = ASTSource(kernel, signature, fixed, hints), GPUTarget("cuda", architecture, 32)
            print(kernel.fn.__name__, architecture, len(triton.compile(source, target, options).asm["cubin"]))


def exercise():
    def leaf(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    x, table, target = leaf(4, 896), leaf(1, 4, 20).detach(), torch.arange(4)
    options = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 2.0, "logit_scale": 0.5}
    for y in (
        ops.rms_norm(x, leaf(896), residual=x)[0],
        ops.layer_norm(x, leaf(896), leaf(896)),
        ops.swiglu(x, x),
        ops.geglu(x, x, approximate="tanh"),
        ops.gelu(x),
        ops.rope(leaf(1, 6, 4, 80), leaf(1, 2, 4, 80), table, table)[0],
        ops.cross_entropy(x, target, weight=torch.ones(896), **options),
        ops.linear_cross_entropy(x, leaf(9000, 896), target, return_accuracy=True)[0],
    ):
        y.sum().backward()

    head, teacher = losses.Head(leaf(9000, 896), None, 0.5, 2.0), (x, leaf(9000, 896))
    for kind in ("forward_kl", "reverse_kl", "jsd", "tv"):
        losses.distill(x, head, target, teacher, kind=kind, temperature=2.0).loss.backward()
    losses.token_logprobs(x, head.weight, target, return_entropy=True)[1].sum().backward()

    segments = Segments(torch.tensor([0, 4], dtype=torch.int32), (4,), 4, None, False)
    heads = Heads(size=64, q_width=128, scale=0.1, window=2, slopes=(0.5, 0.25))
    attend(leaf(4, 2, 64), leaf(4, 1, 64), leaf(4, 1, 64), heads, segments, "triton").sum().backward()
    AdamW([x], max_grad_norm=1.0).step()


if __name__ == "__main__":
    launch._run = build
    _backend.resolve = lambda backend, device: "triton"
    exercise()
