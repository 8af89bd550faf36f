"""Holds a recipe as it is being chosen, with the reason for each choice, and writes it with comments."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..config.load import load_values, merged_values
from ..config.parse import Notices
from ..config.redaction import redact
from ..config.schema import Recipe
from ..config.stored import as_yaml
from ..data.notes import printable
from ..model.adapter_start import settle_adapters
from ..plan import Plan, make_plan
from ..ranks import Ranks

_WIDTH = 110


class Draft:
    """Collects choices by their dotted keys. What the user typed as `key=value` wins over them."""

    def __init__(self, overrides: Sequence[str], ranks: Ranks) -> None:
        self.overrides, self.ranks = overrides, ranks
        self._choices: dict[str, tuple[object, str]] = {}

    def choose(self, key: str, value: object, reason: str = "") -> None:
        """Sets a key. None removes it."""
        self._choices[key] = value, reason

    def _values(self) -> dict[str, object]:
        values: dict = {}
        for key, (value, _) in self._choices.items():
            if value is not None:
                *sections, name = key.split(".")
                holder = values
                for section in sections:
                    holder = holder.setdefault(section, {})
                holder[name] = value
        return values

    def recipe(self, notices: Notices | None = None) -> Recipe:
        recipe = load_values(self._values(), self.overrides, notices or Notices())
        settle_adapters(recipe, notices or Notices())
        return recipe

    def plan(self) -> Plan:
        return make_plan(self.recipe(), Path.cwd(), self.ranks, Notices())

    def reasons(self) -> dict[str, str]:
        """Returns the reason for each choice that has one, and that the user has left alone."""
        typed = tuple(f"{override.partition('=')[0]}." for override in self.overrides)
        return {
            key: printable(reason)
            for key, (_, reason) in self._choices.items()
            if reason and not f"{key}.".startswith(typed)
        }

    def text(self) -> str:
        values = redact(merged_values(self._values(), self.overrides))
        order = {field.name: place for place, field in enumerate(dataclasses.fields(Recipe))}
        ordered = dict(sorted(values.items(), key=lambda item: order.get(item[0], len(order))))
        return "".join(_lines(ordered, self.reasons(), ""))


def _lines(values: dict[str, object], reasons: dict[str, str], path: str) -> Iterator[str]:
    indent = "  " * path.count(".")
    for name, value in values.items():
        for line in textwrap.wrap(reasons.get(f"{path}{name}", ""), _WIDTH - len(indent) - 2):
            yield f"{indent}# {line}\n"
        if isinstance(value, dict) and any(key.startswith(f"{path}{name}.") for key in reasons):
            yield f"{indent}{name}:\n"
            yield from _lines(value, reasons, f"{path}{name}.")
        else:
            yield textwrap.indent(as_yaml({name: value}), indent)
