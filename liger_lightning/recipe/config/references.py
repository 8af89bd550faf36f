"""Resolves a recipe's `${...}` references within a limit. They are counted as omegaconf follows them, so
every kind counts: nested names, indices, resolvers, and references to whole lists and mappings."""

import contextlib
import re
from collections.abc import Iterator

from omegaconf import DictConfig, ListConfig
from omegaconf.grammar_visitor import GrammarVisitor

from ..errors import RecipeError

MAX_EXPANDED_CHARACTERS = 2 << 20
# What following a reference and copying a value cost, in characters copied.
_REFERENCE_COST, _VALUE_COST = 512, 32
_OPENING = re.compile(r"(?<!\\)\$\{")


class _OverLimit(BaseException):
    """Ends the expansion. It is no `Exception`, since omegaconf and its resolvers catch those."""


class _Budget:
    def __init__(self) -> None:
        self._left = MAX_EXPANDED_CHARACTERS

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise _OverLimit


@contextlib.contextmanager
def limited_references(*texts: str) -> Iterator[None]:
    """Refuses references that expand too far while this is open. `texts` are the YAML that holds them."""
    budget, follow = _Budget(), GrammarVisitor.visitInterpolation

    def counted(visitor: GrammarVisitor, context: object) -> object:
        budget.spend(_REFERENCE_COST)
        value = follow(visitor, context)  # type: ignore[arg-type]
        budget.spend(len(str(value)))
        return value

    GrammarVisitor.visitInterpolation = counted  # type: ignore[method-assign, assignment]
    try:
        # omegaconf parses a whole value before it follows the first reference in it.
        _Budget().spend(_REFERENCE_COST * sum(len(_OPENING.findall(text)) for text in texts))
        yield
    except _OverLimit:
        raise RecipeError(
            "its `${...}` references expand past the limit of 2 MiB. Write the values out."
        ) from None
    finally:
        GrammarVisitor.visitInterpolation = follow  # type: ignore[method-assign]


def expand(config: DictConfig) -> dict:
    """Returns the config as plain values, with its references resolved.

    Call it within `limited_references`.
    """
    budget = _Budget()

    def plain(node: object) -> object:
        budget.spend(_VALUE_COST + (len(node) if isinstance(node, str) else 0))
        if isinstance(node, DictConfig | dict):
            return {key: plain(node[key]) for key in node}
        if isinstance(node, ListConfig | list):
            return [plain(node[index]) for index in range(len(node))]
        return str.__str__(node) if isinstance(node, str) else node

    return {key: plain(config[key]) for key in config}
