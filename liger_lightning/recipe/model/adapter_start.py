"""Starts a model from exported LoRA adapters, ours or peft's, so that they train on."""

import copy
import json
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from ..config.load import locate
from ..config.parse import Notices
from ..config.schema import Model, Recipe
from ..errors import RecipeError
from ..storage import torch_files
from ..storage.pieces import StoredWeights
from ..storage.reading import fitting_weights
from . import hub
from .adapters import lora_config
from .models import LanguageModel, errors_as, find_file
from .pretrained import PretrainedFiles

CONFIG = "adapter_config.json"
OWN_BASE = "base"  # Adapters that fit only a changed base are exported with it, in a folder of this name.
_KEY = "model.pretrained_lora_id_or_path"
_CHECK_NAME = "Name a folder or Hub repository of LoRA adapters."
# These describe the files, and not the adapters.
_OF_THE_FILES = ("base_model_name_or_path", "revision", "inference_mode", "auto_mapping", "peft_version")
_MAY_CHANGE = ("lora_dropout",)


def adapter_file(model: Model, name: str) -> Path | None:
    """Returns a file of the adapters that the model starts from, if it has both."""
    if not (source := model.pretrained_lora_id_or_path):
        return None
    with errors_as(_KEY, _CHECK_NAME):
        return hub.fetch(source, name, {"token": model.use_auth_token})


def settle_adapters(recipe: Recipe, notices: Notices) -> None:
    """Gives a recipe that starts from adapters their base and their `peft_config`."""
    model = recipe.model
    if not model.pretrained_lora_id_or_path and _is_adapters_alone(model):
        if model.revision:
            raise RecipeError(
                "`model.revision` is the base's, and the model that is named is adapters. Remove it, "
                "or download that revision and name its folder."
            )
        model.pretrained_lora_id_or_path = model.pretrained_model_name_or_path
        model.pretrained_model_name_or_path = None
    if not (source := model.pretrained_lora_id_or_path):
        return
    stored = read_config(model)
    _refuse_other_than_own_base(model, source, stored)
    if model.pretrained_model_name_or_path is None:
        mend = f"Name both: model.pretrained_model_name_or_path=BASE {_KEY}={source}"
        model.pretrained_model_name_or_path = base_of(source, stored, mend)
        model.revision = model.revision or stored.get("revision")
    adopt_config(model, stored)
    if recipe.tokenizer.name == source and not adapter_file(model, "tokenizer_config.json"):
        recipe.tokenizer.name = model.pretrained_model_name_or_path
    notices.add(_KEY, f"the adapters of {source} train on, with their own `peft_config`")


def _refuse_other_than_own_base(model: Model, source: str, stored: dict[str, Any]) -> None:
    """Refuses to put adapters that were exported with a changed base on any other."""
    named, own = model.pretrained_model_name_or_path, Path(source, OWN_BASE)
    problem = f"the adapters in {source} fit only the changed base in their `{OWN_BASE}` folder"
    if (own / "config.json").is_file():
        if named and Path(named).resolve() != own.resolve():
            raise RecipeError(f"{problem}. Add model.pretrained_model_name_or_path={own}")
    elif not (os.path.isdir(source) or stored.get("base_model_name_or_path")):
        with suppress(hub.HubOutage):  # Adapters that are in the cache load without the Hub.
            if hub.fetch(source, f"{OWN_BASE}/config.json", {"token": model.use_auth_token}):
                raise RecipeError(
                    f"{problem}. Run `hf download {source} --local-dir FOLDER`, and name FOLDER as the model."
                )


def _is_adapters_alone(model: Model) -> bool:
    if not (model.pretrained and model.pretrained_model_name_or_path):
        return False
    if not find_file(model, "config.json"):
        return bool(find_file(model, CONFIG))
    with suppress(hub.HubOutage):  # A model that is in the cache loads without the Hub.
        return bool(find_file(model, CONFIG)) and not PretrainedFiles(model).stored
    return False


