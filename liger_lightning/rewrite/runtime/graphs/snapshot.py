"""A snapshot holds all of the layers' state that a capture has built in, and checks that it is the same."""

from collections.abc import Collection
from itertools import chain, compress
from operator import attrgetter
from typing import cast

from torch import Tensor, nn

from ...._compat.modules import BUFFERS, CHILDREN, PARAMETERS, is_bookkeeping
from ...probing.code import codes_of

_kind_of = attrgetter("requires_grad", "dtype", "shape")


class Snapshot:
    """Values of weights are not part of it, since a graph reads those from where they lie.

    It looks tensors up anew each time, so one that has been replaced is freed.
    """

    def __init__(self, layers: nn.Module) -> None:
        self.modules = list(layers.modules())
        self.kinds = list(map(type, self.modules))
        self.codes = list({id(code): code for _, code in codes_of(self.modules)}.values())
        # These are live views. Those with tensors are apart, since `==` cannot compare tensors.
        self.settings: list[Collection[object]] = []
        self.holders: list[Collection[object]] = []
        for module in self.modules:
            self._add(state := vars(module))
            for name, value in state.items():
                if name in (CHILDREN, PARAMETERS, BUFFERS) or not is_bookkeeping(name):
                    self._add_contents(value)
        self.expected_settings = list(chain.from_iterable(self.settings))
        self.is_tensor = [isinstance(x, Tensor) for x in chain.from_iterable(self.holders)]
        # These stay alive, so that no other object gets their ids.
        self.beside_tensors = [x for x in chain.from_iterable(self.holders) if not isinstance(x, Tensor)]
        self.expected_held = self._held()
        self.addresses = self._addresses()

    def _add(self, container: Collection[object]) -> Collection[object]:
        values = container.values() if isinstance(container, dict) else container
        (self.holders if any(isinstance(x, Tensor) for x in values) else self.settings).append(values)
        return values

    def _add_contents(self, value: object, below_a_tensor: bool = False) -> None:
        """Follows what `value` contains. A quantised weight's scales are in objects that hang on it."""
        if isinstance(value, Tensor):
            if type(value) not in (Tensor, nn.Parameter):
                self._add_contents(vars(value), True)
        elif isinstance(value, dict | list | set | tuple):
            for item in self._add(value):
                self._add_contents(item, below_a_tensor)
        elif below_a_tensor and hasattr(value, "absmax"):
            self._add_contents(vars(value), True)

    def tensors(self) -> list[Tensor]:
        """Returns what is now in the places that held tensors."""
        return cast("list[Tensor]", list(compress(chain.from_iterable(self.holders), self.is_tensor)))

    def _held(self) -> list[object]:
        tensors = self.tensors()
        everything = map(id, chain.from_iterable(self.holders))
        return [*everything, *map(_kind_of, tensors), *map(Tensor.stride, tensors)]

    def _addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self.tensors()))

    def has_moved(self) -> bool:
        try:
            return self._addresses() != self.addresses
        except TypeError:  # A tensor has given way to something else.
            return True

    def holds(self) -> bool:
        try:
            return (
                not self.has_moved()
                and self._held() == self.expected_held
                and list(chain.from_iterable(self.settings)) == self.expected_settings
                and list(map(type, self.modules)) == self.kinds
                and all(code.holds() for code in self.codes)
            )
        except (RuntimeError, ValueError):  # A setting has become an array.
            return False
