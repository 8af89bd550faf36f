"""A snapshot holds all of the layers' state that a capture has built in, and checks that it is the same."""

from collections.abc import Callable, Collection
from itertools import chain, compress
from operator import attrgetter, getitem, itemgetter
from typing import Any

from torch import Tensor, nn

from ...._compat.modules import (
    BUFFERS,
    CALL_OVERRIDES,
    CHILDREN,
    COLLECTIONS,
    HOOKS,
    PARAMETERS,
    WITHOUT_SETTINGS,
    is_bookkeeping,
)
from ...probing.code import codes_of

_OF_A_TENSOR: list[Callable[[Tensor], object]] = [Tensor.data_ptr, Tensor.stride]
_OF_A_TENSOR += map(attrgetter, ("requires_grad", "dtype", "shape"))
_tables_of = itemgetter(PARAMETERS, *HOOKS)


class Snapshot:
    """Values of weights are not part of it, since a graph reads those from where they lie.

    It looks tensors up anew each time, so one that has been replaced is freed. Its check runs in every step,
    and waits for memory at each object that it touches. So it leaves out what no call can read.
    """

    def __init__(self, layers: nn.Module) -> None:
        self.modules = list(layers.modules())
        self.ids = frozenset(map(id, self.modules))
        self.called = [module for module in self.modules if type(module) not in COLLECTIONS]
        self.kinds = list(map(type, self.called))
        self.codes = list({id(code): code for _, code in codes_of(self.modules)}.values())
        # These are live views. Those with tensors are apart, since `==` cannot compare tensors.
        self.settings: list[Collection[object]] = []
        self.holders: list[Collection[object]] = []
        self.empty: list[Collection[object]] = []
        self.tensor_homes: list[Any] = []
        self.tensor_keys: list[object] = []
        self.plain: list[dict[str, object]] = []
        for module in self.modules:
            if _is_plain(module):
                self.plain.append(vars(module))
                self._add_contents(vars(module)[PARAMETERS])
                continue
            # Any `del` gives a ModuleList a new table of children, even if it removes none.
            if type(module) not in COLLECTIONS or type(module) is nn.ModuleList:
                self._add(vars(module))
            for name, value in vars(module).items():
                if name in (CHILDREN, PARAMETERS, BUFFERS) or not is_bookkeeping(name):
                    self._add_contents(value)
        self.expected_plain = self._plain()
        self.expected_settings = list(chain.from_iterable(self.settings))
        self.numbers = [place for place, x in enumerate(self.expected_settings) if type(x) in (int, float)]
        self.number_kinds = self._number_kinds(self.expected_settings)
        # These stay alive, so that no other object gets their ids.
        self.beside_tensors = [x for x in chain.from_iterable(self.holders) if not isinstance(x, Tensor)]
        self.expected_held = self._held()
        self.addresses = list(map(Tensor.data_ptr, self.tensors()))
        self._is_frozen_matrix = [x.ndim == 2 and not x.requires_grad for x in self.tensors()]

    def _add(self, container: Collection[object]) -> Collection[object]:
        values = container.values() if isinstance(container, dict) else container
        places = container.items() if isinstance(container, dict) else enumerate(container)
        if keys := [key for key, x in places if isinstance(x, Tensor)]:
            self.holders.append(values)
            self.tensor_homes += [list(values) if isinstance(container, set) else container] * len(keys)
            self.tensor_keys += keys
        elif values:
            self.settings.append(values)
        else:
            self.empty.append(container)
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
        return list(map(getitem, self.tensor_homes, self.tensor_keys))

    def frozen_matrices(self) -> list[Tensor]:
        return list(compress(self.tensors(), self._is_frozen_matrix))

    def _held(self) -> list[object]:
        tensors = self.tensors()
        everything = map(id, chain.from_iterable(self.holders))
        return [*everything, *chain.from_iterable(map(read, tensors) for read in _OF_A_TENSOR)]

    def _plain(self) -> list[object]:
        return [*map(len, self.plain), *map(_tables_of, self.plain)]

    def _number_kinds(self, settings: list[object]) -> list[type]:
        """A tensor that has taken a number's place may equal it, and yet need a gradient."""
        return list(map(type, map(settings.__getitem__, self.numbers)))

    def has_moved(self) -> bool:
        try:
            return list(map(Tensor.data_ptr, self.tensors())) != self.addresses
        except (LookupError, TypeError):  # A tensor is gone, or has given way to something else.
            return True

    def holds(self) -> bool:
        try:
            return (
                not any(self.empty)
                and self._held() == self.expected_held
                and self._plain() == self.expected_plain
                and (settings := list(chain.from_iterable(self.settings))) == self.expected_settings
                and self._number_kinds(settings) == self.number_kinds
                and list(map(type, self.called)) == self.kinds
                and all(code.holds() for code in self.codes)
            )
        # An entry is gone, a tensor has given way to something else, or a setting has become an array.
        except (LookupError, RuntimeError, TypeError, ValueError):
            return False


def _is_plain(module: nn.Module) -> bool:
    """Returns whether only its parameters, its hooks or a new attribute can change what it does."""
    state = vars(module)
    has_more = state[BUFFERS] or any(
        isinstance(x, Tensor) or name in CALL_OVERRIDES for name, x in state.items()
    )
    return type(module) in WITHOUT_SETTINGS and not has_more