def read_config(model: Model) -> dict[str, Any]:
    """Returns the content of the adapters' config file."""
    if not (path := adapter_file(model, CONFIG)):
        raise RecipeError(f"`{_KEY}`: {model.pretrained_lora_id_or_path} has no {CONFIG}. {_CHECK_NAME}")
    with errors_as(_KEY, f"Restore {path}."):
        stored = dict(json.loads(path.read_bytes()))
    if stored.get("peft_type") != "LORA" or stored.get("task_type") not in (None, "CAUSAL_LM"):
        kind = f"{stored.get('peft_type')} for {stored.get('task_type')}"
        raise RecipeError(f"{path} describes {kind}. Only LoRA for a causal language model trains here.")
    if stored.get("megatron_config"):  # peft would import whatever module the file names.
        raise RecipeError(
            f"{path} has a `megatron_config`, which is not supported. Merge the adapters first."
        )
    return stored


def base_of(source: str, stored: dict[str, Any], mend: str) -> str:
    """Returns the model that the adapters in `source` belong on. `stored` is their config.

    `mend` tells the user what to do if that model is not known.
    """
    if Path(source, OWN_BASE, "config.json").is_file():  # The config has the place that it was written to.
        return os.path.join(source, OWN_BASE)
    base = locate(stored.get("base_model_name_or_path"), Path(source))
    if base and isinstance(base, str) and (os.path.isdir(base) or not os.path.isabs(base)):
        return base
    problem = f"were trained on {base}, which is not here" if base else "name no base model"
    raise RecipeError(f"the adapters in {source} {problem}. {mend}")


def adopt_config(model: Model, stored: dict[str, Any]) -> None:
    """Sets `peft_config` to the adapters' own. One that the recipe gives must agree with it."""
    usual, given = lora_config({}).to_dict(), model.peft_config or {}
    own = {
        key: value
        for key, value in stored.items()
        if key not in (*_OF_THE_FILES, "peft_type", "task_type")
        and (value != usual[key] if key in usual else value)  # Another peft may have further switches.
    }
    lora_config(given)
    for key, value in given.items():
        trained = own.get(key, usual.get(key))
        # peft stores the layers that `all-linear` stood for.
        is_free = key in (*_MAY_CHANGE, "peft_type", "task_type") or value == "all-linear"
        if not is_free and _unordered(value) != _unordered(trained):
            setting = f"{key}: {json.dumps(trained)[:200]}"
            raise RecipeError(
                f"the adapters in {model.pretrained_lora_id_or_path} have `{setting}`, "
                f"and `model.peft_config.{key}` differs. To keep their settings, add model.peft_config=null"
            )
    model.peft_config = own | {key: given[key] for key in _MAY_CHANGE if key in given}
    model.complete_peft_config = False  # The config already names exactly what has an adapter.


def _unordered(value: object) -> object:
    return sorted(value, key=str) if isinstance(value, list) else value


def read_adapters(model: Model, skeleton: LanguageModel) -> StoredWeights:
    """Returns the weights that the model's adapters start from, by the names in `skeleton`."""
    if not (source := model.pretrained_lora_id_or_path):
        return {}
    import peft

    found: StoredWeights = {}

    def take(_: nn.Module, renamed: dict[str, Tensor], *__: object) -> None:
        found.update(renamed)
        renamed.clear()

    # peft renames them as it would to load them. It would pass over any that are missing or fit nowhere.
    (rehearsal := copy.deepcopy(skeleton)).register_load_state_dict_pre_hook(take)
    with errors_as(_KEY, "Name the base that the adapters were trained on."), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peft.set_peft_model_state_dict(rehearsal, stored_tensors(model))
    needed = [name for name, weight in skeleton.named_parameters() if weight.requires_grad]
    shapes = {name: value.shape for name, value in skeleton.state_dict().items()}
    return fitting_weights(found, needed, shapes, Path(source))


def stored_tensors(model: Model) -> dict[str, Tensor]:
    """Returns the tensors of the adapters that the model starts from, if any, by peft's names for them."""
    if not model.pretrained_lora_id_or_path:
        return {}
    for name, load in (
        ("adapter_model.safetensors", load_file),
        ("adapter_model.bin", torch_files.load_file),
    ):
        if path := adapter_file(model, name):
            with errors_as(_KEY, f"{path} must hold tensors alone. Restore it."):
                if not isinstance(tensors := load(path), dict):
                    raise ValueError("it holds no state dict")
                return tensors
    raise RecipeError(
        f"`{_KEY}`: {model.pretrained_lora_id_or_path} has no adapter_model.safetensors. {_CHECK_NAME}"
    )
