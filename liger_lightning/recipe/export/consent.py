"""Decides whether `export`, `eval` and `chat` may run the code that a run folder's recipe names.

Nothing inside a folder can vouch for it, since a stranger could copy or forge that. So `train` notes each
run in the user's own state folder, under the checksum of the recipe that it stored.
"""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..config.data import Source
from ..config.schema import Model, Recipe
from ..errors import RecipeError
from ..model.models import find_file
from ..model.pretrained import PretrainedFiles
from ..objectives.grpo.reward_functions import SHIPPED_REWARDS
from . import snapshot

_FORMAT_VERSION = 1
_CHUNK_BYTES = 1 << 24
_HINT = "If you trust whoever wrote the run folder, add --trust."


@dataclass(frozen=True)
class Consent:
    code_folder: Path  # This is where its functions are looked for, as if the recipe lay there.
    is_given: bool = True  # The run is the user's own, or is trusted.
    withheld: tuple[str, ...] = ()  # These keys of the recipe were switched off.

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the way to consent to an error that asks for a key that was switched off."""
        try:
            yield
        except RecipeError as error:
            if not any(key.rpartition(".")[2] in str(error) for key in self.withheld):
                raise
            raise RecipeError(f"{error} The recipe does, but it was not trained here. {_HINT}") from None


def remember(recipe: Recipe, run_dir: Path, recipe_folder: Path) -> None:
    """Notes that this user trained the run, and where its code came from."""
    folders = [str(Path.cwd()), str(recipe_folder)]
    # Without a home to write to, the run goes on, and its export asks for consent.
    with contextlib.suppress(OSError, RuntimeError):
        record = {"folders": folders, "inside": _code_inside(recipe, run_dir, folders)}
        (path := _record_of(run_dir)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps({"format_version": _FORMAT_VERSION, **record}) + "\n")


def remember_export(folder: Path) -> None:
    """Notes that this user wrote the export, with the model's code that it now holds."""
    with contextlib.suppress(OSError, RuntimeError):
        (path := _record_of_export(folder)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps({"format_version": _FORMAT_VERSION}) + "\n")


def is_own_export(folder: Path) -> bool:
    try:
        return _record_of_export(folder).is_file()
    except (OSError, RuntimeError):
        return False


def refuse_code_in(model: Model) -> None:
    """Refuses a model beside the recipe's own, such as an export or a teacher, if loading it runs code."""
    for _, problem in _code_of_model(model):
        raise RecipeError(f"{problem}. {_HINT}")


def refuse_rewards(recipe: Recipe) -> None:
    """Refuses the reward functions that are not this package's. Of these commands, only `eval` runs any."""
    for function in _rewards(recipe):
        raise RecipeError(
            f"`objective.rewards: {function}` runs Python code, and this run was not trained here as it now "
            f"stands. {_HINT}"
        )


def settle(
    recipe: Recipe, run_dir: Path, typed: Collection[str], trusts: bool, loads_base: bool = True
) -> Consent:
    """Switches off or refuses all code that the user has not agreed to. `typed` are the overridden keys."""
    if folders := _own_folders(recipe, run_dir):
        if any(_functions(recipe)) or _rewards(recipe):
            sys.path += [folder for folder in folders if folder not in sys.path]
        return Consent(run_dir if trusts else Path(folders[-1]))
    if trusts:
        return Consent(run_dir)
    for key, problem in _needed_code(recipe, run_dir, loads_base):
        if key not in typed:
            raise RecipeError(f"{problem}, and this run was not trained here as it now stands. {_HINT}")
    # Recipes often set these out of habit, so the export is tried without them.
    switches = {"load_trusted": vars(recipe), "model.trust_remote_code": vars(recipe.model)}
    switches["tokenizer.kwargs.trust_remote_code"] = recipe.tokenizer.kwargs
    switches |= {f"{key}.hf_kwargs.trust_remote_code": x.hf_kwargs for key, x in named_sources(recipe)}
    switches["images.fetch_urls"] = vars(recipe.images) if recipe.images else {}
    withheld = []
    for key, holder in switches.items():
        if holder.get(name := key.rpartition(".")[2]) and key not in typed:
            holder[name] = False
            withheld.append(key)
    return Consent(Path.cwd(), False, tuple(withheld))


def _needed_code(recipe: Recipe, run_dir: Path, loads_base: bool) -> Iterator[tuple[str, str]]:
    """Yields each key that cannot be honoured without running code, and how it would."""
    for key, function in _functions(recipe):
        yield key, f"`{key}: {function}` runs Python code"
    for key, source in named_sources(recipe):
        if source.hf_name == "pandas":
            yield f"{key}.hf_name", f"`{key}.hf_name: pandas` reads pickles"
    model = recipe.model
    if (model.peft_config or {}).get("megatron_config"):
        yield "model.peft_config.megatron_config", "`model.peft_config.megatron_config` imports a module"
    if _names_a_hub_kernel(_read_config(run_dir / snapshot.FOLDER / "config.json")):
        yield "model.config_overrides", "the model's config runs a kernel from the Hub"
    if loads_base:
        yield from _code_of_model(model)


