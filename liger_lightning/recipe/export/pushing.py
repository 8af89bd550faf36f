"""Uploads an export to the Hugging Face Hub, without this machine's paths or any secret."""

import json
import os
import re
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import HFValidationError, validate_repo_id

from ..config.redaction import KeyPath, is_secret, scrub
from ..data.notes import printable
from ..errors import RecipeError
from ..storage.ownership import MANIFEST, is_export, listed_files, own_files
from .card import LOADS_WITH_BASE, PATH_KEY
from .export_format import KEPT_ADAPTERS

# If an earlier upload's files of these names stayed, they could load in place of the new ones.
_LOADED = re.compile(
    r"((base|adapters|medusa)/)?(chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja"
    r"|(adapter_|generation_|tokenizer_|processor_|(video_)?preprocessor_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map)\.json|tokenizer\.model|merges\.txt"
    r"|(adapter_model|model(-\d+-of-\d+)?|medusa_lm_head)\.safetensors(\.index\.json)?)"
)
_NO_BASE = (
    "The adapters name no base, since theirs was a local folder. Load {base} with transformers, "
    "and then the adapters with `peft.PeftModel.from_pretrained`.\n"
)


def check_repository(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise RecipeError(
            f"--push {printable(name)} is no repository's name. Write it as USER/NAME."
        ) from None


def push(folder: Path, repository: str, is_public: bool) -> str:
    """Uploads the export in one commit, and returns the lines to print."""
    folder = folder.resolve()
    if folder.name == KEPT_ADAPTERS and is_export(folder.parent) and not is_export(folder):
        raise RecipeError(
            f"these adapters are part of {folder.parent}, and go up with it. To upload them alone, name the "
            "run's folder and add callbacks.hf_checkpointer.adapters=apart"
        )
    if not is_export(folder):
        raise RecipeError(f"{folder} is no run's export. Upload it with `hf upload`.")
    # Exports from before there were manifests are known by their files' names.
    files = listed_files(folder) or {x.relative_to(folder).as_posix(): x for x in own_files(folder)}
    contents = _public_contents(files)
    api = HfApi()
    try:
        address = api.create_repo(repository, private=not is_public, exist_ok=True)
        found = api.model_info(address.repo_id)
        if not (found.private or is_public):
            raise RecipeError(
                f"{address.repo_id} exists and is public, so nothing was uploaded. "
                "Add --public, or name another repository."
            )
        present = sorted(file.rfilename for file in found.siblings or ())
        stale = [name for name in present if _LOADED.fullmatch(name) and name not in contents]
        api.create_commit(
            address.repo_id,
            [*map(CommitOperationDelete, stale), *map(CommitOperationAdd, contents, contents.values())],
            commit_message="Upload a model trained with liger-lightning",
        )
    except RecipeError:
        raise
    except Exception as error:  # The client's errors have no common class.
        problem = " ".join(str(error).split())[:400]
        raise RecipeError(
            f"the upload to {repository} failed ({problem}). Check the network, and that `hf auth login` "
            f"has a token that may write there. The export is in {folder}."
        ) from None
    lines = [f"Uploaded {folder} to {address}, which is {'private' if found.private else 'public'}"]
    if is_public and found.private:
        lines.append("  It existed, and stays as it was. Its settings page can make it public")
    if stale:
        lines.append(f"  Removed from it, as an earlier model's: {', '.join(stale)}")
    others = {x.relative_to(folder).as_posix() for x in folder.rglob("*") if not x.is_dir()}
    if left := sorted(others - contents.keys() - {MANIFEST}):
        lines.append(f"  Not uploaded, since the export did not write them: {', '.join(left)}")
    return "\n".join(map(printable, lines))


def _public_contents(files: dict[str, Path]) -> dict[str, Path | bytes]:
    """Returns each file by its name, or what is uploaded in its place."""
    contents: dict[str, Path | bytes] = dict(files)
    lacks_base = False
    for name in filter(lambda name: name.endswith("config.json"), files):
        try:
            stored = dict(json.loads(files[name].read_bytes()))
        except (ValueError, TypeError):
            raise RecipeError(f"{files[name]} is not a JSON object. Mend it, or export again.") from None
        if (public := _public(stored, ("tokenizer",))) != stored:
            contents[name] = (json.dumps(public, indent=2) + "\n").encode()
            lacks_base |= "base_model_name_or_path" in stored.keys() - public
    if card := files.get("README.md"):
        text = scrub(card.read_text(encoding="utf-8", errors="replace"))
        if lacks_base:
            has_own = any(name.startswith("base/") for name in files)
            text = text.replace(f" {LOADS_WITH_BASE}", "")
            text += "\n" + _NO_BASE.format(base="the model in `base/`" if has_own else "that model")
        contents["README.md"] = text.encode()
    return contents


def _public(values: dict[str, object], path: KeyPath) -> dict[str, object]:
    """Returns a config without its secrets and local paths, at any depth."""

    def is_private(key: str, value: object) -> bool:
        if not isinstance(value, str):
            return False
        return is_secret((*path, key), value) or bool(PATH_KEY.fullmatch(key) and os.path.isabs(value))

    return {
        key: _public(value, (*path, key)) if isinstance(value, dict) else value
        for key, value in values.items()
        if not is_private(key, value)
    }
