"""Loads a recipe: the schema, the rules between keys, and paths made absolute."""

import dataclasses
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import RecipeError
from . import mpt
from .data import Loader, Source
from .data_rules import settle_data
from .document import read_document, read_text
from .optimizer_rules import settle_optimizer
from .parse import Notices, parse, unquote
from .schedule import parse_duration
from .schema import Recipe
from .stored import as_yaml
from .values import SHARDS_INDEX

FILE_BUILDERS = ("json", "csv", "parquet", "text")
_OF_A_LATE_DECAY = ["t_decay", "decay_type"]
_KEYS = {field.name for field in dataclasses.fields(Recipe)} | {*Recipe.IDLE, *Recipe.LACKING}


def load_recipe(path: Path, overrides: Sequence[str], notices: Notices) -> Recipe:
    return _settled(read_document(read_text(path), overrides, _KEYS, notices), path.resolve().parent, notices)


def load_values(values: dict[str, Any], overrides: Sequence[str], notices: Notices) -> Recipe:
    """Returns the recipe that a file of these values in the working folder would give."""
    return _settled(merged_values(values, overrides), Path.cwd(), notices)


def merged_values(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    return read_document(as_yaml(values), overrides, _KEYS, Notices())


def _settled(values: dict[str, Any], folder: Path, notices: Notices) -> Recipe:
    mpt.gather_architecture(values.get("model"))
    if isinstance(values.get("eval_loader"), list):
        raise RecipeError(f"a list in `eval_loader` is not supported. {Recipe.LACKING['eval_loaders']}")
    recipe = parse(Recipe, values, "", notices)
    _settle_model(recipe, folder)
    for key in ("train_loader", "eval_loader"):
        if loader := getattr(recipe, key):
            _settle_loader(loader, key, recipe, folder, notices)
    settle_data(recipe, lambda name: locate(name, folder))
    _check_optimization(recipe)
    if recipe.optimizer.name == "decoupled_adamw" and values["optimizer"].get("weight_decay") is None:
        notices.add("optimizer.weight_decay", "not set, so it is 0; llm-foundry's default is 1e-5")
    _settle_checkpoints(recipe, folder, notices)
    _settle_callbacks(recipe, notices)
    for key in ("max_duration", "eval_interval", "console_log_interval", "save_interval"):
        if getattr(recipe, key) is not None:
            parse_duration(getattr(recipe, key), key)
    timers = (recipe.callbacks.speed_monitor, recipe.callbacks.runtime_estimator)
    if len({timer.time_unit for timer in timers if timer and timer.time_unit}) > 1:
        raise RecipeError("`speed_monitor` and `runtime_estimator` share one `time_unit`. Give only one.")
    if recipe.eval_first and not recipe.evaluates:
        notices.add("eval_first", "no effect: there is no `eval_loader`")
    if recipe.eval_subset_num_batches == 0:
        raise RecipeError("`eval_subset_num_batches` is 0. Use -1 for all, or remove `eval_loader`.")
    return recipe


def locate(name: Any, folder: Path) -> Any:
    """Returns a path as found in the working folder, or else beside the recipe. Other names stay."""
    if isinstance(name, dict):
        return {key: locate(value, folder) for key, value in name.items()}
    if isinstance(name, list):
        return [locate(value, folder) for value in name]
    if isinstance(name, str) and name and "://" not in name:
        for base in (Path.cwd(), folder):
            candidate = os.path.abspath(base / os.path.expanduser(name))
            if os.path.exists(candidate) or glob.glob(candidate):
                return candidate
    return name


def _settle_model(recipe: Recipe, folder: Path) -> None:
    model = recipe.model
    source = model.pretrained_model_name_or_path = locate(model.pretrained_model_name_or_path, folder)
    adapters = model.pretrained_lora_id_or_path = locate(model.pretrained_lora_id_or_path, folder)
    source = adapters or source
    if model.pretrained is None:
        model.pretrained = source is not None
    if adapters and not model.pretrained:
        raise RecipeError(
            "`model.pretrained_lora_id_or_path` needs its base's weights. Remove `model.pretrained`."
        )
    if model.pretrained and source is None:
        raise RecipeError(
            "`model.pretrained` is true, but no weights are named. Set "
            "`model.pretrained_model_name_or_path`, or `model.pretrained: false` for random weights."
        )
    if model.peft_config:  # peft checks no types, and would take the text "false" for true.
        model.peft_config = {k: x if k == "revision" else unquote(x) for k, x in model.peft_config.items()}
    recipe.tokenizer.name = locate(recipe.tokenizer.name, folder) or source
    if recipe.tokenizer.name is None:
        raise RecipeError("`tokenizer.name` is missing. Set it to a Hub name or a folder.")
    export = recipe.callbacks.hf_checkpointer
    if export and export.adapters == "apart" and not model.pretrained:
        raise RecipeError(
            "`callbacks.hf_checkpointer.adapters: apart` needs a pretrained base. Use `merged`."
        )


def _settle_loader(loader: Loader, key: str, recipe: Recipe, folder: Path, notices: Notices) -> None:
    dataset, is_train = loader.dataset, key == "train_loader"
    dataset.max_seq_len = dataset.max_seq_len or recipe.max_seq_len
    if dataset.max_seq_len is None:
        raise RecipeError("`max_seq_len` is missing. Set it to the most tokens that a row may hold.")
    if recipe.max_seq_len not in (None, dataset.max_seq_len):
        notices.add(f"{key}.dataset.max_seq_len", "it differs from `max_seq_len`, and wins")
    if dataset.shuffle is None:
        dataset.shuffle = is_train
    if loader.drop_last and not is_train:
        loader.drop_last = False
        notices.add(f"{key}.drop_last", "no effect: evaluation scores every row")
    if dataset.mix:
        for field in dataclasses.fields(Source):
            if getattr(dataset, field.name):
                raise RecipeError(f"`{key}.dataset.{field.name}` stands beside `mix`. Move it into each set.")
        if len({source.weight is None for source in dataset.mix}) > 1:
            raise RecipeError(
                f"only some sets of `{key}.dataset.mix` have a `weight`. Give all one, or none."
            )
    for source in dataset.sources:
        if not source.hf_name:
            raise RecipeError(f"`{key}.dataset.hf_name` is missing. Set it to a file, folder or Hub name.")
        if "://" in source.hf_name:
            raise RecipeError(
                f"an address in `{key}.dataset.hf_name` is not supported. Download the file first."
            )
        if source.hf_name not in FILE_BUILDERS:
            source.hf_name = locate(source.hf_name, folder)
            continue
        source.hf_kwargs = {name: value for name, value in source.hf_kwargs.items() if value is not None}
        if "data_dir" in source.hf_kwargs:
            source.hf_kwargs["data_dir"] = locate(source.hf_kwargs["data_dir"], folder)
        elif "data_files" in source.hf_kwargs:
            source.hf_kwargs["data_files"] = locate(source.hf_kwargs["data_files"], folder)


def _check_optimization(recipe: Recipe) -> None:
    settle_optimizer(recipe)
    scheduler = recipe.scheduler
    unused = {
        "constant": ["t_warmup", "t_max", "alpha_f", *_OF_A_LATE_DECAY],
        "constant_with_warmup": ["t_max", "alpha_f", *_OF_A_LATE_DECAY],
        "linear_decay_with_warmup": _OF_A_LATE_DECAY,
        "cosine_with_warmup": _OF_A_LATE_DECAY,
    }
    for name in unused.get(scheduler.name, []):
        if getattr(scheduler, name) is not None:
            key = f"scheduler.{name}"
            raise RecipeError(f"`{scheduler.name}` takes no `{key}`. Remove it: {key}=null")
    for name in ("t_warmup", "t_max", "t_decay"):
        if getattr(scheduler, name) is not None:
            parse_duration(getattr(scheduler, name), f"scheduler.{name}")


def _settle_checkpoints(recipe: Recipe, folder: Path, notices: Notices) -> None:
    for key in ("run_dir", "save_folder", "load_path"):
        if "://" in (getattr(recipe, key) or ""):
            raise RecipeError(f"`{key}` in an object store is not supported. Use a local or mounted path.")
    recipe.save_folder = recipe.save_folder and _absolute(recipe.save_folder)
    recipe.load_path = locate(recipe.load_path, folder)
    is_shards = recipe.load_path and os.path.isfile(os.path.join(recipe.load_path, SHARDS_INDEX))
    if recipe.load_path and not (is_shards or os.path.isfile(recipe.load_path)):
        raise RecipeError(
            f"`load_path`: there is no file {recipe.load_path}. Name a checkpoint file; "
            "a Hugging Face folder goes in `model.pretrained_model_name_or_path`."
        )
    for key in ("load_weights_only", "load_trusted"):
        if getattr(recipe, key) and not recipe.load_path:
            notices.add(key, "no effect: there is no `load_path`")
    if recipe.run_name is None:
        recipe.run_name = os.environ.get("RUN_NAME")
    if recipe.autoresume and recipe.run_name is None and recipe.run_dir is None:
        raise RecipeError("`autoresume` cannot find an unnamed run again. Set `run_name` or `run_dir`.")
    if recipe.autoresume and recipe.save_overwrite:
        notices.add("save_overwrite", "no effect: `autoresume` continues the run that it finds")
    if recipe.save_num_checkpoints_to_keep == 0:
        raise RecipeError("`save_num_checkpoints_to_keep` is 0. Keep at least 1, or -1 for all.")
    if recipe.save_interval is None and (recipe.save_folder or recipe.autoresume):
        recipe.save_interval = "1000ba"


def _absolute(path: str) -> str:
    """Returns an absolute path, so that the stored recipe finds the folder from anywhere."""
    return os.path.abspath(os.path.expanduser(path))


def _settle_callbacks(recipe: Recipe, notices: Notices) -> None:
    callbacks = recipe.callbacks
    if export := callbacks.hf_checkpointer:
        if "://" in (export.save_folder or ""):
            notices.add(
                "callbacks.hf_checkpointer.save_folder", "object stores are not written; the run folder is"
            )
            export.save_folder = None
        export.save_folder = export.save_folder and _absolute(export.save_folder)
        if export.save_interval is not None:
            parse_duration(export.save_interval, "callbacks.hf_checkpointer.save_interval")
    if stopper := callbacks.early_stopper:
        parse_duration(stopper.patience, "callbacks.early_stopper.patience")
        evaluates = recipe.evaluates and parse_duration(recipe.eval_interval, "eval_interval")[0]
        if stopper.dataloader_label == "eval" and not evaluates:
            raise RecipeError(
                "`callbacks.early_stopper` watches evaluations, and this run has none. Add an `eval_loader` "
                "or `train_loader.dataset.eval_fraction`, with an `eval_interval` above 0."
            )
    if generate := callbacks.generate_callback:
        parse_duration(generate.interval, "callbacks.generate_callback.interval")
        if not generate.prompts or not all(generate.prompts):
            raise RecipeError(
                "`callbacks.generate_callback.prompts` has an empty prompt, or none. Give text."
            )
        if generate.max_length and generate.max_new_tokens:
            raise RecipeError(
                "`callbacks.generate_callback` has `max_length` and `max_new_tokens`. Give one."
            )
        if generate.do_sample is None and (generate.temperature or generate.top_k or generate.top_p):
            generate.do_sample = True
        elif generate.do_sample is False and (generate.temperature or generate.top_k or generate.top_p):
            notices.add("callbacks.generate_callback.do_sample", "false, so the sampling keys have no effect")
