"""A watch sees in microseconds that a module may no longer be as it was probed."""

import weakref
from collections.abc import Sequence
from itertools import chain, repeat
from operator import contains, itemgetter

from torch import Tensor, nn

from ..._compat.modules import CHILDREN, COLLECTIONS, HOOKS, children_of, is_bookkeeping, parameters_of
from .code import codes_of
from .origin import is_config

# A module that changes at every call would spend its time in probes.
MOST_CHANGES_IN_A_ROW = 8


def _copied(value: object) -> object:
    """Returns what equals `value` for as long as that is unchanged. It keeps no module alive."""
    if isinstance(value, nn.Module):
        return weakref.proxy(value)
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_copied, value))
    return set(value) if type(value) is set else value


class Watch:
    """It follows the settings of `root` and of the modules `below`, and only the code of the `others`.

    It does not keep `root` alive.
    """

    def __init__(self, root: nn.Module, below: Sequence[nn.Module], others: Sequence[nn.Module] = ()) -> None:
        called = [x for x in others if type(x) not in COLLECTIONS]
        self.modules, self.getters, configs = [*below, *called], [], {}
        for module in (root, *below):
            state = vars(module)
            names = [name for name in state if not (is_bookkeeping(name) or isinstance(state[name], Tensor))]
            if "forward" in state and module is not root:
                names.append("forward")
            self.getters.append(itemgetter(CHILDREN, *HOOKS, *names))
            pending = [state[name] for name in names]
            while pending:
                if is_config(config := pending.pop()) and id(config) not in configs:
                    configs[id(config)] = vars(config)
                    pending += vars(config).values()
        self.states, self.other_states = list(map(vars, below)), list(map(vars, called))
        self.configs = list(configs.values())
        parents = [x for x in others if children_of(x) or isinstance(x, nn.ModuleDict)]
        self.other_children = [children_of(x).values() for x in parents]
        # A linear layer that gains a bias lets padding through.
        self.unbiased = [own for own in map(parameters_of, others) if own.get("bias", 0) is None]
        self.outline = self._outline(root)
        self.expected = [tuple(map(_copied, own)) for own in self._settings(root)], _copied(self.configs)
        codes = {id(code): code for _, code in codes_of([root, *below, *others])}.values()
        self.bindings = list({(x[0], x[1]): x for code in codes for x in code.bindings}.values())

    def _outline(self, root: nn.Module) -> list[object]:
        return [
            type(root),
            len(vars(root)),
            *map(type, self.modules),
            *map(len, self.states),
            *map(contains, self.other_states, repeat("forward")),
            *chain.from_iterable(self.other_children),
            *[own.get("bias") is None for own in self.unbiased],
        ]

    def _settings(self, root: nn.Module) -> list[tuple[object, ...]]:
        return [get(state) for get, state in zip(self.getters, (vars(root), *self.states), strict=True)]

    def holds(self, root: nn.Module) -> bool:
        for get, name, value in self.bindings:
            if get(name) is not value:
                return False
        try:
            return (
                self._outline(root) == self.outline and (self._settings(root), self.configs) == self.expected
            )
        # An attribute or a child is gone, or a setting has become an array.
        except (KeyError, ReferenceError, RuntimeError, ValueError):
            return False
