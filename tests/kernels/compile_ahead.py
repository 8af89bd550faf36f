"""Run as a program, outside the interpreter: builds each kernel that `exercise` launches, for each GPU named.

No GPU is needed. Prints one line a build: kernel, architecture, bytes of machine code.
"""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from liger_lightning import losses, ops
from liger_lightning.block.kept_casts import KeptCast
from liger_lightning.kernels import chunks, decoding, launch, sampling, stacked
from liger_lightning.kernels.attention_tree import TreeTables
from liger_lightning.kernels.dropout import Masked
from liger_lightning.kernels.experts import Routes
from liger_lightning.kernels.four_bit import unpack
from liger_lightning.kernels.lora_mlp import Adapters
from liger_lightning.ops import _activation, _backend, _rope
from liger_lightning.ops._attention import PrefixTree, Segments
from liger_lightning.ops._cache import Cache
from liger_lightning.ops._delta_mixer import DeltaMixer, DeltaSegments
from liger_lightning.ops._delta_rule import DeltaHeads
from liger_lightning.ops._experts import ExpertActivation, Matrices, experts
from liger_lightning.ops._forks import Forks
from liger_lightning.ops._gated_norm import gated_norm
from liger_lightning.ops._mamba_scan import MambaHeads, ScanSettings, scan
from liger_lightning.ops._self_attention import Heads, attend
from liger_lightning.optim import AdamW

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float64: "*fp64",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
    torch.int16: "*i16",
}
built = set()


