"""The ways to run a training step, each set up as its own users would at their best.

liger_lightning is imported on use, so that each worker can choose its checkout.
"""

import ast
import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from . import fp8_peer, ranks
from .workloads import Batch, Workload

LEARNING_RATE, MAX_NORM = 1e-5, 1.0


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    family: str  # What changes the model: "transformers" (nothing), "compile", "liger", "unsloth" or "ours".
    our_optimizer: bool = False
    by_hand: bool = False  # The batch is unpadded before the model sees it.
    chunk_constant: int | None = None
    recompute: str | None = None
    cold: bool = False  # It starts with no compiled kernels.
    mode: str | None = None  # torch.compile's.
    fp8: bool = False  # Ours with that option, or torchao's float8.
    checkout: Path | None = None  # The folder of another version of this package.
    options: tuple[tuple[str, object], ...] = ()  # Further keywords for `apply`.
    frozen: str | None = None  # On several ranks, its frozen weights are "replicated" or "sharded".

    @property
    def base_name(self) -> str:
        """Its name in `CONTENDERS`, without options or a checkout."""
        return re.split("[+@]", self.name)[0]

    def with_options(self, texts: Sequence[str]) -> "Contender":
        """Each of `texts` is an option of `apply`, such as "graphs=True" or "recompute=mlp"."""
        options = dict(map(_option, texts))
        return replace(
            self,
            name="+".join([self.name, *texts]),
            label=", ".join([self.label, *texts]),
            fp8=bool(options.get("fp8", self.fp8)),
            options=tuple(options.items()),
        )

    def in_checkout(self, label: str, folder: Path | None = None) -> "Contender":
        return replace(self, name=f"{self.name}@{label}", label=f"{self.label}, at {label}", checkout=folder)

    def is_standard_in(self, workload: Workload) -> bool:
        if self.options:
            return True
        if workload.ranks > 1 or self.frozen:
            if self.frozen:
                return workload.ranks > 1 and workload.lora_rank is not None
            is_a_peer = self.name in ("transformers", "compile") or (
                self.name == "compile-unpadded" and workload.padded
            )
            return self.name == "ours" or (workload.has_peers and is_a_peer)
        if self.fp8:
            return workload.name in ("8b", "dense", "sft", "lora")
        if not workload.has_peers:
            return self.name == "ours"
        if workload.pairs and self.family == "liger":  # Its patch has no loss for pairs.
            return False
        if self.family == "unsloth":
            adapted = ("lora", "dropout", "chat", "qlora", "long", "gemma4", "images")
            return workload.name in (*adapted, "hybrid", "hybrid-dense")
        if self.mode:
            return workload.name in ("small", "chat", "vlm", "gemma4")
        if self.by_hand and workload.name == "gemma4":  # torch's kernel takes no heads of 512.
            return False
        # torch's kernel takes no sinks and no wrapper.
        if self.by_hand and workload.name in ("oss", "vlm", "images"):
            return False
        if self.by_hand and workload.name in ("hybrid", "mamba"):  # A convolution would mix the rows.
            return False
        if self.cold:
            return workload.name in ("sft", "mpt", "moe", "moe-sft", "oss", "hybrid")
        if self.recompute == "mlp":
            return workload.name == "dropout"
        return workload.tight if self.recompute else workload.padded or not self.by_hand

    def obstacle(self, model_type: str, on_gpu: bool) -> str | None:
        """Why it cannot take part."""
        if self.fp8 and self.family != "ours" and not importlib.util.find_spec("torchao"):
            return "not installed"
        if self.by_hand and model_type == "mpt":
            return "unsupported"
        if self.by_hand and on_gpu and not importlib.util.find_spec("torch.nn.attention.varlen"):
            return "needs a newer torch"
        if self.family == "unsloth":
            return (
                "not installed"
                if not importlib.util.find_spec("unsloth")
                else None
                if on_gpu
                else "needs a GPU"
            )
        is_slowed = model_type == "qwen3_5_text" and on_gpu and not importlib.util.find_spec("fla")
        if is_slowed and self.family != "ours":  # transformers would fall back, and flatter us.
            return "needs flash-linear-attention"
        if self.family != "liger":
            return None
        if not importlib.util.find_spec("liger_kernel"):
            return "not installed"
        if not on_gpu:
            return "needs a GPU"
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        return None if model_type in MODEL_TYPE_TO_APPLY_LIGER_FN else "unsupported"

    def set_up(self, model: Any, workload: Workload) -> Any:
        """Change `model` in place. Returns our report, or None for a peer."""
        if self.family == "ours":
            import liger_lightning

            recompute = self.recompute or workload.recompute or ("auto" if workload.tight else None)
            options: dict[str, Any] = {"fp8": self.fp8} | ({"recompute": recompute} if recompute else {})
            options |= {"unpad": "always"} if workload.pairs else {}
            return liger_lightning.apply(model, **options | dict(self.options))
        _tune_by_best_lap()
        if self.family in ("compile", "unsloth"):
            _help_the_compiler()
        if self.family == "unsloth":  # It has built the model.
            return None
        model = model.get_base_model() if workload.lora_rank else model
        if workload.tight:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if self.by_hand:
            transformers.AttentionInterface.register("varlen", _varlen_attention)
            model.config._attn_implementation = "varlen"
        if self.fp8:
            fp8_peer.convert(model)
        if self.family == "compile":
            _compile(model, self.mode)
        elif self.family == "liger":
            from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model)
        return None

    def shard(self, model: nn.Module, workload: Workload) -> nn.Module:
        """Spreads a model that was set up over the ranks, and returns what to call."""
        if self.family != "ours":
            return ranks.shard_peer(model, workload, self.frozen == "replicated")
        from liger_lightning import distributed
        from liger_lightning.rewrite import sequence_parallel

        sharing = dist.get_world_size() if workload.shares_rows else 1
        if workload.shares_rows:
            sequence_parallel.share_rows(model, dist.group.WORLD)
        # A toy model on a CPU would fit whole, and never be sharded.
        is_toy = not (torch.cuda.is_available() or workload.lora_rank)
        is_forced = self.frozen == "sharded" or workload.shares_rows or is_toy
        return distributed.shard(
            model,
            sharding_strategy="FULL_SHARD" if is_forced else "AUTO",
            dtype=None if workload.precision == "fp32" else torch.bfloat16,
            tokens=workload.rows * workload.length // sharing,
            recompute=workload.recompute or "cheap",
            accumulates=False,
        )

    def inputs(self, batch: Batch, workload: Workload) -> Batch:
        if self.by_hand:
            batch = _unpad(batch, workload.length)
        extra: Batch = {"chunk_mem_const": self.chunk_constant} if self.chunk_constant else {}
        if workload.name == "vlm":
            extra["token_type_ids"] = torch.zeros_like(batch["input_ids"])
        return batch | extra | {"use_cache": False}

    def optimizer(self, weights: list[Tensor]) -> Callable[[], Tensor]:
        """A function that clips, updates, drops the gradients and returns their norm."""
        if self.our_optimizer:
            from liger_lightning.optim import AdamW

            optimizer: Any = AdamW(weights, LEARNING_RATE, max_grad_norm=MAX_NORM)
        else:
            optimizer = torch.optim.AdamW(weights, LEARNING_RATE, fused=True)

        def update() -> Tensor:
            norm = None if self.our_optimizer else nn.utils.clip_grad_norm_(weights, MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            norm = optimizer.grad_norm if norm is None else norm
            return norm.full_tensor() if isinstance(norm, DTensor) else norm

        return update


def _option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    return name, ast.literal_eval(value) if value in ("True", "False", "None") else value


def _tune_by_best_lap() -> None:
    """Peers autotune on a shared card, where a config's median time includes other processes' kernels."""
    if not torch.cuda.is_available():
        return
    import triton.testing

    do_bench = triton.testing.do_bench

    @functools.wraps(do_bench)  # torch's compiler reads its signature.
    def best_lap(*args: Any, quantiles: list[float] | None = None, **options: Any) -> Any:
        return do_bench(*args, quantiles=quantiles and [0.0] * len(quantiles), **options)

    triton.testing.do_bench = best_lap


def _help_the_compiler() -> None:
    """Each variant of a layer stays compiled, and a hybrid's layers keep flash-linear-attention."""
    torch._dynamo.config.recompile_limit = 64
    # torch 2.11 says that it is exporting whenever it compiles. transformers then traces its PyTorch rule.
    importlib.import_module("transformers.integrations.hub_kernels").is_torchdynamo_exporting = lambda: False


def _compile(model: Any, mode: str | None) -> None:
    """Each layer, the last norm and the loss. The layers share one compilation."""
    for child in getattr(model.base_model, "language_model", model.base_model).children():
        if isinstance(child, nn.ModuleList):
            for layer in child:
                layer.compile(mode=mode)
        elif "Norm" in type(child).__name__:
            child.forward = torch.compile(child.forward, mode=mode)
    model.loss_function = torch.compile(model.loss_function, mode=mode)


def _unpad(batch: Batch, longest: int) -> Batch:
    """All real tokens in one row. Each row's first label is ignored, so no target crosses a boundary."""
    real = batch["attention_mask"].bool()
    columns = torch.arange(real.shape[1]).expand_as(real)
    tensors = {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": columns}
    bounds = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    return {key: x[real][None] for key, x in tensors.items()} | {
        "cu_seq_lens_q": bounds,
        "max_length_q": longest,
    }


def _varlen_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    bounds, longest = options["cu_seq_lens_q"], options["max_length_q"]
    if not q.is_cuda:  # torch's variable-length attention has no CPU kernel.
        owner = (options["position_ids"][0] == 0).cumsum(0)
        seen = (owner[:, None] == owner).tril()
        return F.scaled_dot_product_attention(q, k, v, seen, scale=scaling, enable_gqa=True).transpose(
            1, 2
        ), None
    from torch.nn.attention.varlen import varlen_attn

    q, k, v = (x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v))
    return varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scaling, window_size=(-1, 0))[
        None
    ], None


