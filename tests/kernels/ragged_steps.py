"""Run as a program: trains the named cases for a few steps, and prints the kernels that they launched.

No width or length fills a tile, so a missing mask reaches past a tensor's end.
"""

import sys

import torch

import liger_lightning
from benchmarks.workloads import Workload, on_device
from liger_lightning import kernels, losses, ops
from liger_lightning.block.kept_casts import KeptCast
from liger_lightning.kernels import activation, launch
from liger_lightning.kernels.experts import Routes
from liger_lightning.ops._experts import ExpertActivation
from liger_lightning.optim import AdamW
from liger_lightning.rewrite.runtime.fp8 import choice

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DENSE = {"model_type": "llama", "vocab_size": 1001, "hidden_size": 208, "intermediate_size": 336}
DENSE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "moe_intermediate_size": 80}
EXPERTS |= {"num_experts": 5, "num_experts_per_tok": 2}
HYBRID = DENSE | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 64}
HYBRID |= {"linear_key_head_dim": 48, "linear_value_head_dim": 96}
MAMBA = DENSE | {"model_type": "bamba", "attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 104}
MAMBA |= {"mamba_n_groups": 2, "mamba_d_state": 72}


def train(settings, options=None, **kind):
    workload = Workload("", settings, 3, 200, "bf16" if DEVICE.type == "cuda" else "fp32", True, 1, **kind)
    model = workload.build(DEVICE)
    liger_lightning.apply(model, backend="triton", graphs=False, **options or {})
    optimizer = AdamW([x for x in model.parameters() if x.requires_grad], max_grad_norm=1.0, backend="triton")
    for lengths in ([65, 4, 131], [7], [70, 21, 93]):
        batch = on_device(workload.batch(lengths, 1001, torch.Generator().manual_seed(0)), DEVICE)
        if lengths[0] == 70:  # These rows share their openings.
            batch["input_ids"][1:, :21], batch["input_ids"][2, :67] = (
                batch["input_ids"][0, :21],
                batch["input_ids"][0, :67],
            )
        for _ in range(2):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=workload.autocasts):
                loss = model(**batch).loss
            (loss / 2).backward()
            assert loss.isfinite()
        optimizer.step()
        optimizer.zero_grad()


def dense():
    train(DENSE | {"head_dim": 64})
    train(DENSE | {"model_type": "gemma2", "sliding_window": 50})
    model = Workload("", DENSE | {"model_type": "qwen3"}, 3, 200, "fp32", lora_rank=12).build(DEVICE)
    liger_lightning.apply(model, backend="triton", graphs=False)
    prompts = torch.randint(1001, (2, 65), device=DEVICE)
    liger_lightning.generate(model, prompts, max_new_tokens=3, num_return_sequences=2)
    x, student, teacher = (torch.randn(n, 208, device=DEVICE, requires_grad=True) for n in (7, 1001, 1001))
    losses.divergence(x, student, x.detach(), teacher.detach(), "jsd", backend="triton").backward()
    (2 * ops.cross_entropy(x, torch.arange(7, device=DEVICE), backend="triton")).backward()
    kept = KeptCast([student], torch.float16)
    kept.forget()
    kept.refresh([student])
    kernels.chunks.join_chunks([x, student], torch.empty(3, (3 + 334) * 208, device=DEVICE))
    weights = [torch.randn(size, device=DEVICE, requires_grad=True) for size in (77, 1040)]
    sum(weight.sum() for weight in weights).backward()
    AdamW(weights, state_bits=8, backend="triton").step()


def adapters():
    train(DENSE, lora_rank=12)
    train(DENSE, lora_rank=12, lora_dropout=0.1)
    train(DENSE | {"hidden_size": 192, "intermediate_size": 320}, lora_rank=16, four_bit=True)


def experts():
    train(EXPERTS)
    train(EXPERTS, lora_rank=4, lora_on_experts=True)
    # What follows torch's own products, which only wide experts take.
    index, out, bias = (torch.rand(*shape, device=DEVICE) for shape in ((7, 2), (14, 160), (5, 160)))
    Routes((5 * index).long(), 5)._finish(out, bias, ExpertActivation("silu"))


def hybrid():
    train(HYBRID)
    train(MAMBA)


def fp8():
    choice.LEAST_TOKENS = choice.LEAST_WIDTH = 0
    for level in ("none", "cheap"):
        train(DENSE, {"fp8": True, "recompute": level})


def hopper():
    bounds = torch.tensor([0, 65, 65, 69, 400], dtype=torch.int32, device=DEVICE)
    for size in kernels.attention_hopper.FORWARD_BLOCKS:
        q, k, v = (torch.randn(400, heads, size, device=DEVICE).bfloat16() for heads in (4, 2, 2))
        saved = kernels.attention_hopper.forward(q, k, v, bounds, 0.1)
        assert all(
            x.isfinite().all() for x in kernels.attention_hopper.backward(q, q, k, v, *saved, bounds, 0.1)
        )


def stray():
    """One row more than there is."""
    x, run = torch.randn(8, 2048, device=DEVICE), launch._run

    def with_less(kernel, grid, args, constants):
        run(kernel, grid, (x[:7].clone(), *args[1:]), constants)

    launch._run = with_less
    activation.forward(x, x, "silu").sum().item()


if __name__ == "__main__":
    names, run = set(), launch._run

    def record(kernel, grid, args, constants):
        names.add(kernel.fn.__name__)
        if dict(zip(kernel.arg_names, args, strict=False)).get("nodes") is not None:
            names.add(f"{kernel.fn.__name__}+tree")
        run(kernel, grid, args, constants)

    launch._run = record
    globals()[sys.argv[1]]()
    print("launched:", *sorted(names))
