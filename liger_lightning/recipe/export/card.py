"""Writes the model card of an export."""

import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import yaml

from ..config.redaction import redact
from ..model.models import auto_class
from ..model.quantisation import is_dequantised
from ..model.spec import ModelSpec
from .export_format import KEPT_ADAPTERS

PATH_KEY = re.compile(r"(.*_)?(path|file|dir|folder)")
LOADS_WITH_BASE = "`peft.AutoPeftModelForCausalLM.from_pretrained` loads this folder."


def write_model_card(folder: Path, spec: ModelSpec, apart: bool, facts: Mapping[str, object]) -> None:
    source = spec.settings.pretrained_model_name_or_path if spec.settings.pretrained else None
    header = {"library_name": "peft" if apart else "transformers", "tags": ["liger-lightning"]}
    if source and not (os.path.isabs(source) or os.path.exists(source)):
        header["base_model"] = source
    facts = {"started from": shown_name(source) if source else "random weights", **_without_paths(facts)}
    lines = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A finetuned {spec.config.model_type} model",
        # In an indented block, names and paths are never markup.
        textwrap.indent(yaml.safe_dump(redact(facts), sort_keys=False, allow_unicode=True), "    ").rstrip(),
        f"Trained with liger-lightning. {_how_to_load(spec, apart)}",
    ]
    if apart:
        lines.append("peft does not read `generation_config.json`, which names the tokens that end a reply.")
    elif spec.settings.peft_config is not None:
        line = f"`{KEPT_ADAPTERS}/` holds the adapters as they were trained, for `peft.PeftModel`."
        if reason := spec.why_base_differs:
            line += f" They name no base, since they fit the model only as the run changed it: {reason}."
        lines.append(line)
    (folder / "README.md").write_text("\n\n".join(lines) + "\n", encoding="utf-8")


def _without_paths(values: Mapping[str, object]) -> dict[str, object]:
    """Leaves out keys that name files. A `peft_config` that was copied from peft's own file has some."""
    return {
        key: _without_paths(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if not (isinstance(value, str) and PATH_KEY.fullmatch(str(key)))
    }


def step_on_card(folder: Path) -> int | None:
    """Returns the step that an export was made at, if its card still says."""
    card = folder / "README.md"
    found = card.is_file() and re.search(rb"^    steps: (\d{1,18}) of", card.read_bytes(), re.MULTILINE)
    return int(found[1]) if found else None


def shown_name(source: str) -> str:
    """Returns a name without its local folders, since a card gets published."""
    return os.path.basename(source) if os.path.isabs(source) else source


def _how_to_load(spec: ModelSpec, apart: bool) -> str:
    loader = f"transformers.{auto_class(spec.config, spec.settings).__name__}"
    dequantised = is_dequantised(spec.config) and not spec.why_base_differs
    if apart and (dequantised or "CausalLM" not in loader):
        option = " and a `quantization_config` with `dequantize=True`" if dequantised else ""
        return (
            f"Load the base that `adapter_config.json` names with `{loader}.from_pretrained`{option}, "
            "then this folder with `peft.PeftModel.from_pretrained`."
        )
    return LOADS_WITH_BASE if apart else f"`{loader}.from_pretrained` loads this folder."
