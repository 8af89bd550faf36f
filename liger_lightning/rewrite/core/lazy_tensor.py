"""A lazy tensor has a shape and a place in autograd's graph. Its values are made when they are read."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ..._compat import tensors as private
from ..._compat.operators import OpOverload

_Lazy = TypeVar("_Lazy", bound="LazyTensor")
aten = torch.ops.aten

ALIASES = (aten.detach.default, aten.alias.default)
_READS_MEMORY = {"tolist", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__repr__"}
_READS_MEMORY |= {"__format__", "__reduce_ex__", "__deepcopy__"}
# These are how a script sets an output aside for later, when the weights may have stepped.
_KEEPS = {"detach", "clone", "cpu", "__getitem__"}


class Padding(Protocol):
    """It stands for the pad positions that a forward has skipped."""

    @property
    def real(self) -> Tensor:
        """Returns a flag for each position of the batch, on the host."""


@dataclass(eq=False)
class Values:
    """A derived tensor holds this in place of its source tensor.

    Autograd saves an alias of tanh's output in that output's own node. An alias that held the output would
    close a cycle through C++, which no garbage collector frees.
    """

    make: Callable[[], Tensor] | None
    built: Tensor | None = None

    def get(self) -> Tensor:
        assert self.built is not None
        return self.built


class LazyTensor(Tensor):
    """Its values are made when they are first read.

    Aliases, copies and casts of it are lazy too, since trainers make those of every output.

    Attributes:
        family: All that was derived from the same source, oldest first.
        padding: What the values will be filled in from, if pad positions were skipped.
    """

    family: "list[weakref.ref[Values]]"
    own: Values
    padding: Padding | None

    @classmethod
    def shaped_like(
        cls: type[_Lazy], meta: Tensor, device: torch.device, make: Callable[[], Tensor]
    ) -> _Lazy:
        """Returns the first of a new family."""
        lazy = private.wrapper_tensor(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        lazy.own, lazy.padding = Values(make), None
        lazy.family = [weakref.ref(lazy.own)]
        return lazy

    @staticmethod
    def filled(x: Tensor, padding: Padding, fill: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """Returns a lazy `fill(x)`."""
        meta = torch.empty(x.shape, dtype=x.dtype, device="meta")
        if isinstance(x, LazyTensor) and x.built is None:
            source = x.own
            lazy = x.derived(meta, lambda: fill(source.get()))
        else:
            values = values_of(x).detach()
            lazy = LazyTensor.shaped_like(meta, x.device, lambda: fill(values))
        lazy.padding = padding
        return lazy

    def derived(
        self: _Lazy, meta: Tensor, make: Callable[[], Tensor], device: torch.device | None = None
    ) -> _Lazy:
        """Returns a new member of the family, which has this one's attributes."""
        lazy = self.shaped_like(meta, device or self.device, make)
        vars(lazy).update(vars(self), own=lazy.own)
        self.family.append(weakref.ref(lazy.own))
        return lazy

    @property
    def built(self) -> Tensor | None:
        return self.own.built

    def build(self, purpose: str) -> Tensor:
        """Returns the values. `purpose` names the operation that needs them."""
        if self.built is None:
            # All are built at once, so that a later change in place reaches views and no copies, as it would.
            with self._in_its_own_mode():
                for member in [ref() for ref in self.family]:
                    if member is not None and member.make is not None:
                        member.built, member.make = member.make(), None
        return self.own.get()

    @contextmanager
    def _in_its_own_mode(self) -> Iterator[None]:
        """Leaves inference mode for a tensor from outside it, whose views need a version counter."""
        if torch.is_inference_mode_enabled() and not self.is_inference():
            with torch.inference_mode(False), torch.no_grad():
                yield
        else:
            yield

    def can_be_kept(self) -> bool:
        """Returns whether an output that a script sets aside should be built now."""
        return True

    def without_values(
        self, func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Returns a function's result if that needs no values, or else None. `args` follow this tensor."""
        return None

    def record(
        self, func: OpOverload, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> "LazyTensor | None":
        """Returns an operator's result as a lazy tensor, or None if it needs the values now."""
        if func in ALIASES:
            return self.deferred(self.as_meta(), func, args, kwargs, is_view=True)
        meta = torch.empty(self.shape, dtype=kwargs.get("dtype") or self.dtype, device="meta")
        is_a_copy = func in (aten.clone.default, private.TO_COPY) and meta.is_floating_point()
        device = kwargs.get("device", self.device)
        # Under a device_map, accelerate sends every output to the first card. One sent to the host is read.
        if is_a_copy and (device == self.device or device.type != "cpu"):
            return self.deferred(meta, func, args, kwargs, is_view=False)
        return None

    def as_meta(self) -> Tensor:
        meta = torch.empty(0, dtype=self.dtype, device="meta")
        return meta.as_strided(self.shape, self.stride(), self.storage_offset())

    def deferred(
        self: _Lazy,
        meta: Tensor,
        func: OpOverload,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        is_view: bool,
    ) -> _Lazy:
        """Returns the result of an operator, which is to run when the values are built."""
        source = self.own

        def make() -> Tensor:
            values = func(source.get(), *args, **kwargs)
            return values if is_view else values.contiguous()

        # A view shares its base's version counter, so it is an inference tensor only if its base is.
        with torch.inference_mode(self.is_inference() if is_view else torch.is_inference_mode_enabled()):
            return self.derived(meta, make, kwargs.get("device"))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with private.without_subclass_functions():
            lazy = args[0] if args and isinstance(args[0], LazyTensor) else None
            if lazy is not None and name in _READS_MEMORY:
                return getattr(lazy.build(name), name)(*args[1:], **kwargs)
            if lazy is not None and (result := lazy.without_values(func, args[1:], kwargs)) is not None:
                return result
            # DDP clones outputs in an autograd function, and ZeRO-3 detaches them, not to keep them.
            is_kept = name in _KEEPS and not private.in_autograd_function()
            if lazy is not None and is_kept and lazy.built is None and lazy.can_be_kept():
                lazy.build(name)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        # Inference mode skips the step at which `reshape` and `to` become the operations that we record.
        if (
            torch.is_inference_mode_enabled()
            and (result := func.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return result
        lazy = args[0] if args and isinstance(args[0], LazyTensor) else None
        if (
            lazy is not None
            and lazy.built is None
            and (derived := lazy.record(func, args[1:], kwargs)) is not None
        ):
            return derived
        if lazy is not None and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(
                f"{func} cannot reshape an output in place that is computed on demand. Pass keep_logits=True."
            )
        args, kwargs = private.tree_map_only(LazyTensor, lambda x: x.build(str(func)), (args, kwargs))
        return func(*args, **kwargs)


def values_of(x: Tensor) -> Tensor:
    """Returns a plain tensor, without the gradient of a lazy one."""
    return x.build("its pad positions") if isinstance(x, LazyTensor) else x
