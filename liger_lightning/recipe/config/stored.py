"""Writes a recipe as a run stores it: resolved, without secrets, and so that it reads back the same."""

import dataclasses
import re
from typing import Any

import yaml

from .redaction import redact
from .schema import Recipe

HEADER = "# Resolved by liger-lightning. Tokens and keys are left out.\n"
# Text that every YAML reader takes for text. omegaconf's would make a number of 1e3, and PyYAML's would not.
_PLAIN = re.compile(r"(?![-+.]?[\d._]+(e[-+]?\d+)?$)[ -~]*", re.IGNORECASE)
# More would take a recipe towards its limit of values. Planning finds them again, from the tokenizer.
_MOST_NEW_TOKENS = 1000


class _Dumper(yaml.SafeDumper):
    def represent_str(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def resolved(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe as plain values, without its secrets and the keys that are not set."""
    values = dataclasses.asdict(recipe, dict_factory=lambda items: {k: v for k, v in items if v is not None})
    return redact(values)


def stored_text(recipe: Recipe) -> str:
    """Returns the content of a run's recipe.yaml."""
    values, new = resolved(recipe), recipe.model.new_tokens
    rows = values["model"].get("peft_config", {}).get("trainable_token_indices")
    if isinstance(rows, dict) and len(new) > _MOST_NEW_TOKENS:
        rows |= {layer: [token for token in tokens if token not in new] for layer, tokens in rows.items()}
    return HEADER + as_yaml(values)


def as_yaml(values: dict[str, Any]) -> str:
    """Returns text that reads back as these values of a recipe."""
    return yaml.dump(_escaped(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _escaped(tree: object) -> object:
    """Keeps omegaconf from reading `${` as a reference, `???` as a missing value, and `\\` as an escape."""
    if isinstance(tree, dict):
        return {key: _escaped(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_escaped(value) for value in tree]
    if not isinstance(tree, str):
        return tree
    return f"\\{tree}" if tree.lstrip("\\") == "???" else re.sub(r"(\\*)\$\{", r"\1\1\\${", tree)
