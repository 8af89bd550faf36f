"""All of the layers' state that a capture has built in, and a quick check that it is the same."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ...._compat.modules import BUFFERS, CHILDREN, PARAMETERS, is_bookkeeping
from ...probing.code import class_of, code_of

_place = attrgetter("requires_grad", "dtype", "shape")


class Snapshot:
    """Values of weights are not part of it: a graph reads those from where they lie."""

    def __init__(self, layers: nn.Module) -> None:
        self.modules = list(layers.modules())
        self.kinds = list(map(type, self.modules))
        self.codes = [code_of(kind) for kind in set(map(class_of, self.modules))]
        # Live views. Tensors are kept apart, since they cannot be compared with `==`.
        self.settings: list[Any] = []
        self.holders: list[Any] = []
        self.tensors: list[Tensor] = []
        for module in self.modules:
            state = vars(module)
            self._add(state)
            for name, value in state.items():
                if name in (CHILDREN, PARAMETERS, BUFFERS) or not is_bookkeeping(name):
                    self._add_contents(value)
        self.expected_settings = list(chain.from_iterable(self.settings))
        self.expected_held = list(chain.from_iterable(self.holders))
        self.addresses, self.places = self._addresses(), list(map(_place, self.tensors))

    def _add(self, container: Any) -> Any:
        values = container.values() if isinstance(container, dict) else container
        (self.holders if any(isinstance(x, Tensor) for x in values) else self.settings).append(values)
        return values

    def _add_contents(self, value: Any, below_a_tensor: bool = False) -> None:
        """A quantised weight's scales are in objects that hang on it."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if type(value) not in (Tensor, nn.Parameter):
                self._add_contents(vars(value), True)
        elif isinstance(value, dict | list | set | tuple):
            for item in self._add(value):
                self._add_contents(item, below_a_tensor)
        elif below_a_tensor and hasattr(value, "absmax"):
            self._add_contents(vars(value), True)

    def _addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.tensors))

    def has_moved(self) -> bool:
        return self._addresses() != self.addresses

    def holds(self) -> bool:
        held = list(chain.from_iterable(self.holders))
        try:
            return (
                len(held) == len(self.expected_held)
                and all(map(is_, held, self.expected_held))
                and list(chain.from_iterable(self.settings)) == self.expected_settings
                and not self.has_moved()
                and list(map(_place, self.tensors)) == self.places
                and list(map(type, self.modules)) == self.kinds
                and all(code.holds() for code in self.codes)
            )
        except (RuntimeError, ValueError):  # A setting has become an array.
            return False
