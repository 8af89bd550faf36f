"""Maps llm-foundry's MPT on transformers' MPT, which builds one architecture whatever its config says."""

from ..errors import RecipeError, unknown_key
from .parse import Notices
from .schema import INIT_DEVICE, Model

_FREE = {
    "d_model",
    "n_heads",
    "n_layers",
    "max_seq_len",
    "vocab_size",
    "tie_word_embeddings",
    "layer_norm_epsilon",
    "norm_eps",
    "use_cache",
    "attn_config.clip_qkv",
    "attn_config.softmax_scale",
}
# The only values that transformers builds. The first is the one to suggest.
_FIXED: dict[str, tuple[object, ...]] = {
    "no_bias": (True,),
    "expansion_ratio": (4,),
    "resid_pdrop": (0,),
    "emb_pdrop": (0,),
    "embedding_fraction": (1,),
    "logit_scale": (None,),
    "final_logit_softcapping": (None,),
    "block_overrides": (None,),
    "norm_type": ("low_precision_layernorm", "layernorm"),
    "fc_type": ("torch",),
    "ffn_config.ffn_type": ("mptmlp",),
    "ffn_config.fc_type": ("torch",),
    "ffn_config.ffn_act_fn": (None,),
    "ffn_config.ffn_hidden_size": (None,),
    "attn_config.alibi": (True,),
    "attn_config.alibi_bias_max": (8,),
    "attn_config.attn_type": ("multihead_attention",),
    "attn_config.attn_pdrop": (0,),
    "attn_config.kv_n_heads": (None,),
    "attn_config.prefix_lm": (False,),
    "attn_config.qk_ln": (False,),
    "attn_config.qk_gn": (False,),
    "attn_config.rope": (False,),
    "attn_config.fused_qkv": (True,),
    "attn_config.sliding_window_size": (-1,),
    "attn_config.attn_logit_softcapping": (None,),
}
_IDLE = {
    "attn_config.attn_impl": "the attention kernel is chosen for each batch",
    "attn_config.attn_uses_sequence_id": "packed examples never attend to each other",
    "init_config": "transformers initialises random weights",
    "init_device": INIT_DEVICE,
}
_KNOWN = {*_FREE, *_FIXED, *_IDLE, "learned_pos_emb"}
_GROUPS = ("attn_config", "ffn_config")
_FOUNDRY_DEFAULTS = {"no_bias": False, "attn_config.alibi": False}


def gather_architecture(model: object) -> None:
    """Moves the architecture keys, which `mpt_causal_lm` has beside `name`, under `config_overrides`."""
    if isinstance(model, dict) and model.get("name") == "mpt_causal_lm":
        own_keys = {*Model.__dataclass_fields__, *Model.IDLE, *Model.LACKING}
        names = {key.split(".")[0] for key in _KNOWN} - {"init_device"}
        architecture = {key: model.pop(key) for key in list(model) if key in names}
        for key in model.keys() - own_keys:
            raise unknown_key(f"model.{key}", names | own_keys)
        overrides = model.get("config_overrides") or {}
        if isinstance(overrides, dict):
            model["config_overrides"] = architecture | overrides


def settle(stored: dict[str, object], overrides: dict[str, object], foundry: bool, notices: Notices) -> dict:
    """Returns the values for transformers' config, or refuses all that it would silently get wrong."""
    prefix = "model." if foundry else "model.config_overrides."
    given = {key: value for key, value in _flatten(overrides).items() if key != "model_type"}
    for key in list(given):
        if key not in _KNOWN:
            group, dot, _ = key.rpartition(".")
            siblings = {
                name.removeprefix(group + dot).split(".")[0] for name in _KNOWN if name.startswith(group)
            }
            raise unknown_key(prefix + key, siblings)
        if key in _IDLE:
            notices.add(prefix + key, f"no effect: {_IDLE[key]}")
            del given[key]
    values = (_FOUNDRY_DEFAULTS if foundry and not stored else {}) | _flatten(stored) | given
    wrong = {key: allowed[0] for key, allowed in _FIXED.items() if values.get(key, allowed[0]) not in allowed}
    # A stored config may say true beside ALiBi: llm-foundry then builds no position table either.
    if given.get("learned_pos_emb"):
        wrong["learned_pos_emb"] = False
    if wrong:
        found = ", ".join(f"`{key}: {values[key]}`" for key in wrong)
        mend = " ".join(f"{prefix}{key}={'null' if value is None else value}" for key, value in wrong.items())
        raise RecipeError(
            f"this MPT architecture is not supported: transformers' MPT cannot build {found} "
            "(keys left out take llm-foundry's defaults). For MPT-7B's architecture, from random "
            f"weights, set {mend}".replace("True", "true").replace("False", "false")
        )
    if "norm_eps" in values:
        values["layer_norm_epsilon"] = values.pop("norm_eps")
    nested = {key: value for key, value in values.items() if "." not in key}
    attention = ("clip_qkv", "softmax_scale")
    nested["attn_config"] = {name: values.get(f"attn_config.{name}") for name in attention}
    # What is left of the fixed keys equals transformers' defaults, but not always in type.
    return {key: value for key, value in nested.items() if key not in _FIXED} | {"learned_pos_emb": False}


def _flatten(values: dict[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in values.items():
        if key in _GROUPS and isinstance(value, dict):
            flat.update({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat
