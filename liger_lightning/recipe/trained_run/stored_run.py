"""Opens a run's folder or an export, and loads its models in one process, for inference."""

import contextlib
import copy
import dataclasses
import glob
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..config.load import load_recipe, load_values
from ..config.parse import Notices
from ..config.schema import Fsdp, Model, Recipe
from ..data import resuming
from ..errors import RecipeError
from ..export import consent, snapshot
from ..export.card import step_on_card
from ..export.companions import generation_config
from ..export.failures import explained
from ..export.finding import SavedModel, choose_saved, holds_a_model, is_written_by, run_around
from ..model import adapter_start, models
from ..model.adapter_targets import keep_adapters
from ..model.adapters import add_adapters
from ..model.fingerprint import fingerprint
from ..model.models import LanguageModel
from ..model.placed import PlacedModel
from ..model.placement import Placement
from ..model.quantisation import layers_to_pack
from ..model.spec import ModelSpec
from ..model.trainee import build_trainee, place
from ..plan import Plan, make_plan
from ..ranks import Ranks
from ..run.resume import read_own, reading_version, refuse_other_frozen_weights, refuse_other_model
from ..storage.run_folder import RunFolder

Holder = Callable[[LanguageModel], nn.Module]
_LONGEST_ROW = 2048  # For an export that has no recipe to say.
_TRUST = "model.trust_remote_code"


@dataclasses.dataclass(frozen=True)
class RunRequest:
    """Holds what the command line says about which model to load."""

    path: Path
    step: str | None
    overrides: Sequence[str]
    trusts: bool