def build(kernel, grid, args, constants):
    options = {
        key: constants[key] for key in ("num_warps", "num_stages", "enable_fp_fusion") if key in constants
    }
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
        for name in sys.argv[1:]:
            on_amd = name.startswith("gfx")
            target = GPUTarget("hip", name, 64) if on_amd else GPUTarget("cuda", int(name), 32)
            compiled = triton.compile(ASTSource(kernel, signature, fixed, hints), target, options)
            # A block has at most 1,024 threads, and AMD's warps have 64.
            assert compiled.metadata.num_warps * target.warp_size <= 1024, kernel
            # A product that is left running may have its tile overwritten: see kernels/delta_rule.
            is_left_running = re.search(r"pendings = [1-9]", compiled.asm["ttgir"])
            assert not (is_left_running and kernel.fn.__name__.startswith(("delta", "mamba"))), kernel
            print(kernel.fn.__name__, name, len(compiled.asm["hsaco" if on_amd else "cubin"]))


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
        _rope.rotate(leaf(1, 6, 4, 80), leaf(1, 2, 4, 80), table, table, True, "triton")[0],
        _activation.activate(x, None, "relu2", "triton"),
        ops.cross_entropy(x, target, weight=torch.ones(896), **options),
        ops.linear_cross_entropy(x, leaf(9000, 896), target, return_accuracy=True)[0],
    ):
        y.sum().backward()

    head, teacher = losses.Head(leaf(9000, 896), None, 0.5, 2.0), (x, leaf(9000, 896))
    for kind in ("forward_kl", "reverse_kl", "jsd", "tv"):
        losses.distill(x, head, target, teacher, kind=kind, temperature=2.0).loss.backward()
    losses.token_logprobs(x, head.weight, target, return_entropy=True)[1].sum().backward()

    segments = Segments(torch.tensor([0, 4], dtype=torch.int32), (4,), 4, None, False)
    heads = Heads(size=64, q_width=128, scale=0.1, window=2, slopes=(0.5, 0.25), softcap=5.0)
    attend(
        leaf(4, 2, 64), leaf(4, 1, 64), leaf(4, 1, 64), heads, segments, "triton", leaf(2)
    ).sum().backward()
    tree = PrefixTree(TreeTables.of([-1], [4]))
    qkv = leaf(4, 2, 64), leaf(4, 1, 64), leaf(4, 1, 64)
    attend(*qkv, heads, replace(segments, tree=tree), "triton").sum().backward()
    # With a tree, these kernels have all the code that they have without one.
    mixer, forks = DeltaMixer(DeltaHeads(1, 32, 2, 96), "silu", False), Forks(tree.tables.nodes)
    inputs = leaf(4, 256), leaf(4, 2), leaf(4, 2), leaf(256, 1, 2), None, leaf(2), leaf(2)
    mixed = mixer.mix(DeltaSegments(segments.cu_seqlens, forks=forks), "triton", *inputs)
    gated_norm(mixed, leaf(4, 2, 96), leaf(96), 1e-6, "silu", "triton").sum().backward()
    inputs = leaf(4, 256), leaf(4, 2), leaf(2), leaf(2), leaf(2)
    mixed = scan(ScanSettings(MambaHeads(2, 48, 1, 80)), segments.cu_seqlens, "triton", *inputs, forks=forks)
    gated_norm(mixed.view(4, 2, 48), leaf(4, 2, 48), leaf(96), 1e-6, "silu_first", "triton").sum().backward()
    up, down = (Matrices(leaf(2, n, 96), leaf(2, n), leaf(2, 8, 96), leaf(2, n, 8)) for n in (192, 96))
    index, gate = torch.zeros(4, 1, dtype=torch.long), ExpertActivation("silu", True, True, 1.7, 7.0, 1.0)
    experts(leaf(4, 96), index, leaf(4, 1), up, Matrices(down.weight), gate, "triton").sum().backward()
    experts(
        leaf(4, 96),
        index,
        leaf(4, 1),
        *(Matrices(x.weight) for x in (up, down)),
        ExpertActivation("silu"),
        "triton",
    )
    Routes(index, 2)._finish(leaf(4, 192), leaf(2, 192), gate)
    cache, stored = Cache([4], 4, 3, torch.device("cpu")), [leaf(1, 4, 128)] * 2 + [leaf(1, 4, 3, 128)] * 2
    replies, new = (cache.rows, cache.starts, cache.lengths, cache.step), leaf(4, 1, 128)
    decoding.attend(leaf(4, 2, 128), new, new, stored, replies, 0.1, 2, torch.ones(2), 5.0, leaf(2))
    sampling.choose(x, torch.zeros(4, 2, dtype=torch.float64), 0.7, 512)
    stacked.add_adapters(x.float(), leaf(880, 12), leaf(880), 2.0)
    stacked.normed_rope(leaf(4, 6, 80), leaf(4, 2, 80), [leaf(80)] * 2, 1e-6, 1.0, table, table, target, True)
    masks, rows = Masked(leaf(32, 896), 2, 3000, (0, 5, 6, 0)), leaf(4, 32)
    masks.product(x, 2.0), masks.input_grad(rows), masks.weight_grad(x, rows, torch.float32)
    adapters = Adapters(leaf(896, 16), leaf(896, 16), leaf(16, 896), 2.0, 2.0, "silu")
    adapters.forward(x, x, rows, True), adapters.backward(x, x, x, rows, leaf(4, 16), torch.float32)
    floats, packed = torch.zeros(256), torch.zeros(2048, dtype=torch.uint8)
    inner = SimpleNamespace(code=floats, absmax=floats, blocksize=256)
    state = {"shape": (64, 64), "blocksize": 64, "dtype": torch.bfloat16, "code": floats, "offset": floats}
    unpack(packed, SimpleNamespace(absmax=packed, state2=inner, **state), torch.bfloat16)
    kept = KeptCast([floats.view(16, 16)], torch.bfloat16)
    kept.refresh([floats.view(16, 16)])
    chunks.join_chunks([x], torch.zeros(2, 1792))
    AdamW([x], max_grad_norm=1.0).step()
    AdamW([x], state_bits=8).step()
    half = torch.zeros(8, dtype=torch.float16, requires_grad=True)
    half.grad, scaled = torch.zeros_like(half), AdamW([half])
    scaled.grad_scale, scaled.found_inf = torch.ones(()), torch.zeros(())
    scaled.step()


if __name__ == "__main__":
    torch.version.hip = "6" if sys.argv[1].startswith("gfx") else None
    launch._run = build
    _backend.resolve = lambda backend, device: "triton"
    exercise()
