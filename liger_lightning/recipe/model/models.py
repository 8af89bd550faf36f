"""Builds the config, the tokenizer and the model that a recipe names."""

import contextlib
import copy
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from ..config import mpt
from ..config.data import Tokenizer
from ..config.parse import Notices, unquote
from ..config.redaction import is_secret, redact
from ..config.schema import Model
from ..errors import RecipeError, unknown_key
from . import hub, quantisation

if TYPE_CHECKING:
    from peft import PeftModel

LanguageModel: TypeAlias = "PreTrainedModel | PeftModel"  # It has its adapters, if the recipe has any.

_OLDER_ROPE_KEYS = ("rope_theta", "rope_scaling")
_KWARGS = ("tokenizer", "kwargs")
_MPT_ONLY_KEYS = ("max_seq_len", "attn_config")


@contextlib.contextmanager
def errors_as(key: str, mend: str) -> Iterator[None]:
    """Turns any error into one about `key`. transformers, the Hub's client and peft raise many types."""
    try:
        yield
    except (RecipeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            mend = "If you trust its authors to run code here, set `model.trust_remote_code: true`."
        raise RecipeError(f"`{key}`: {' '.join(str(error).split())[:400].rstrip('.')}. {mend}") from None


class HubOptions(TypedDict):
    """These are the keywords that find a model's files on the Hub."""

    token: bool | str | None
    revision: str


def hub_options(model: Model) -> HubOptions:
    return {"token": model.use_auth_token, "revision": model.revision or "main"}


_CHECK_MODEL = "Use a causal language model, with sizes that fit and an `attn_implementation` that it has."
_CHECK_NAME = "Check the name or folder, the network, and `hf auth login` for a gated model."


def find_file(model: Model, name: str) -> Path | None:
    """Returns a file of the model's folder or Hub repository, or None if it has no such file."""
    with errors_as("model.pretrained_model_name_or_path", _CHECK_NAME):
        return hub.fetch(str(model.pretrained_model_name_or_path), name, hub_options(model))


def load_config(model: Model, notices: Notices) -> PretrainedConfig:
    source, overrides = model.pretrained_model_name_or_path, dict(model.config_overrides)
    foundry_mpt = model.name == "mpt_causal_lm"
    stored: dict[str, Any] = {}
    if source:
        with errors_as("model.pretrained_model_name_or_path", _CHECK_NAME):
            stored, _ = transformers.PretrainedConfig.get_config_dict(source, **hub_options(model))
            if not stored:
                raise OSError(f"{source} has no config.json")
    named_type = overrides.pop("model_type", "mpt" if foundry_mpt else None)
    model_type = stored.get("model_type", named_type)
    if named_type not in (None, model_type):
        raise RecipeError(
            f"the recipe asks for `{named_type}`, but {source} is `{model_type}`. Name only one."
        )

    if model.trust_remote_code and "AutoConfig" in stored.get("auto_map", {}):
        with errors_as("model.pretrained_model_name_or_path", _CHECK_NAME):
            remote = transformers.AutoConfig.from_pretrained(
                source, trust_remote_code=True, **hub_options(model)
            )
        config_class = type(remote)
        values = _override(config_class, stored, overrides, notices)
    else:
        config_class = _builtin_config_class(model_type, stored)
        if not model.trust_remote_code:  # Otherwise the model's class may be its own, beside a usual config.
            stored.pop("auto_map", None)
        if model_type == "mpt":
            values = mpt.settle(stored, overrides, foundry_mpt, notices)
        else:
            values = _override(config_class, stored, overrides, notices)
    with errors_as("model.config_overrides", "Mend the values."):
        config = config_class.from_dict(values)
    config.name_or_path = source or ""
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        kind = "an encoder-decoder" if config.is_encoder_decoder else "an encoder"
        raise RecipeError(
            f"`{model_type}` is {kind} model, which is not supported. Use a decoder-only model."
        )
    quantisation.settle_stored(model, config, notices)
    return config


def _builtin_config_class(model_type: str | None, stored: dict[str, object]) -> type[PretrainedConfig]:
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if "auto_map" in stored:
        raise RecipeError(
            f"the model type `{model_type}` comes with code of its own. "
            "If you trust its authors to run code here, set `model.trust_remote_code: true`."
        )
    if model_type is None:
        raise RecipeError(
            "no model is named. Set `model.pretrained_model_name_or_path`, or for random weights "
            "`model.config_overrides.model_type` (such as llama)."
        )
    raise RecipeError(f"transformers knows no model type `{model_type}`. Mend it, or upgrade transformers.")


def _override(
    config_class: type[PretrainedConfig], stored: dict, overrides: dict[str, object], notices: Notices
) -> dict:
    values = dict(stored)
    usual = config_class().to_dict() | stored
    known = {*usual, *config_class.attribute_map}
    if "rope_parameters" in known:
        known.update(_OLDER_ROPE_KEYS)
    for key, value in overrides.items():
        path = f"model.config_overrides.{key}"
        if key == "rope_theta" or isinstance(
            usual.get(config_class.attribute_map.get(key, key)), int | float
        ):
            value = unquote(value)
        if key not in known and key in _MPT_ONLY_KEYS:
            notices.add(path, "no effect: only MPT has this setting")
        elif key not in known:
            raise unknown_key(path, known)
        elif key in _OLDER_ROPE_KEYS and values.get("rope_parameters"):
            values["rope_parameters"] = values["rope_parameters"] | (
                {key: value} if key == "rope_theta" else value or {"rope_type": "default"}
            )
        else:
            key = config_class.attribute_map.get(key, key)
            merges = isinstance(value, dict) and isinstance(values.get(key), dict)
            values[key] = values[key] | value if merges else value
    return values


def is_login(key: str, value: object) -> bool:
    """Returns whether a tokenizer's keyword is the Hub's token, and not one for its vocabulary."""
    return key in ("token", "use_auth_token") or (
        key.endswith("_token") and is_secret((*_KWARGS, key), value)
    )


def load_tokenizer(settings: Tokenizer, model: Model) -> PreTrainedTokenizerBase:
    name = settings.name
    options: dict[str, object] = {"trust_remote_code": model.trust_remote_code, "token": model.use_auth_token}
    if name == model.pretrained_model_name_or_path and not os.path.isdir(str(name)):
        options.update(hub_options(model))
    for key, value in settings.kwargs.items():
        options["token" if is_login(key, value) else key] = value
    with errors_as("tokenizer.name", _CHECK_NAME):
        hub.fetch_tokenizer(str(name), options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    # From a folder with a config but no tokenizer files, transformers builds an empty tokenizer.
    if not tokenizer("a", add_special_tokens=False)["input_ids"] or len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):
        raise RecipeError(
            f"`tokenizer.name`: {name} holds no tokenizer. Name a folder or Hub model that does."
        )
    if tokenizer.eos_token_id is None:
        raise RecipeError("the tokenizer has no end token. Name one in `tokenizer.kwargs.eos_token`.")
    tokenizer.init_kwargs.pop("token", None)
    given = {key: tokenizer.init_kwargs.pop(key) for key in settings.kwargs if key in tokenizer.init_kwargs}
    tokenizer.init_kwargs |= redact(given, _KWARGS)  # `save_pretrained` writes them.
    return tokenizer


def find_tokenizer(name: str, model: Model) -> PreTrainedTokenizerBase | None:
    """Returns the tokenizer that comes with a model, if any. A folder of weights may have none."""
    try:
        return load_tokenizer(Tokenizer(name=name), model)
    except hub.HubOutage:
        raise
    except RecipeError:
        return None


def _attention(model: Model, config: PretrainedConfig) -> str | None:
    """Returns the model's own attention, which runs wherever ours does not. None is transformers' choice."""
    caps_scores = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return model.attn_implementation or ("eager" if caps_scores else None)  # SDPA would drop the cap.


def settle_attention(model: Model, config: PretrainedConfig, notices: Notices) -> None:
    """Falls back from flash attention where it is absent. Recipes name it out of habit."""
    name = model.attn_implementation or ""
    if name.startswith("flash_attention") and not (torch.cuda.is_available() and find_spec("flash_attn")):
        notices.add("model.attn_implementation", f"{name} needs a GPU and flash-attn, so the default runs")
        model.attn_implementation = None
    if name == "sdpa" and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        notices.add("model.attn_implementation", "sdpa leaves out this model's soft cap; `eager` keeps it")


def _build_options(
    model: Model, config: PretrainedConfig, dtype: torch.dtype | str | None = None
) -> dict[str, object]:
    dtype = dtype or (torch.bfloat16 if model.in_bf16 else torch.float32)
    dtype_key = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    options: dict[str, object] = {"trust_remote_code": model.trust_remote_code, dtype_key: dtype}
    if attention := _attention(model, config):
        options["attn_implementation"] = attention
    return options


def auto_class(config: PretrainedConfig, model: Model) -> type[transformers.AutoModel]:
    """Returns the class that loads a config.

    Some vision wrappers, such as Mistral 3, are no causal models. Of others, such as Qwen3.5, the causal
    model is the language model alone.
    """
    kind = config.model_type
    is_wrapper_only = (
        kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and (model.sees_images or kind not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        and "AutoModelForCausalLM" not in (getattr(config, "auto_map", None) or ())
    )
    return transformers.AutoModelForImageTextToText if is_wrapper_only else transformers.AutoModelForCausalLM


def _from_pretrained(
    loader: type[transformers.AutoModel], source: str | Path | None, **options: object
) -> tuple[PreTrainedModel, dict[str, list[str]]]:
    if hasattr(transformers.PreTrainedModel, "use_kernels"):
        # Newer transformers would fetch Hub kernels, and put them over ours at each train() or eval().
        options["use_kernels"] = False
    return loader.from_pretrained(source, output_loading_info=True, **options)


def load_as_stored(
    source: str | Path, revision: str | None, model: Model, config: PretrainedConfig
) -> tuple[PreTrainedModel, dict[str, list[str]]]:
    """Returns a model on the host with its own config and dtype, and transformers' loading report."""
    options = _build_options(model, config, "auto")
    options |= {"token": model.use_auth_token, "revision": revision or "main"}
    if source == model.pretrained_model_name_or_path and quantisation.is_dequantised(config):
        options["config"] = copy.deepcopy(config)
    if quantisation.cause(model, config) or quantisation.is_dequantised(config):
        options["device_map"] = {"": "cpu"}  # A quantised model would go to the GPU.
    return _from_pretrained(auto_class(config, model), source, **options)


def from_config(model: Model, config: PretrainedConfig, context: AbstractContextManager) -> PreTrainedModel:
    """Returns the model with random weights. `context` says where they go."""
    with errors_as("model", _CHECK_MODEL):
        # This imports the model's module, which may compute with tensors and fail on the meta device.
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        with context:
            return auto_class(config, model).from_config(
                quantisation.forget(config), **_build_options(model, config)
            )


def build_model(
    model: Model,
    config: PretrainedConfig,
    device: torch.device,
    packing: transformers.BitsAndBytesConfig | None = None,
) -> PreTrainedModel:
    """Returns the base model, without adapters. On the meta device no weights are read.

    `packing` is transformers' settings for weights that are to be quantised as they are read.
    """
    if not model.pretrained or device.type == "meta":
        return from_config(model, config, device)
    source, options = model.pretrained_model_name_or_path, _build_options(model, config)
    options.update(hub_options(model))
    if packing:
        options["quantization_config"] = packing
    if packing or quantisation.stored_settings(config):
        options["device_map"] = {"": device}  # A weight at a time, so that the host never holds them all.
    widens = quantisation.is_dequantised(config) and not model.in_bf16
    with errors_as("model.pretrained_model_name_or_path", "The weights must exist and fit the config."):
        built, loading = _from_pretrained(auto_class(config, model), source, config=config, **options)
    if missing := sorted(loading["missing_keys"]):
        raise RecipeError(
            f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}; they would be "
            "random. Remove the `config_overrides` that add them, or set `model.pretrained: false`."
        )
    if widens:
        built.float()  # Some releases of transformers dequantise to bf16, whatever they are asked for.
    return built.to(device)