class StoredRun:
    """Holds a run's recipe and one of its saved models. An export that stands alone gets a plain recipe.

    With `compares`, the model that the run started from is going to be loaded too.
    """

    def __init__(self, request: RunRequest, compares: bool) -> None:
        self.ranks, self.notices, self._trusts = Ranks.from_environment(), Notices(), request.trusts
        if self.ranks.count > 1:
            raise RecipeError("this command runs in one process. Start it without a launcher.")
        path = Path(os.path.abspath(request.path))
        self.typed = {override.partition("=")[0] for override in request.overrides}
        self.folder: RunFolder | None = None
        run_dir = run_around(path)
        if request.step and run_dir != path:
            raise RecipeError("--step chooses among a run's models. Remove it, or name the run's folder.")
        if run_dir:
            self.recipe = load_recipe(run_dir / "recipe.yaml", request.overrides, Notices())
            self.recipe.run_dir = str(run_dir)
            self.folder = RunFolder(self.recipe)
            if run_dir != path and holds_a_model(path) and not is_written_by(self.folder, path):
                self.folder = run_dir = None  # The recipe says nothing of how that model was trained.
        if not run_dir:
            self.recipe = _recipe_for(path, request.overrides, self.ranks.device)
        is_run = self.folder and run_dir == path
        self.saved = choose_saved(self.folder, request.step) if self.folder and is_run else _named(path)
        self.snapshot = (run_dir or path) / snapshot.FOLDER
        self._weights = _weights_in(self.saved.path) if self.saved.is_export else None
        if compares or self._weights is None:
            for key in ("pretrained_model_name_or_path", "pretrained_lora_id_or_path"):
                _refuse_moved(f"model.{key}", getattr(self.recipe.model, key))
        self._settle_consent(compares)
        _fit_for_inference(self.recipe, self.ranks)
        snapshot.choose_tokenizer(self.recipe, self.snapshot, self.typed)

    @property
    def has_base(self) -> bool:
        """Returns whether it is known which model the run started from."""
        name = self.recipe.model.pretrained_model_name_or_path
        # The base inside an export may be only what PiSSA or OLoRA left of the model.
        is_assumed = name == str(self._weights) and "model.pretrained_model_name_or_path" not in self.typed
        return name != str(self.saved.path) and not is_assumed

    @property
    def placement(self) -> Placement:
        return Placement(self.ranks, self.recipe.fsdp_config, self.recipe.base_precision)

    def _settle_consent(self, compares: bool) -> None:
        """Applies the rule of `export`, to the export that is loaded and to a teacher too."""
        recipe, saved, trusts = self.recipe, self.saved, self._trusts
        as_stored, typed = copy.copy(recipe.model), set(self.typed)
        is_own = saved.is_export and consent.is_own_export(saved.path)
        self._runs_own_code = as_stored.trust_remote_code and (trusts or is_own or _TRUST in typed)
        if is_own and not self.folder:
            typed.add(_TRUST)
        run_dir = self.folder.path if self.folder else saved.path
        self.consent = consent.settle(recipe, run_dir, typed, trusts, compares or self._weights is None)
        if self.consent.is_given or "model.attn_implementation" in typed:
            as_stored.attn_implementation = None  # The user has agreed to it, wherever it comes from.
        if self._weights and not trusts:
            is_refused = as_stored.trust_remote_code and not self._runs_own_code
            consent.refuse_code_in(_of(as_stored, str(self._weights), is_refused))
        if compares and not (self.consent.is_given or "objective.rewards" in typed):
            consent.refuse_rewards(recipe)
        teacher = (recipe.objective or {}).get("teacher")
        if compares and teacher and not (self.consent.is_given or "objective.teacher" in typed):
            consent.refuse_code_in(
                _of(as_stored, teacher, as_stored.trust_remote_code and _TRUST not in typed)
            )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the way forward to errors that come from consent or from memory."""
        try:
            with self.consent.explaining():
                yield
        except torch.OutOfMemoryError:
            raise RecipeError(
                "the GPU is out of memory. Add model.master_weights_dtype=bfloat16 device_eval_batch_size=1, "
                "or hide the GPU with CUDA_VISIBLE_DEVICES= to use the CPU."
            ) from None

    def require_data(self) -> None:
        """Refuses to go on if a file or folder of the run's rows is gone."""
        for key, source in consent.named_sources(self.recipe):
            _refuse_moved(f"{key}.hf_name", source.hf_name)

    def plan(self) -> Plan:
        """Returns the run's plan, with its rows read by the rules that it read them by."""
        checkpoint = self.folder.checkpoints.latest() if self.folder else None
        checkpoint = checkpoint if self.saved.is_export else self.saved.path
        reading = reading_version(checkpoint)
        keep_adapters(self.recipe, checkpoint, self.ranks)
        # Releases that read rows by the earlier rules stored neither an id nor a snapshot.
        if self.folder and not (checkpoint or self.folder.run_id or snapshot.exists(self.snapshot)):
            reading, self.recipe.model.complete_peft_config = resuming.LEGACY_VERSION, False
        plan = make_plan(self.recipe, self.consent.code_folder, self.ranks, self.notices, reading)
        if snapshot.exists(self.snapshot):
            snapshot.restore_config(plan.model, self.snapshot)
        return plan

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return models.load_tokenizer(self.recipe.tokenizer, self.recipe.model)

    def end_tokens(self, tokenizer: PreTrainedTokenizerBase, plan: Plan | None) -> set[int]:
        """Returns every token that ends a reply."""
        configs = [generation_config(plan.model, tokenizer, plan.train)] if plan else []
        for folder in (self.snapshot, self.saved.path):
            if (folder / "generation_config.json").is_file():
                with explained():
                    configs.append(GenerationConfig.from_pretrained(folder))
        named = [x.eos_token_id if isinstance(x.eos_token_id, list) else [x.eos_token_id] for x in configs]
        return {tokenizer.eos_token_id, *(token for tokens in named for token in tokens if token is not None)}

    def load_checkpoint(self, plan: Plan) -> PlacedModel:
        assert self.folder
        progress = read_own(self.saved.path, self.ranks)
        self.folder.refuse_foreign(progress)
        refuse_other_model(progress, plan)
        placed = build_trainee(plan.model, plan.objective.hold, plan.placement)
        refuse_other_frozen_weights(progress, {"model": fingerprint(placed)}, plan.model)
        placed.load(progress["weights"], progress["path"])
        return placed

    def load_export(self, hold: Holder = lambda model: model) -> PlacedModel:
        folder, settings = self.saved.path, dataclasses.replace(self.recipe.model, peft_config=None)
        if self._weights:
            settings = _of(settings, str(self._weights), self._runs_own_code)
        if (folder / adapter_start.CONFIG).is_file():
            settings.pretrained_lora_id_or_path = str(folder)
            adapter_start.adopt_config(settings, adapter_start.read_config(settings))
        # Some families load as their language model alone, unless images are asked for.
        is_for_wrapper = any(".language_model." in name for name in adapter_start.stored_tensors(settings))
        settings.sees_images = self.recipe.model.sees_images or is_for_wrapper
        config = models.load_config(settings, self.notices)
        models.settle_attention(settings, config, self.notices)
        base = models.build_model(settings, copy.deepcopy(config), torch.device("meta"))
        with torch.device("meta"):
            spec = ModelSpec(settings, config, add_adapters(base, settings))
        spec.adapters = adapter_start.read_adapters(settings, spec.skeleton)
        spec.packed = layers_to_pack(spec.base_skeleton, settings, config)
        offloads = self.placement.offloads_weights  # Only frozen weights can wait on the host.
        placed = place(spec, lambda x: hold(x.requires_grad_(False) if offloads else x), self.placement)
        if heads := getattr(placed.module, "medusa", None):
            with explained():
                heads.load_state_dict(load_file(folder / "medusa/medusa_lm_head.safetensors"))
        return placed


