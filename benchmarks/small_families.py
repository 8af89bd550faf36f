"""A small model of any causal family in transformers, from its default config, or of remote code."""

import copy
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

TOKENS, _MOST_PARAMETERS = 160, 30e6
_SMALL = {
    "vocab_size|vocab_size_per_layer_input": TOKENS,
    "hidden_size|d_model|n_embd|embed_dim|emb_dim|word_embed_proj_dim|embedding_size|embedding_dim": 64,
    r"\w*intermediate_size\w*|\w*ffn_dim|\w*ffn_hidden_size|d_ff|dff|n_inner": 96,
    r"\w*num_attention_heads|n_heads?|num_heads|(de|en)coder_attention_heads|linear_num_(value_)?heads": 4,
    r"\w*num_key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r"(swa_|linear_\w*)?head_dim|kv_channels|rotary_dim|q_lora_rank|kv_lora_rank|v_head_dim": 16,
    "mamba_d_state|state_size|ssm_state_size|mamba_chunk_size|chunk_size": 8,
    "qk_rope_head_dim|qk_nope_head_dim": 8,
    r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers": 4,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts": 4,
    "num_experts_per_tok(en)?|moe_topk|moe_k": 2,
    "n_group|topk_group|num_expert_group": 1,
    "(pad|bos|eos)_token_id": 0,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_INDEXED = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
_INDEXED |= {"indexer_compress_ratio": 2}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32}
_SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
# Vision-language models that transformers does not list as causal. They are given text alone.
WRAPPERS = ("llava", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
# Remote code that is an ordinary Llama, each with its folder and settings. The first has its own RMSNorm as
# Yi does, and the second has LayerNorm as Orion does.
REMOTE: dict[str, tuple[str, dict[str, Any]]] = {
    "remote_rms_norm": ("older", {}),
    "remote_layer_norm": ("older", {"layer_norm": True, "num_key_value_heads": 4}),
    "remote_modern": ("newer", {}),
}
_THREE_AXES = {
    "text_config": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    },
    "vision_config": {"depth": 1, "out_hidden_size": 64},
}
# Where sizes depend on each other, or the default config lacks something that checkpoints have.
_ALSO: dict[str, dict[str, Any]] = {
    "bailing_hybrid": _HYBRID,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1, "first_k_dense_replace": 1},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_head": 16},
    "gemma3n_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2, "num_layers": 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    **dict.fromkeys(["qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe"], _THREE_AXES),
    "qwen4_exp": {"text_config": _INDEXED},
    "qwen4_exp_text": _INDEXED,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 12},
    "rwkv": {"rescale_every": 0},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config: Any, as_shipped: bool) -> dict[str, Any]:
    """The settings to change in a default config."""
    settings: dict[str, Any] = {}
    for name, value in vars(config).items():
        small = [size for pattern, size in _SMALL.items() if re.fullmatch(pattern, name)]
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type} | _shrunk(value, as_shipped)
        elif small and (
            type(value) is int or (value is None and re.search("experts|head_dim|value_heads", name))
        ):
            settings[name] = small[0]
        elif not as_shipped and "drop" in name and type(value) is float:
            settings[name] = 0.0
        elif not as_shipped and name == "sliding_window" and type(value) is int:
            settings[name] = 5
    if "kv_lora_rank" in vars(config):  # Latent attention has no grouped heads.
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    return settings | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def build(family: str, as_shipped: bool) -> Any:
    """With the config's own dropout and window, or with no dropout and a window that short rows reach."""
    model = (_from_remote_code if family in REMOTE else _from_transformers)(family, as_shipped).train()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.05))
    return model


def _from_remote_code(family: str, as_shipped: bool) -> Any:
    """Unless it is as shipped, its rotary cache is so short that the sweep's rows make it grow."""
    style, settings = REMOTE[family]
    settings = settings | ({} if as_shipped else {"max_position_embeddings": 8})
    folder = Path(__file__).with_name("remote_code") / style
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True, **settings)
    return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)


def _from_transformers(family: str, as_shipped: bool) -> Any:
    settings = _shrunk(transformers.AutoConfig.for_model(family), as_shipped)
    for name, value in _ALSO.get(family, {}).items():
        settings[name] = settings[name] | value if isinstance(settings.get(name), dict) else value
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    auto, classes = (
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        if family in WRAPPERS
        else (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    )
    classes[type(config)]  # Its imports fail on `meta`, so make them now.
    dtype = {"dtype" if hasattr(config, "dtype") else "torch_dtype": torch.float32}
    make = partial(auto.from_config, attn_implementation="eager", **dtype)
    with torch.device("meta"):
        if sum(weight.numel() for weight in make(copy.deepcopy(config)).parameters()) > _MOST_PARAMETERS:
            raise ValueError("too large")
    return make(config)


def is_decoder_only(family: str) -> bool:
    """False for encoders and for halves of translators, which transformers also offers as causal models."""
    if family in REMOTE:
        return True
    config = transformers.AutoConfig.for_model(family)
    masked = transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return not (family in masked or config.is_encoder_decoder or hasattr(config, "decoder_layers"))