CONTENDERS = {
    contender.name: contender
    for contender in [
        Contender("transformers", "transformers", "transformers"),
        Contender("compile", "torch.compile", "compile"),
        Contender("reduce-overhead", "torch.compile, reduce-overhead", "compile", mode="reduce-overhead"),
        Contender("liger", "Liger-Kernel", "liger"),
        Contender("liger-x16", "Liger-Kernel x16", "liger", chunk_constant=16),
        Contender("unsloth", "Unsloth", "unsloth"),
        Contender("transformers-unpadded", "transformers, unpadded by hand", "transformers", by_hand=True),
        Contender("compile-unpadded", "torch.compile, unpadded by hand", "compile", by_hand=True),
        Contender("liger-x16-unpadded", "Liger-Kernel x16, unpadded by hand", "liger", False, True, 16),
        Contender("compile-replicated", "torch.compile, replicated", "compile", frozen="replicated"),
        Contender(
            "reduce-overhead-replicated",
            "torch.compile, reduce-overhead, replicated",
            "compile",
            mode="reduce-overhead",
            frozen="replicated",
        ),
        Contender(
            "ours-sharded", "ours, frozen weights sharded", "ours", our_optimizer=True, frozen="sharded"
        ),
        Contender("ours-cold", "ours, empty Triton cache", "ours", our_optimizer=True, cold=True),
        Contender("ours-full", 'ours, recompute="full"', "ours", our_optimizer=True, recompute="full"),
        Contender("ours-mlp", 'ours, recompute="mlp"', "ours", our_optimizer=True, recompute="mlp"),
        Contender("ours-torch", "ours, torch's AdamW", "ours"),
        Contender("ours", "ours", "ours", our_optimizer=True),
        Contender("torchao", "torchao's float8, torch.compile", "compile", fp8=True),
        Contender("ours-fp8", "ours, fp8=True", "ours", our_optimizer=True, fp8=True),
    ]
}


def contender_named(name: str) -> Contender:
    """Looks up a stored result's contender. "ours+graphs=True@v1" has that option, in the checkout "v1"."""
    variant, _, checkout = name.partition("@")
    base, *options = variant.split("+")
    contender = CONTENDERS[base].with_options(options)
    return contender.in_checkout(checkout) if checkout else contender
