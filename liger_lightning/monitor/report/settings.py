"""Reads the settings of runs, and finds those in which they differ."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

NOT_SET = "not set"
_MOST_BYTES = 4 << 20
_NAMES_OF_THE_RUN = ("run_name", "run_dir")


def flattened(tree: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Returns each value under the dotted key that an override would give it."""
    values: dict[str, object] = {}
    for key, value in tree.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, Mapping) and value:
            values |= flattened(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values


def read_settings(path: Path) -> dict[str, str] | None:
    """Returns a stored recipe's values as they are spelled, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        # A run stores no alias, and a few of them can stand for billions of values.
        if len(content) > _MOST_BYTES or any(isinstance(x, yaml.AliasEvent) for x in yaml.parse(content)):
            return None
        tree = yaml.load(content, yaml.BaseLoader)
        return {key: _spelled(x) for key, x in flattened(tree).items()} if isinstance(tree, dict) else None
    except (OSError, yaml.YAMLError, RecursionError):
        return None


def _spelled(value: object) -> str:
    return f"[{', '.join(map(_spelled, value))}]" if isinstance(value, list) else str(value)


def differences(runs: Sequence[dict[str, str] | None]) -> list[list[str]]:
    """Returns rows of a key and each run's value, for the keys on which runs with known settings differ."""
    known = [settings for settings in runs if settings is not None]
    keys = dict.fromkeys(key for settings in known for key in settings if key not in _NAMES_OF_THE_RUN)
    return [
        [key, *("unknown" if settings is None else settings.get(key, NOT_SET) for settings in runs)]
        for key in keys
        if len({settings.get(key) for settings in known}) > 1
    ]
