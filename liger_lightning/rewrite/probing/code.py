"""This module finds what a forward reaches, and whether that is unchanged, is foreign, or holds state."""

import dis
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import cast

import torch
from torch import Tensor, nn

from ..._compat.modules import is_bookkeeping
from ..._compat.transformers import REGISTRY_KEYS, registry_tables
from ..core.declined import Declined
from ..core.patch import foreign_patch
from .origin import STATEFUL_BUILTINS, is_config, is_constant, is_followed, is_foreign_name, is_stateful_name

# A library's code is followed through this many calls. Foreign code is followed to its end.
_DEPTH = 4
# Code that names one of these may do something else in a mode that no probe runs in.
_MODES = {"autocast", "is_autocast_enabled", "is_grad_enabled", "is_inference_mode_enabled", "requires_grad"}
_MODES |= {"no_grad", "enable_grad", "set_grad_enabled"}
_ENTRIES = ("__call__", "__getattr__", "__getattribute__")
# A binding holds while `get(name) is value`.
Binding = tuple[Callable[[str], object], str, object]
_Namespace = Mapping[str, object]


def class_of(module: nn.Module) -> type[nn.Module]:
    """Returns the module's class, past the subclass that FSDP2 gives it."""
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed"))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@lru_cache(maxsize=1024)
def _operands(code: CodeType, *operations: str) -> frozenset[str]:
    """Returns the names on which a function, or one inside it, does any of these operations."""
    instructions = (x for inner in _with_inner(code) for x in dis.get_instructions(inner))
    return frozenset(x.argval for x in instructions if x.opname in operations and isinstance(x.argval, str))


def _function_of(value: object) -> object:
    """Returns what runs when `value` is called, or is read as a class's attribute."""
    value = value.fget if type(value) is property else value
    value = value.func if isinstance(value, partial) else value
    value = (
        getattr(value, "__func__", value)
        if isinstance(value, MethodType | staticmethod | classmethod)
        else value
    )
    if callable(value) and not isinstance(value, FunctionType | type):
        return getattr(type(value), "forward" if isinstance(value, nn.Module) else "__call__", None)
    return value


def _is_foreign_function(value: object) -> bool:
    return type(value) is FunctionType and is_foreign_name(value.__globals__.get("__name__"))


def _has_foreign_part(value: object) -> bool:
    if type(value) in (list, tuple, set, dict):
        return any(map(_has_foreign_part, _items(value)))
    if is_config(value) or isinstance(value, Enum):
        return False
    return is_foreign_name(type(value).__module__) or (
        callable(value) and _is_foreign_function(_function_of(value))
    )


def _items(container: object) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else cast("Iterable[object]", container)


