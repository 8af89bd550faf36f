"""Makes what transformers 5 saves load rightly in version 4 too, which many serving tools still pin."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

# Version 4's names for single values of `rope_parameters`. Each family read some of them.
_ROPE_NAMES = (
    "rope_theta",
    "rope_local_base_freq",
    "global_rope_theta",
    "local_rope_theta",
    "rotary_emb_base",
    "partial_rotary_factor",
    "rotary_pct",
)
# For these families, version 4 refuses a `rope_scaling` with any other keys than `type` and its factors.
_BARE_SCALING = ("phi3", "phi4_multimodal", "olmo", "olmo2", "fuyu", "chameleon")
_MAMBA_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}  # Version 5 reads both names.
_MARK = 0.515625  # This is a valid base and a valid fraction, and no model's default.
_GENERIC_TOKENIZER = {"TokenizersBackend": "PreTrainedTokenizerFast"}
_NAMED_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def extend_config(folder: Path, config: PretrainedConfig) -> None:
    """Adds version 4's names for the settings that version 5 has renamed, or it would take defaults."""
    path = folder / "config.json"
    values = json.loads(path.read_bytes(), object_hook=_untagged)
    _add_older_keys(values, config)
    if isinstance(text := values.get("text_config"), dict) and "tie_word_embeddings" in values:
        text["tie_word_embeddings"] = values["tie_word_embeddings"]  # Version 4 looks there.
    _write(path, values)


def _untagged(value: dict) -> dict | float:
    """Returns the number for version 5's `{"__float__": "Infinity"}`. Both versions read a bare Infinity."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _add_older_keys(values: dict, config: PretrainedConfig) -> None:
    for name, part in vars(config).items():
        if isinstance(part, PretrainedConfig) and isinstance(values.get(name), dict):
            _add_older_keys(values[name], part)
    for alias, name in config.attribute_map.items():
        if "expert" in alias and name in values:  # Qwen3-MoE's `num_experts` is saved as `num_local_experts`.
            values.setdefault(alias, values[name])
    if any(name.startswith("mamba") for name in values):
        for name in values.keys() & {"layer_types", "layers_block_type"}:
            older = values[name] and [_MAMBA_LAYERS.get(kind, kind) for kind in values[name]]
            if getattr(_read(type(config), values | {name: older}), name, None) == values[name]:
                values[name] = older
    _add_rope_keys(values, config)


def _add_rope_keys(values: dict, config: PretrainedConfig) -> None:
    if not (tables := _rope_tables(values.get("rope_parameters"))):
        return
    kind, older = type(config), dict[str, Any]()
    for name in _ROPE_NAMES:
        # A marked value shows where in `rope_parameters` this family puts an older key, if it has that key.
        marked = _read_rope(kind, _without(values, "rope_parameters") | {name: _MARK})
        for layers, table in marked.items():
            for key in tables.get(layers, {}).keys() & {key for key in table if table[key] == _MARK}:
                older.setdefault(name, tables[layers][key])
    if "rope_theta" in tables.get("", ()):  # A family with a whole table for its default ignores the mark.
        older.setdefault("rope_theta", tables[""]["rope_theta"])
    for table in tables.values():
        scaling = {key: value for key, value in table.items() if key not in _ROPE_NAMES}
        if any(value != "default" for value in scaling.values()):
            older.setdefault("rope_scaling", scaling)
    # Version 5 reads the older keys too, so any that would change its model is left out.
    for name, value in older.items():
        is_bare = name == "rope_scaling" and config.model_type in _BARE_SCALING
        for form in (_bare(value), value) if is_bare else (value,):
            if _meaning(_read_rope(kind, values | {name: form})) == _meaning(tables):
                values[name] = form
                break
    bases = {table["rope_theta"] for table in tables.values() if "rope_theta" in table}
    if "rope_theta" in older and not bases <= set(map(values.get, _ROPE_NAMES)):
        print(
            "Notice: this model's layers differ in `rope_theta`, and transformers 4 gives them all the same. "
            "Load the export with transformers 5",
            flush=True,
        )


def _bare(scaling: dict) -> dict:
    """Returns it without what the rest of the config says too."""
    factors = _without(_without(scaling, "rope_type"), "original_max_position_embeddings")
    return factors | {"type": scaling["rope_type"]}


def _read(kind: type[PretrainedConfig], values: dict) -> PretrainedConfig | None:
    try:
        return kind.from_dict(copy.deepcopy(values))
    except Exception:  # A config refuses a value with errors of many types.
        return None


def _read_rope(kind: type[PretrainedConfig], values: dict) -> dict[str, dict]:
    return _rope_tables(json.loads(json.dumps(getattr(_read(kind, values), "rope_parameters", None))))


def _rope_tables(parameters: dict | None) -> dict[str, dict]:
    """Returns the RoPE settings for each kind of layer, or under "" those that serve all layers."""
    nested = {layers: table for layers, table in (parameters or {}).items() if isinstance(table, dict)}
    return nested or ({"": parameters} if parameters else {})


def _meaning(tables: dict[str, dict]) -> dict[str, dict]:
    return {layers: _without(table, "type") for layers, table in tables.items()}  # `rope_type` says the same.


def extend_tokenizer_config(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Rewrites the keys on which version 4 would fail, and states those for which it has other defaults."""
    path = folder / "tokenizer_config.json"
    values = json.loads(path.read_bytes())
    if "backend" not in values:  # Version 4 wrote it.
        return
    if isinstance(values.get("extra_special_tokens"), list):
        values["additional_special_tokens"] = values.pop("extra_special_tokens")
    values.pop("model_specific_special_tokens", None)
    own_names = (tokenizer.special_tokens_map.keys() & values.keys()) - _NAMED_TOKENS
    if named := {key: str(tokenizer.special_tokens_map[key]) for key in own_names}:
        values["extra_special_tokens"] = named
    values["tokenizer_class"] = _GENERIC_TOKENIZER.get(values["tokenizer_class"], values["tokenizer_class"])
    values["model_input_names"] = list(tokenizer.model_input_names)
    # Version 4 builds some classes' start and end tokens from these keys, whatever tokenizer.json says.
    ids, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    values["add_bos_token"] = ids[0] == tokenizer.bos_token_id and ids[0] != bare[0]
    values["add_eos_token"] = ids[-1] == tokenizer.eos_token_id and ids[-1] != bare[-1]
    _write(path, values)


def _without(values: dict, name: str) -> dict:
    return {key: value for key, value in values.items() if key != name}


def _write(path: Path, values: dict) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
