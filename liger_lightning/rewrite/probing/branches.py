"""This module shows that foreign code does the same thing for every batch, which a numeric probe cannot.

The code runs on two batches of different shapes. Its tensors give it their sizes as opaque objects, which it
may pass to a reshape or compare with each other. Every other use of a size is recorded, and so is the size of
each axis that it cuts or reduces. If the two records are equal, then all that it learned was widths. Reading
a tensor's values is never allowed.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat.graphs import TorchDispatchMode
from ..._compat.operators import OpOverload, arguments_by_name, reads_values
from ..._compat.tensors import tree_leaves, tree_map_only
from ..core.calls import map_tensors
from ..core.declined import Declined
from .origin import is_foreign_name

_GIVE_SIZES = {"size", "numel", "nelement"}
_TAKE_SIZES = {"view", "reshape", "expand", "broadcast_to", "unflatten"}
_TAKE_SIZES |= {"zeros", "empty", "new_zeros", "new_empty"}
_REVEAL_SIZES = {"__len__", "stride", "nbytes"}
_LEAVE_THE_TRACE = {"tolist", "numpy", "__array__", "data_ptr", "register_hook"}
# These operators take an axis, but treat all places along it alike.
_SAME_AT_ANY_SIZE = {"_softmax", "_log_softmax", "_safe_softmax", "permute", "squeeze", "unsqueeze", "stack"}
# On floats, these act only beyond some value, which a probe may never reach.
_WITH_A_LIMIT = ("clamp", "hardtanh", "minimum", "maximum", "nan_to_num", "threshold", "isinf", "isnan")
_COMPARE = {"lt", "le", "gt", "ge"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous"}
_HALF = (torch.bfloat16, torch.float16)


class _Use(NamedTuple):
    """It names a place in the code, and the size that it learned there."""

    function: str
    line: int
    instruction: int
    size: int


class _Record(list[_Use]):
    """It lists, in order, the sizes that foreign code has learned."""

    def add(self, frame: FrameType, *sizes: int) -> None:
        self.extend(_Use(frame.f_code.co_name, frame.f_lineno, frame.f_lasti, size) for size in sizes)

    def forget_call_at(self, frame: FrameType) -> None:
        """Drops what was just recorded at this place.

        torch's parser converts sizes to integers before we learn which function they are for.
        """
        while self and self[-1][:3] == (frame.f_code.co_name, frame.f_lineno, frame.f_lasti):
            self.pop()


class _Size:
    """It is a size that records what is learned from it. Sums and products of sizes are sizes too."""

    def __init__(self, value: int, record: _Record) -> None:
        self.value, self.record = value, record

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return int


def _operation(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., object]:
    def method(self: _Size, *others: object) -> object:
        values: list[Any] = [x.value if type(x) is _Size else x for x in (self, *others)]
        result = function(*(reversed(values) if is_reflected else values))
        if function in (operator.add, operator.mul) and type(values[1]) is int and values[1] > 0:
            return _Size(result, self.record)
        if function in _COMPARISONS and type(others[0]) is _Size:
            self.record.add(sys._getframe(1), values[0] - values[1])
        elif not (function in _COMPARISONS and type(others[0]) is int and others[0] == 0):
            self.record.add(sys._getframe(1), *(x.value for x in (self, *others) if type(x) is _Size))
        return result

    return method


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
for _function in (*_COMPARISONS, operator.index, operator.neg, int, float, bool, hash, format):
    setattr(_Size, f"__{_function.__name__}__", _operation(_function))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(_Size, f"__{_name}__", _operation(getattr(operator, _name)))
    setattr(_Size, f"__r{_name}__", _operation(getattr(operator, _name), is_reflected=True))


def _plain(value: Any) -> Any:
    if type(value) is slice:
        return slice(_plain(value.start), _plain(value.stop), _plain(value.step))
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.value if type(value) is _Size else value


def _cut_sizes(x: Tensor, index: object, may_shift: bool) -> Iterable[int]:
    """Yields the size of each axis of which an index takes a part."""
    items = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    if any(item is ... for item in items):
        place = [item is ... for item in items].index(True)
        items[place : place + 1] = [slice(None)] * (x.ndim - len(items) + 1)
    for item, size in zip(items, x.shape, strict=False):
        if type(item) is slice and type(item.stop) is _Size and item.start is item.step is None:
            yield size - item.stop.value
        elif type(item) is slice:
            if may_shift and all(
                type(n) is not _Size and n in (None, 0, 1, -1) for n in (item.start, item.stop)
            ):
                continue
            parts = [part for part in (item.start, item.stop, item.step) if part is not None]
            yield from (size, *(part.value for part in parts if type(part) is _Size)) if parts else ()
        elif not isinstance(item, Tensor):
            yield size


class _Operators(TorchDispatchMode):
    """It records the axes along which the operators of one foreign call work."""

    def __init__(self, record: _Record, frame: FrameType, records_axes: bool, refuses_limits: bool) -> None:
        super().__init__()
        self.record, self.frame = record, frame
        self.records_axes, self.refuses_limits = records_axes, refuses_limits

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if reads_values(func, args, kwargs):
            raise Declined(f"{self.frame.f_code.co_name}() reads a tensor's values, so it may branch on them")
        result = func(*args, **kwargs)
        x = next((x for x in tree_leaves(args) if isinstance(x, Tensor)), None)
        has_a_limit = name.startswith(_WITH_A_LIMIT) or name in _COMPARE
        if self.refuses_limits and has_a_limit and x is not None and x.is_floating_point():
            raise Declined(
                f"{self.frame.f_code.co_name}() has a limit on values, at line {self.frame.f_lineno}"
            )
        if self.records_axes and x is not None and x.ndim and name not in _SAME_AT_ANY_SIZE:
            given = arguments_by_name(func, args, kwargs)
            axes = tree_leaves([given.get(key) for key in ("dim", "dims", "dimension")])
            is_whole = name.startswith(("tril", "triu")) or (isinstance(result, Tensor) and not result.ndim)
            sizes = x.shape if is_whole else [x.shape[axis] for axis in axes if axis is not None]
            self.record.add(self.frame, *sizes)
        return result


class _Trace(TorchFunctionMode):
    """It hands foreign code opaque sizes, and records how that code uses them.

    It tells that code that its floats have `dtype`, and records the calls that it then makes, but for casts.
    """

    def __init__(self, is_a_loss: bool, is_replaced: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.is_a_loss, self.is_replaced, self.dtype, self.is_paused = is_a_loss, is_replaced, dtype, False
        self.record, self.calls = _Record(), list[tuple[str, list[float]]]()

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        given, frame = (args, kwargs or {}), _caller()
        args, kwargs = _plain(tuple(args)), {name: _plain(x) for name, x in given[1].items()}
        if self.is_paused or not is_foreign_name(frame.f_globals.get("__name__")):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        elif name not in _CASTS:
            numbers = [x for x in tree_leaves(given) if type(x) in (int, float) and abs(x) < 1e4]
            self.calls.append((name, numbers))
        if self.dtype in _HALF:
            if name in ("half", "bfloat16"):
                return args[0]
            args, kwargs = tree_map_only(
                torch.dtype, lambda x: torch.float32 if x in _HALF else x, (args, kwargs)
            )
        if name in _LEAVE_THE_TRACE:
            raise Declined(f"{frame.f_code.co_name}() calls {name}(), which cannot be traced")
        self.record.forget_call_at(frame)
        is_index = name in ("__getitem__", "__setitem__")
        if is_index:
            self.record.add(frame, *_cut_sizes(given[0][0], given[0][1], self.is_a_loss))
        elif name not in _TAKE_SIZES:
            self.record.add(frame, *(x.value for x in tree_leaves(given) if type(x) is _Size))
        with _Operators(self.record, frame, not (is_index or self.is_a_loss), self.is_replaced):
            result = func(*args, **kwargs)
        if result is torch.float32:
            return self.dtype
        if name in _REVEAL_SIZES:
            self.record.add(frame, *tree_leaves(result))
        elif name == "shape" or name in _GIVE_SIZES:
            result = tuple(result) if isinstance(result, tuple) else result
            return tree_map_only(int, lambda size: _Size(size, self.record), result)
        return result


def _caller() -> FrameType:
    """Returns the frame that has called torch. A module of torch's counts as a caller of its own."""
    frame = sys._getframe(2)
    while frame.f_back and (home := frame.f_globals.get("__name__", "")).startswith("torch."):
        if home.startswith("torch.nn.modules."):
            break
        frame = frame.f_back
    return frame


