"""Turns a YAML file and `key=value` overrides into plain values, with variables and anchors resolved."""

import functools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import RecipeError, first_line, unknown_key
from .parse import Notices
from .redaction import remember_secrets
from .references import expand, limited_references
from .spelling import respelled, verbatim

MAX_RECIPE_BYTES = 1 << 20
MAX_RECIPE_VALUES = 10_000
_REFERENCE = re.compile(r"\$\{\s*([\w.-]+)")
_ENVIRONMENT_REFERENCE = re.compile(r"oc\.env:\s*(\w+)")
# Older llm-foundry recipes define these at the top level, whether or not they use them.
_OLD_VARIABLES = {"global_seed", "data_local", "data_remote", "model_name", "tokenizer_name"}


def read_document(text: str, overrides: Sequence[str], keys: Collection[str], notices: Notices) -> dict:
    """Returns the recipe's values.

    Top-level names that are not in `keys` but serve as variables are left out.
    """
    try:
        if not isinstance(_limited_yaml(text), yaml.MappingNode):
            raise RecipeError("holds no `key: value` lines. Start from yamls/quickstart.yaml.")
        _remember_secret_environment([text, *overrides])
        with limited_references(text, *overrides):
            values, helpers = _resolved(OmegaConf.create(text), overrides, keys, notices, as_written=False)
        with limited_references():
            written = OmegaConf.create(verbatim(text))
            spelled, _ = _resolved(written, overrides, keys, Notices(), as_written=True)
        helpers |= _anchored_keys(text)
    except yaml.MarkedYAMLError as error:
        raise RecipeError(_yaml_problem(error, text)) from None
    except OmegaConfBaseException as error:
        problem = "it refers to itself" if "Recursive" in str(error) else first_line(error)
        raise RecipeError(f"`{error.full_key}`: {problem}. Define it, or give a value.") from None
    except yaml.YAMLError as error:
        raise RecipeError(f"{first_line(error)}. Save the recipe as plain text.") from None
    except RecursionError:
        raise RecipeError("a value contains itself, or is nested too deeply. Write it out.") from None
    remember_secrets(spelled)  # There, a password of digits is text.
    values = respelled(values, spelled, notices)
    return {key: value for key, value in values.items() if key in keys or key not in helpers}


def _yaml_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    """Returns a message for a YAML error. The parser's own quotes the line, which may hold a token."""
    if not error.problem_mark:
        return f"{error.problem}. Mend the YAML there."
    seen = error.problem_mark.line + 1
    for number, line in enumerate(text.splitlines(), 1):
        # The parser notices one of these a line or two later.
        if seen - 2 <= number <= seen and re.match(r" *([\w-]+:)?\xa0", line):
            return f"line {number} has a no-break space. Type a plain one there."
    return f"line {seen}: {error.problem}. Mend the YAML there."


def _resolved(
    config: Any, overrides: Sequence[str], keys: Collection[str], notices: Notices, as_written: bool
) -> tuple[dict, set[str]]:
    """Returns the values, and the top-level names that serve as variables."""
    referenced = _referenced(config)
    for override in overrides:
        _override(config, override, as_written)
    helpers = _share_variables(config, referenced | _referenced(config), keys, notices)
    return expand(config), helpers


def _remember_secret_environment(texts: Sequence[str]) -> None:
    """Notes the values of references such as `${oc.env:HF_TOKEN}`, which are secrets under any key."""
    names = {name for text in texts for name in _ENVIRONMENT_REFERENCE.findall(text)}
    remember_secrets({name: os.environ.get(name) for name in names}, ("environment",))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot be read ({error.strerror}). Give the path of a YAML recipe.") from None
    if len(raw) > MAX_RECIPE_BYTES:
        raise RecipeError("is over 1 MiB, the limit for a recipe. Keep data in files of its own.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"line {line} is not UTF-8. Save the recipe as UTF-8.") from None


def _limited_yaml(text: str) -> yaml.Node | None:
    """Returns the YAML's root, once it is known that its aliases do not multiply past the limit."""

    @functools.cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(value) for _, value in node.value)
        return 1 + sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else 1

    root = yaml.compose(text, yaml.SafeLoader)
    if size(root) > MAX_RECIPE_VALUES:
        raise RecipeError(f"holds over {MAX_RECIPE_VALUES:,} values, the limit. Keep data in its own files.")
    return root


def _override(config: DictConfig, override: str, as_written: bool) -> None:
    key, equals, value = override.partition("=")
    if not equals or not key or key.startswith("-"):
        raise RecipeError(f"the override `{key}` is not key=value. Write it like optimizer.lr=1e-5.")
    parent, _, name = key.rpartition(".")
    if parent == "variables" and name not in (config.get("variables") or {}):
        known = [*(config.get("variables") or {}), *_referenced(config)]
        if name not in known:
            raise unknown_key(key, known)
    holder = OmegaConf.select(config, parent) if parent else config
    if (
        value == "null"
        and isinstance(holder, DictConfig)
        and name in holder
        and not _is_variable(config, key)
    ):
        del holder[name]
        return
    try:
        _limited_yaml(value)
        if as_written:
            OmegaConf.update(config, key, verbatim(value))
        else:
            config.merge_with_dotlist([override])
    except (yaml.YAMLError, ValueError, TypeError, IndexError):
        raise RecipeError(
            f"the override of `{key}` does not fit there. Check the key; quote the value."
        ) from None


def _is_variable(config: DictConfig, key: str) -> bool:
    return key.removeprefix("variables.") in _referenced(config)


def _strings(tree: object) -> Iterator[str]:
    if isinstance(tree, dict | list):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from _strings(value)
    elif isinstance(tree, str):
        yield tree


def _referenced(config: DictConfig) -> set[str]:
    names = (name for text in _strings(OmegaConf.to_container(config)) for name in _REFERENCE.findall(text))
    return {name.removeprefix("variables.").split(".")[0] for name in names}


def _share_variables(
    config: DictConfig, referenced: set[str], keys: Collection[str], notices: Notices
) -> set[str]:
    """Lets `${name}` find `variables.name`, as half-converted recipes expect. Returns the variables' keys."""
    variables = config.get("variables") or {}
    if not isinstance(variables, DictConfig | dict):
        raise RecipeError("`variables` is not a mapping. Write it as `name: value` lines.")
    for name in map(str, variables):
        if name in config.keys():  # noqa: SIM118 (`in config` would resolve the value)
            continue
        if name in referenced and name not in keys:
            config[name] = f"${{variables.{name}}}"
        elif name not in referenced:
            notices.add(f"variables.{name}", "no effect: nothing refers to it")
    for name in sorted(_OLD_VARIABLES.intersection(map(str, config)) - referenced):
        notices.add(name, "no effect: nothing refers to it")
    return referenced | _OLD_VARIABLES | {"variables"}


def _anchored_keys(text: str) -> set[str]:
    """Returns the top-level keys that exist to carry an anchor."""
    anchored, depth, previous = set(), 0, None
    for event in yaml.parse(text, yaml.SafeLoader):
        is_anchor = getattr(event, "anchor", None) and not isinstance(event, yaml.AliasEvent)
        if depth == 1 and is_anchor and isinstance(previous, yaml.ScalarEvent):
            anchored.add(previous.value)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        previous = event
    return anchored