def _refuse_moved(key: str, name: str | None) -> None:
    if name and os.path.isabs(name) and not (os.path.exists(name) or glob.has_magic(name)):
        raise RecipeError(f"there is no {name}. If it has moved, add {key}=PATH")


def _named(path: Path) -> SavedModel:
    saved = SavedModel(path, None)
    number = path.stem.removeprefix("ba")
    return SavedModel(
        path, step_on_card(path) if saved.is_export else int(number) if number.isdecimal() else None
    )


def _weights_in(export: Path) -> Path | None:
    """Returns the folder of an export's whole model, or None if its adapters go on the run's base."""
    if not (export / adapter_start.CONFIG).is_file():
        return export
    own = export / adapter_start.OWN_BASE
    return own if (own / "config.json").is_file() else None


def _of(model: Model, source: str, trust_remote_code: bool) -> Model:
    """Returns the settings that load `source` as it is stored, in the run's dtype and with its attention."""
    return Model(
        pretrained_model_name_or_path=source,
        pretrained=True,
        master_weights_dtype=model.master_weights_dtype,
        trust_remote_code=trust_remote_code,
        use_auth_token=model.use_auth_token,
        attn_implementation=model.attn_implementation,
    )


def _recipe_for(export: Path, overrides: Sequence[str], device: torch.device) -> Recipe:
    """Returns a recipe that stands for the unknown one of an export."""
    in_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model: dict[str, object] = {
        "pretrained_model_name_or_path": str(_weights_in(export) or export),
        "master_weights_dtype": "bfloat16" if in_bf16 else "float32",
        "trust_remote_code": True,  # As in any stored recipe, it takes consent.
    }
    is_typed = any(override.startswith("model.pretrained_model_name_or_path=") for override in overrides)
    if _weights_in(export) is None and not is_typed:
        stored = adapter_start.read_config(Model(pretrained_lora_id_or_path=str(export)))
        mend = "Add model.pretrained_model_name_or_path=BASE"
        model["pretrained_model_name_or_path"] = adapter_start.base_of(str(export), stored, mend)
        model["revision"] = stored.get("revision")
    values = {
        "model": model,
        "tokenizer": {"name": str(export) if (export / "tokenizer_config.json").is_file() else None},
        "train_loader": {"dataset": {"hf_name": str(export)}},  # No row is read from there.
        "max_seq_len": _LONGEST_ROW,
        "algorithms": {"liger": {}},
        "precision": "amp_bf16" if in_bf16 else "fp32",
        "optimizer": {"name": "adamw", "lr": 1.0},
        "max_duration": "1ba",
        "global_train_batch_size": 8,
    }
    return load_values(values, overrides, Notices())


def _fit_for_inference(recipe: Recipe, ranks: Ranks) -> None:
    """Takes out what only training needs, and what only the machine that trained the run may have."""
    offloading = (fsdp := recipe.fsdp_config) and fsdp.cpu_offload
    recipe.fsdp_config = Fsdp(cpu_offload=True, memory_gib=fsdp.memory_gib) if fsdp and offloading else None
    recipe.seq_parallel_world_size, recipe.autoresume = 1, False
    recipe.callbacks.hf_checkpointer = recipe.callbacks.generate_callback = False
    if isinstance(options := recipe.algorithms.liger, dict):
        recipe.algorithms.liger = {key: value for key, value in options.items() if key == "fp8"}
    if ranks.device.type != "cuda":
        recipe.precision = "fp32"
    if recipe.objective and "rewards" in recipe.objective:
        recipe.objective |= {"beta": 0, "reference": None}  # A held-out reward needs no reference.
    if recipe.objective and recipe.objective.get("reference"):
        recipe.objective["reference"] = "precomputed"  # A merged export has no adapters to turn off.