def _smaller(x: Tensor, batch: Sequence[int]) -> Tensor:
    for axis, size in enumerate(x.shape):
        if size == batch[-1]:
            x = x.narrow(axis, 0, size - 2)
        elif axis == 0 and size == batch[0]:
            x = x.narrow(0, 0, size - 1)
    return x.clone(memory_format=torch.contiguous_format)


def require_no_branch(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    batch: Sequence[int],
    overlooked: Iterable[nn.Module] = (),
    is_a_loss: bool = False,
    is_replaced: bool = True,
) -> None:
    """Declines unless the foreign code in this call is the same for every batch.

    `batch` is the rows and the length of these arguments, or only their number of tokens. What happens inside
    the `overlooked` modules does not count. A loss may shift its rows by one token, and sum over them. Code
    that `is_replaced` must also have no limit on values, and do the same in every dtype.
    """
    overlooked = list(overlooked)

    def traced(resize: Callable[[Tensor], Tensor], dtype: torch.dtype = torch.float32) -> _Trace:
        given = map_tensors(resize, args), {name: map_tensors(resize, x) for name, x in kwargs.items()}
        with ExitStack() as stack:
            trace = _Trace(is_a_loss, is_replaced, dtype)
            for module in overlooked:
                stack.enter_context(module.register_forward_pre_hook(partial(_pause, trace, True)))
                stack.enter_context(module.register_forward_hook(partial(_pause, trace, False)))
            try:
                with trace:
                    function(*given[0], **given[1])
            except Declined:
                raise
            except Exception as error:  # Anything at all may be raised by code that expected other inputs.
                raise Declined(f"it cannot be traced ({type(error).__name__}: {error!s:.80})") from error
        return trace

    whole = traced(Tensor.clone)
    for first, second in zip_longest(whole.record, traced(lambda x: _smaller(x, batch)).record):
        if first != second:
            use = first or second
            raise Declined(f"{use.function}() depends on the batch's shape, at line {use.line}")
    for dtype in _HALF if is_replaced else ():
        if traced(Tensor.clone, dtype).calls != whole.calls:
            raise Declined(f"it does something else in {dtype}")


def _pause(trace: _Trace, is_paused: bool, *_: object) -> None:
    trace.is_paused = is_paused