def _code_of_model(model: Model) -> Iterator[tuple[str, str]]:
    base = model.pretrained_model_name_or_path
    config = _read_config(find_file(model, "config.json") if base else None) | model.config_overrides
    if "/" in (model.attn_implementation or ""):
        yield "model.attn_implementation", "`model.attn_implementation` runs a kernel from the Hub"
    if _names_a_hub_kernel(config):
        yield "model.config_overrides", "the model's config runs a kernel from the Hub"
    if not (base and config):
        return
    if model.trust_remote_code and "auto_map" in config:
        yield "model.trust_remote_code", f"`model.trust_remote_code` runs the code that comes with {base}"
    if model.pretrained and not _is_all_safetensors(model, config):
        yield "model.pretrained_model_name_or_path", f"the weights of {base} may be pickles"


def _read_config(path: Path | None) -> dict[str, object]:
    try:
        return dict(json.loads(path.read_bytes())) if path and path.is_file() else {}
    except (ValueError, TypeError):
        raise RecipeError(f"{path} is not a model's config. Restore it.") from None


def _names_a_hub_kernel(config: dict[str, object]) -> bool:
    """Returns whether a setting such as `attn_implementation` names a repository, at any depth."""
    return any(
        ("implementation" in str(key) and "/" in str(value))
        or (isinstance(value, dict) and _names_a_hub_kernel(value))
        for key, value in config.items()
    )


def _is_all_safetensors(model: Model, config: dict[str, object]) -> bool:
    """Returns whether the base is safetensors alone. transformers reads other files with `torch.load`."""
    suffixes = {tensor.path.suffix for tensor in PretrainedFiles(model).stored.values()}
    redirects = "transformers_weights" in config or find_file(model, "adapter_config.json")
    return suffixes == {".safetensors"} and not redirects


def named_sources(recipe: Recipe) -> Iterator[tuple[str, Source]]:
    for name, loader in (("train_loader", recipe.train_loader), ("eval_loader", recipe.eval_loader)):
        for number, source in enumerate(loader.dataset.sources if loader else ()):
            is_mixed = loader and loader.dataset.mix
            yield f"{name}.dataset.mix.{number}" if is_mixed else f"{name}.dataset", source


def _functions(recipe: Recipe) -> Iterator[tuple[str, str]]:
    for key, source in named_sources(recipe):
        if source.preprocessing_fn:
            yield f"{key}.preprocessing_fn", source.preprocessing_fn


def _rewards(recipe: Recipe) -> list[str]:
    named = (recipe.objective or {}).get("rewards") or []
    names = map(str, named if isinstance(named, list) else [named])
    return [name for name in names if name not in SHIPPED_REWARDS]


def _own_folders(recipe: Recipe, run_dir: Path) -> list[str]:
    """Returns the folders that the run took code from, or none if this user did not train it as it is."""
    try:
        record = json.loads(_record_of(run_dir).read_bytes())
        is_unchanged = record["inside"] == _code_inside(recipe, run_dir, record["folders"])
        return record["folders"] if is_unchanged else []
    except (OSError, RuntimeError, ValueError, KeyError):
        return []


def _code_inside(recipe: Recipe, run_dir: Path, folders: list[str]) -> dict[str, str]:
    """Returns checksums of the code that would come from the run folder itself, where a copy may differ."""
    names = [recipe.model.pretrained_model_name_or_path, recipe.tokenizer.name]
    if recipe.load_trusted:
        names.append(recipe.load_path)
    if recipe.model.trust_remote_code or recipe.tokenizer.kwargs.get("trust_remote_code"):
        names.append(str(run_dir / snapshot.FOLDER))
    for function in (*dict(_functions(recipe)).values(), *_rewards(recipe)):
        package = function.partition(":")[0].partition(".")[0]
        names += [*folders, *(os.path.join(folder, package) for folder in folders)]
    root, paths = run_dir.resolve(), [Path(name).absolute() for name in names if name]
    inside = [x for x in paths if x.exists() and (x.is_relative_to(root) or x.resolve().is_relative_to(root))]
    return {os.path.relpath(path.resolve(), root): _checksum(path) for path in inside}


def _record_of(run_dir: Path) -> Path:
    return _state_folder() / "runs" / f"{_checksum(run_dir / 'recipe.yaml')}.json"


def _record_of_export(folder: Path) -> Path:
    checksums = "".join(map(_checksum, [folder, *sorted(filter(Path.is_dir, folder.rglob("*")))]))
    return _state_folder() / "exports" / f"{hashlib.sha256(checksums.encode()).hexdigest()}.json"


def _state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "liger-lightning")


def _checksum(place: Path) -> str:
    """Returns the SHA-256 of a file, or of a folder's own Python files and the configs that name them."""
    digest = hashlib.sha256()
    for path in sorted([*place.glob("*.py"), *place.glob("*config.json")]) if place.is_dir() else [place]:
        digest.update(path.name.encode())
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()