class Code:
    """It holds all that some functions reach. One object stands for a class until a binding changes.

    Attributes:
        names: Every attribute and global that the code reads.
        is_foreign: Some of it is not a library's.
        state: The first thing that the foreign code reads or writes, and that may change unseen.
    """

    def __init__(self, kind: type | None = None, method: str = "forward") -> None:
        self.names: set[str] = set()
        self.is_foreign = False
        self.state: str | None = None
        self._classes = [cls for cls in kind.__mro__ if cls not in (nn.Module, object)] if kind else []
        self._spaces = [vars(cls) for cls in self._classes]
        self._bindings: dict[tuple[int, str], Binding] = {}
        self._followed: set[FunctionType] = set()
        # Foreign code may look any of its names up in any of these. The flag says if the owner is foreign.
        self._namespaces: dict[int, tuple[_Namespace, bool]] = {
            id(cls): (space, is_foreign_name(cls.__module__))
            for cls, space in zip(self._classes, self._spaces, strict=True)
        }
        self._read_names: set[str] = set()
        self._written_names: set[str] = set()
        self._looked_up: set[tuple[int, str]] = set()
        for space in self._spaces:
            for name in (method, *_ENTRIES):
                self._reach(self._bind(space, name), 0)
        self._look_names_up()

    @classmethod
    def of_function(cls, function: object) -> "Code":
        code = cls()
        code._reach(function, 1)
        code._look_names_up()
        return code

    @classmethod
    def of_attributes(cls, module: nn.Module, of_its_class: "Code") -> "Code | None":
        """Returns what the instance's own attributes reach, or None if nothing foreign has a part in it."""
        held = {n: x for n, x in vars(module).items() if n in of_its_class.names and not is_bookkeeping(n)}
        foreign = {name: x for name, x in held.items() if of_its_class.is_foreign or _has_foreign_part(x)}
        if not foreign:
            return None
        code = cls()
        code.is_foreign, code._read_names = True, set(of_its_class._read_names)
        for name, value in foreign.items():
            is_its_own_method = isinstance(value, MethodType) and value.__self__ is module
            code._read_setting(_function_of(value) if is_its_own_method else value, name)
        code._look_names_up()
        return code

    @property
    def bindings(self) -> Iterable[Binding]:
        return self._bindings.values()

    def require_one_mode(self) -> None:
        """Declines foreign code that reads or sets autocast or the gradient mode."""
        for name in sorted(self._read_names & _MODES):
            raise Declined(f"it uses `{name}`, so it may act otherwise in another mode")

    def holds(self) -> bool:
        return all(get(name) is value for get, name, value in self.bindings)

    def _bind(self, space: _Namespace, name: str) -> object:
        value = space.get(name)
        self._bindings[id(space), name] = space.get, name, value
        return value

    def _reach(self, value: object, depth: int) -> None:
        """Follows a value that a library's code reads."""
        if _is_foreign_function(function := _function_of(value)):
            self._read(value, getattr(function, "__name__", ""))
        elif depth <= _DEPTH:
            for table in registry_tables(value):
                for key in REGISTRY_KEYS:
                    self._reach(self._bind(table, key), depth)
            if type(function) is FunctionType and function not in self._followed:
                self._follow_library(function, depth)

    def _follow_library(self, function: FunctionType, depth: int) -> None:
        self._followed.add(function)
        space = function.__globals__
        names = {x for code in _with_inner(function.__code__) for x in code.co_names}
        objects = [space[name] for name in names & space.keys()]
        for cell in function.__closure__ or ():  # A decorator's function lies in one.
            with suppress(ValueError):  # The cell is empty.
                objects.append(value := cell.cell_contents)
                self._reach(value, depth)
        if depth and not is_followed(space.get("__name__")):
            return
        self.names |= names
        for owner in (*self._spaces, space):
            for name in names & owner.keys():
                self._reach(self._bind(owner, name), depth + 1)
        visited = set()
        while objects:  # This finds a patch of `nn.functional.silu`.
            if isinstance(package := objects.pop(), ModuleType) and package not in visited:
                visited.add(package)
                for name in names & vars(package).keys():
                    objects.append(value := vars(package)[name])
                    if not isinstance(value, ModuleType):
                        self._reach(self._bind(vars(package), name), depth + 1)

    def _follow_foreign(self, function: FunctionType) -> None:
        self._followed.add(function)
        self.is_foreign, code, space = True, function.__code__, function.__globals__
        # A string may be a name for `getattr`.
        names = {x for inner in _with_inner(code) for x in inner.co_names} | _operands(code, "LOAD_CONST")
        self.names |= names
        self._read_names |= names - {"__init__"}
        self._written_names |= _operands(code, "STORE_ATTR", "DELETE_ATTR")
        self._namespaces[id(function)] = vars(function), True
        assigned = _operands(code, "STORE_DEREF") & set(code.co_freevars) | _operands(code, "STORE_GLOBAL")
        for name in sorted(assigned | (_operands(code, "LOAD_GLOBAL") & STATEFUL_BUILTINS) - space.keys()):
            self.state = self.state or name
        for name in sorted(_operands(code, "LOAD_GLOBAL")):
            self._read(self._bind(space, name), name)
        for name in sorted(_operands(code, "IMPORT_NAME")):
            self._read(sys.modules.get(name, ModuleType(name)), name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                self._bindings[id(cell), ""] = partial(getattr, cell), "cell_contents", cell.cell_contents
                self._read(cell.cell_contents, name)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._read(defaults, f"a default argument of {function.__name__}()")

    def _read(self, value: object, name: str) -> None:
        """Follows a value that foreign code reads, and notes it as state unless it cannot change."""
        if not (is_constant(value) or self._follows(value, name)):
            self.state = self.state or name

    def _follows(self, value: object, name: str) -> bool:
        if isinstance(value, tuple | frozenset):
            for item in value:
                self._read(item, name)
        elif isinstance(value, partial):
            self._read((value.func, value.args, *value.keywords.values()), name)
        elif isinstance(value, MethodType):
            self._read((value.__func__, value.__self__), name)
        elif isinstance(value, property | staticmethod | classmethod):
            self._read(_function_of(value), name)
        elif hasattr(type(value), "cache_info"):
            self._read(getattr(value, "__wrapped__", None), name)
        elif isinstance(value, ModuleType):
            self._namespaces[id(value)] = vars(value), is_foreign_name(value.__name__)
            return not is_stateful_name(value.__name__)
        elif isinstance(value, type):
            return self._follows_class(value, name)
        elif isinstance(value, FunctionType) and _is_foreign_function(value):
            if value not in self._followed:
                self._follow_foreign(value)
        elif isinstance(value, FunctionType):
            self._reach(value, 1)
            return not is_stateful_name(value.__module__)
        else:
            # transformers has registries of functions, and puts modules round those that have Hub kernels.
            home = type(value).__module__
            is_function = isinstance(value, nn.Module) and home.startswith(("kernels.", "transformers."))
            if not (registry_tables(value) or (is_function and not value.state_dict())):  # type: ignore[attr-defined]
                return False
            self._reach(value, 1)
        return True

    def _follows_class(self, kind: type, name: str) -> bool:
        foreign = [cls for cls in kind.__mro__ if is_foreign_name(cls.__module__)]
        for cls in foreign:
            if id(cls) not in self._namespaces:
                self._namespaces[id(cls)] = vars(cls), True
                for method in (
                    () if issubclass(kind, nn.Module) else ("__init__", "__post_init__", "__call__")
                ):
                    self._read(vars(cls).get(method), name)
        # Nothing traces a backward pass, so it cannot be shown not to branch.
        has_a_backward = bool(foreign) and issubclass(kind, torch.autograd.Function)
        return not (has_a_backward or is_stateful_name(kind.__module__))

    def _read_setting(self, value: object, name: str) -> None:
        """Follows an instance's attribute.

        An instance may also hold containers, tensors and configs: a stand-in has copies of those.
        """
        if type(value) in (list, tuple, set, dict):
            for item in _items(value):
                self._read_setting(item, name)
        elif is_config(value):
            for key in sorted(self._read_names & vars(value).keys()):
                self._read_setting(vars(value)[key], key)
            for cls in type(value).__mro__:
                if is_foreign_name(cls.__module__):
                    self._namespaces[id(cls)] = vars(cls), True
        elif not isinstance(value, Tensor) or is_foreign_name(type(value).__module__):
            self._read(value, name)

    def _look_names_up(self) -> None:
        while pending := sorted(
            (key, name)
            for key, (space, _) in self._namespaces.items()
            for name in self._read_names & space.keys()
            if (key, name) not in self._looked_up
        ):
            for key, name in pending:
                self._looked_up.add((key, name))
                space, is_foreign = self._namespaces[key]
                value = self._bind(space, name)
                if is_foreign or isinstance(value, ModuleType):
                    self._read(value, name)
                else:
                    self._reach(value, 1)
        for space, is_foreign in self._namespaces.values():
            for name in sorted(self._written_names & space.keys()) if is_foreign else ():
                self.state = self.state or name


_known: dict[tuple[type, str], Code] = {}


def code_of(kind: type, method: str = "forward") -> Code:
    if (kind, method) not in _known or not _known[kind, method].holds():
        _known[kind, method] = Code(kind, method)
    return _known[kind, method]


def codes_of(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Code]]:
    """Yields each module with its class's code, and again with its attributes' if they have any."""
    by_class: dict[type, Code] = {}
    for module in modules:
        kind = class_of(module)
        code = by_class[kind] = by_class.get(kind) or code_of(kind)
        yield module, code
        if held := Code.of_attributes(module, code):
            yield module, held


def first_foreign(modules: Iterable[nn.Module]) -> nn.Module | None:
    """Returns the first of the modules that would run any foreign code."""
    return next((x for x, code in codes_of(modules) if code.is_foreign or foreign_patch(x)), None)


def require_stateless(modules: Iterable[nn.Module]) -> None:
    for module, code in codes_of(modules):
        if code.state is not None:
            raise Declined(f"{class_of(module).__name__} uses `{code.state}`, which may hold state")


def require_one_mode(modules: Iterable[nn.Module]) -> None:
    for _, code in codes_of(modules):
        code.require_one_mode()


def stateless_code(function: object) -> Code:
    """Returns what a function reaches. It declines one that may hold state, which a probe must not run."""
    code = Code.of_function(function)
    if code.state is not None:
        raise Declined(
            f"{getattr(function, '__name__', 'a function')}() uses `{code.state}`, which may hold state"
        )
    return code
