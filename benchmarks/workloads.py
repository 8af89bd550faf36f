"""The models and batches of the step benchmark."""

import copy
import dataclasses
import math
import random
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Any]
IGNORED = -100

_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
LLAMA_1B = _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"tie_word_embeddings": True}
LLAMA_8B = _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
MPT = {"model_type": "mpt", "vocab_size": 50432, "d_model": 2048, "n_layers": 24, "n_heads": 16}
QWEN_7B = {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
GEMMA_2B = {"model_type": "gemma2", "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216}
GEMMA_2B |= {"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
PHI_MINI = {"model_type": "phi3", "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192}
PHI_MINI |= {"num_hidden_layers": 32, "num_attention_heads": 32, "sliding_window": 2047, "pad_token_id": 0}
QWEN_MOE = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 6}
QWEN_MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128}
QWEN_MOE |= {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
GPT_OSS |= {
    "num_hidden_layers": 4,
    "num_local_experts": 32,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_GEMMA_4B = {"vocab_size": 262208, "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
_GEMMA_4B |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
GEMMA_VISION = {"model_type": "gemma3", "text_config": _GEMMA_4B, "vision_config": _SIGLIP}
GEMMA_E2B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
}
GEMMA_E2B |= {"num_hidden_layers": 30, "num_kv_shared_layers": 18, "use_double_wide_mlp": True}
GEMMA_E2B |= {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size_per_layer_input": 262144}
GEMMA_E2B |= {"final_logit_softcapping": 30.0}
_SMOL = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
_SMOL |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
_QWEN_HALF = {"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864}
_QWEN_HALF |= {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
LITTLE = {"135m": _SMOL | {"tie_word_embeddings": True}, "0.5b": _QWEN_HALF | {"tie_word_embeddings": True}}
QWEN_HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 2048, "head_dim": 256}
QWEN_HYBRID |= {"intermediate_size": 6144, "num_hidden_layers": 24, "tie_word_embeddings": True}
QWEN_HYBRID |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
QWEN_1_7B = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144}
QWEN_1_7B |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN_1_7B |= {"tie_word_embeddings": True, "max_position_embeddings": 40960}
_MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_VIT = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}
QWEN_VISION: dict[str, Any] = {"model_type": "qwen3_vl", "image_token_id": 151935, "video_token_id": 151934}
QWEN_VISION["text_config"] = QWEN_1_7B | {"model_type": "qwen3_vl_text", "rope_parameters": _MROPE}
QWEN_VISION |= {
    "vision_config": _VIT | {"deepstack_visual_indexes": [5, 11, 17]},
    "tie_word_embeddings": True,
}
GRANITE_H = {"model_type": "granitemoehybrid", "vocab_size": 100352, "hidden_size": 2048}
GRANITE_H |= {"num_hidden_layers": 10, "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4}
GRANITE_H |= {"mamba_n_heads": 64, "mamba_d_state": 128, "num_attention_heads": 32, "num_key_value_heads": 8}
GRANITE_H |= {"shared_intermediate_size": 8192, "num_local_experts": 0, "tie_word_embeddings": True}
GRANITE_H |= {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64}
GRANITE_H |= {"logits_scaling": 8.0, "position_embedding_type": "nope"}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "d_model": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
}
_TINY |= {"n_layers": 2, "num_attention_heads": 4, "n_heads": 4, "num_key_value_heads": 2}
_TINY |= {"num_experts": 8, "num_local_experts": 4, "moe_intermediate_size": 32}


_TINY |= {"vocab_size_per_layer_input": 256, "image_token_id": 255, "video_token_id": 254}
_TINY |= {"depth": 2, "num_heads": 4, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
_TINY_MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16}
_TINY_MAMBA |= {"shared_intermediate_size": 128, "num_local_experts": 0}


def _tiny(settings: dict[str, Any]) -> dict[str, Any]:
    small = {key: _tiny(x) if isinstance(x, dict) else _TINY.get(key, x) for key, x in settings.items()}
    small |= _TINY_MAMBA if "mamba_n_heads" in small else {}
    return _with_few_layers(small) if "num_kv_shared_layers" in small else small


def _with_few_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """Keeps one layer of each type that lends its keys, and one that borrows them."""
    kinds = ["sliding_attention", "full_attention"] * 2
    return settings | {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2}


@dataclass(frozen=True)
class Workload:
    name: str
    model: dict[str, Any] | str  # A config's settings, or a Hub name or folder. Weights are always random.
    rows: int
    length: int
    precision: str = "bf16"  # "mixed" is fp32 weights under bf16 autocast.
    padded: bool = False  # Log-normal lengths up to `length`, of which the first 40% are not supervised.
    pad_to: int = 64
    lora_rank: int | None = None
    tight: bool = False  # The peers use gradient checkpointing, and we use recompute="auto".
    warm_up: int = 4  # graphs="auto" decides in three steps, and captures in the fourth.
    steps: int = 6
    lora_dropout: float = 0.0
    lora_on_experts: bool = False
    four_bit: bool = False  # NF4, double-quantised.
    recompute: str | None = None  # Ours, in place of "auto" or the default.
    has_peers: bool = True
    ranks: int = 1  # They are simulated, unless torchrun has started the command.
    shares_rows: bool = False  # All ranks work on the same rows, by sequence parallelism.
    opening: int = 0  # Padded rows start with so many of the same tokens, which count towards `length`.
    image: tuple[int, int] | None = None  # Each row's opening is an image of so many tokens, down and across.
    pairs: bool = False  # Every two rows have an opening of their own, and the loss is DPO's.
    micro_batches: int = 1  # A step sums the gradients of so many batches of `rows`.

    @property
    def autocasts(self) -> bool:
        """Trainers run LoRA under autocast. Without it, peft multiplies its adapters in fp32."""
        if self.lora_rank is None and self.ranks > 1:
            return False  # FSDP gathers the weights in bf16.
        return self.precision == "mixed" or (self.precision == "bf16" and self.lora_rank is not None)

    def tiny(self) -> "Workload":
        """The same kind of work at a size for a CPU."""
        model = _tiny(self.model) if isinstance(self.model, dict) else self.model
        sizes = {"rows": min(self.rows, 3), "length": 48, "pad_to": min(self.pad_to, 8), "steps": 2}
        sizes |= {"opening": min(self.opening, 16), **({"rows": 4} if self.pairs else {})}
        sizes |= {"image": self.image and (4, 4)}
        return dataclasses.replace(self, model=model, ranks=min(self.ranks, 2), **sizes)

    def config(self, layers: int | None = None) -> Any:
        if isinstance(self.model, str):
            config = transformers.AutoConfig.from_pretrained(self.model)
        elif layers and "num_kv_shared_layers" in self.model:
            return transformers.AutoConfig.for_model(**_with_few_layers(self.model))
        else:
            config = transformers.AutoConfig.for_model(**copy.deepcopy(self.model))
        if layers:
            text = config.get_text_config()
            text.num_hidden_layers = min(layers, text.num_hidden_layers)
            if kinds := list(dict.fromkeys(getattr(text, "layer_types", None) or ())):
                text.layer_types = (kinds * layers)[: text.num_hidden_layers]
        return config

    def vocabulary(self) -> int:
        """Returns how many ids a batch may draw from. A vision model's last ids stand for images."""
        config = self.config()
        return config.get_text_config().vocab_size - (64 if self.name in ("vlm", "images") else 0)

    def base(self, device: torch.device, layers: int | None = None) -> Any:
        """The same weights in every process, made on the device."""
        torch.manual_seed(0)
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        config = self.config(layers)
        key = "dtype" if hasattr(config, "dtype") else "torch_dtype"  # transformers 4.56 renamed it.
        kind = transformers.AutoModelForImageTextToText if self.image else transformers.AutoModelForCausalLM
        with device:
            model = kind.from_config(config, **{key: dtype})
        # Where scores have no scale, q's norm must supply it. Otherwise bf16 gradients are all rounding.
        for module in model.modules():
            if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
                nn.init.constant_(module.q_norm.weight, module.head_dim**-0.5)
        return model

    def build(self, device: torch.device, layers: int | None = None) -> nn.Module:
        model = self.base(device, layers)
        if self.four_bit:
            _quantise(model)
        if self.lora_rank:
            import peft

            targets: dict[str, Any] = {"target_modules": "all-linear"}
            if hasattr(model.config, "vision_config"):
                targets = {"target_modules": rf".*language_model.*\.({'|'.join(PROJECTIONS)})"}
            if self.lora_on_experts:
                experts = ["experts.gate_up_proj", "experts.down_proj"]
                targets = {"target_modules": PROJECTIONS[:4], "target_parameters": experts}
            settings = peft.LoraConfig(
                task_type="CAUSAL_LM", r=self.lora_rank, lora_dropout=self.lora_dropout, **targets
            )
            with device:
                model = peft.get_peft_model(model, settings)
            draw_adapters(model)
        return model.train()

    def lengths(self, rank: int = 0) -> list[list[int]]:
        """The rows of each timed batch."""
        count = self.steps * self.micro_batches
        if not self.padded:
            return [[self.length] * self.rows] * count
        draw, own = random.Random(rank), self.length - self.opening

        def length() -> int:
            return self.opening + min(max(round(draw.lognormvariate(math.log(0.35 * own), 0.6)), 4), own)

        return [[length() for _ in range(self.rows)] for _ in range(count)]

    def batches(self, vocabulary: int, rank: int = 0) -> tuple[list[Batch], list[Batch]]:
        """For the warm-up and for the timed steps: the same shapes, but other tokens."""
        generator, timed = torch.Generator().manual_seed(rank), self.lengths(rank)
        warm_up = timed if self.padded else timed[: self.micro_batches] * self.warm_up
        if self.length > 2**16:  # A step this long dwarfs whatever a first one of its size adds.
            warm_up = [[2**14]]
        batches = [self.batch(lengths, vocabulary, generator) for lengths in warm_up + timed]
        return batches[: len(warm_up)], batches[len(warm_up) :]

    def batch(self, lengths: list[int], vocabulary: int, generator: torch.Generator) -> Batch:
        width = min(math.ceil(max(lengths) / self.pad_to) * self.pad_to, self.length)
        tokens = torch.randint(vocabulary, (len(lengths), width), generator=generator)
        if not self.padded:
            return {"input_ids": tokens, "labels": tokens}
        columns, ends = torch.arange(width), torch.tensor(lengths)[:, None]
        real = columns < ends
        for rows in tokens[:, : self.opening].split(2 if self.pairs else len(tokens)):
            rows[1:] = rows[0]
        prompts = self.opening + (0 if self.pairs else 0.4 * (ends - self.opening))
        labels = tokens.masked_fill(~real | (columns < prompts), IGNORED)
        batch = {"input_ids": tokens * real, "attention_mask": real.long(), "labels": labels}
        return batch if self.image is None else self._with_images(batch, self.image, generator)

    def _with_images(self, batch: Batch, size: tuple[int, int], generator: torch.Generator) -> Batch:
        """Adds what Qwen's processor would. A token stands for two by two patches."""
        config, tokens = self.config(), batch["input_ids"]
        tower, grids = config.vision_config, torch.tensor([[1, 2 * size[0], 2 * size[1]]] * len(tokens))
        tokens[:, : self.opening] = config.image_token_id
        values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
        return batch | {
            "pixel_values": torch.randn(int(grids.prod(1).sum()), values, generator=generator),
            "image_grid_thw": grids,
            "mm_token_type_ids": (tokens == config.image_token_id).long(),
        }


def draw_adapters(model: nn.Module) -> None:
    """The same for every contender. With B at zero, as peft leaves it, half of the gradients would be too."""
    torch.manual_seed(1)
    for name, weight in sorted(model.named_parameters()):
        if "lora_" in name:
            nn.init.normal_(weight, std=0.01)


def _quantise(model: Any) -> None:
    """What `from_pretrained` does with `load_in_4bit`, for weights that are in no file."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for parent in list(model.base_model.modules()):
        for name, dense in parent.named_children():
            if type(dense) is nn.Linear:
                weight = dense.weight.data
                packed = Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta")
                packed.weight = Params4bit(weight, quant_type="nf4", module=packed).to(weight.device)
                packed.bias = dense.bias
                setattr(parent, name, packed)
    model.is_loaded_in_4bit = True


def on_device(batch: Batch, device: torch.device) -> Batch:
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}


STANDARD = [
    Workload("dense", LLAMA_1B, 4, 2048),
    Workload("mixed", LLAMA_1B, 4, 2048, "mixed"),
    Workload("sft", LLAMA_1B, 16, 1024, "mixed", padded=True),
    Workload("accum", LLAMA_1B, 4, 1024, "mixed", padded=True, steps=4, micro_batches=4),
    Workload("small", LLAMA_1B, 1, 512, warm_up=6, steps=40),
    Workload("8b", LLAMA_8B, 4, 2048, tight=True, steps=3),
    Workload("lora", LLAMA_8B, 2, 2048, lora_rank=16, steps=10),
    Workload("mpt", MPT, 2, 2048, "mixed"),
    Workload("qwen", QWEN_7B, 1, 2048, steps=4),
    Workload("gemma", GEMMA_2B, 2, 2048, steps=4),
    Workload("phi", PHI_MINI, 2, 2048, steps=4),
    Workload("moe", QWEN_MOE, 4, 2048),
    Workload("moe-sft", QWEN_MOE, 12, 1024, padded=True),
    Workload("oss", GPT_OSS, 8, 1024, padded=True),
    Workload("vlm", GEMMA_VISION, 6, 1024, padded=True, lora_rank=16),
    Workload("gemma4", GEMMA_E2B, 6, 1024, padded=True, lora_rank=16),
    Workload("images", QWEN_VISION, 8, 1324, padded=True, lora_rank=16, opening=300, image=(15, 20)),
    Workload("hybrid", QWEN_HYBRID, 8, 1024, padded=True),
    Workload("hybrid-dense", QWEN_HYBRID, 4, 2048),
    Workload("mamba", GRANITE_H, 4, 1024, padded=True),
    Workload("dropout", LLAMA_8B, 4, 1024, padded=True, lora_rank=16, lora_dropout=0.05),
    Workload("chat", LLAMA_8B, 2, 1024, padded=True, lora_rank=16),
    Workload("agent", LLAMA_8B, 4, 2048, padded=True, lora_rank=16, opening=1024),
    Workload("dpo", LLAMA_8B, 6, 1424, padded=True, lora_rank=16, opening=400, pairs=True),
    Workload("traces", QWEN_1_7B, 3, 16384, padded=True, steps=4),
    Workload("qlora", LLAMA_8B, 2, 2048, lora_rank=16, four_bit=True, steps=3),
    Workload("long", LLAMA_8B, 1, 32768, lora_rank=16, tight=True, recompute="offload", warm_up=1, steps=1),
]
# These show what fits, so they have no peers.
_ALONE: dict[str, Any] = {"warm_up": 1, "steps": 1, "has_peers": False}
_QLORA = _ALONE | {"lora_rank": 16, "four_bit": True, "recompute": "offload"}
_MOE_30B: dict[str, Any] = {"lora_rank": 8, "lora_on_experts": True, "recompute": "full", "has_peers": False}
ALONE = [Workload("8k", LLAMA_1B, 1, 8192, recompute="full", has_peers=False)]
ALONE += [Workload(f"{size}k", LLAMA_1B, 1, size * 1024, recompute="full", **_ALONE) for size in (32, 128)]
ALONE += [Workload(f"qlora-{size}k", LLAMA_8B, 1, size * 1024, **_QLORA) for size in (32, 128)]
ALONE += [Workload(name, x, 8, 1024, "mixed", True, has_peers=False) for name, x in LITTLE.items()]
ALONE += [Workload("moe-30b", QWEN_MOE | {"num_hidden_layers": 48}, 1, 4096, **_MOE_30B)]
SHARDED = [
    Workload("fsdp", LLAMA_8B, 2, 2048, "mixed", ranks=8, warm_up=2, steps=3),
    Workload("fsdp-sft", LLAMA_8B, 8, 1024, "mixed", padded=True, ranks=8, steps=4),
    Workload("fsdp-chat", LLAMA_8B, 2, 1024, padded=True, lora_rank=16, ranks=8),
    Workload("512k", LLAMA_8B, 1, 2**19, "mixed", ranks=8, shares_rows=True, recompute="full", **_ALONE),
]
WORKLOADS = {workload.name: workload for workload in STANDARD + ALONE + SHARDED}
