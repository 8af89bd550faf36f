"""Logits that exist only if something other than cross-entropy asks for them.

The head returns a tensor with a shape and a place in the autograd graph, but no values. It records the
reshapes, row slices, casts, scales and soft cap that the model applies, and `F.cross_entropy` on the
result runs the fused op. Any other operation builds the values first, so every use is right.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ...._compat import tensors as private
from ....ops._criterion import Criterion
from ....ops._head import Head
from ....ops._precision import product
from .call import HeadCall

aten = torch.ops.aten

_RESHAPES = (aten.view.default, private.UNSAFE_VIEW)
_ALIASES = (aten.detach.default, aten.alias.default)
_SCALES = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_SCALES_IN_PLACE = {aten.mul_.Tensor: 1, aten.mul_.Scalar: 1, aten.div_.Tensor: -1, aten.div_.Scalar: -1}
# The backward nodes of the operations that are recorded.
_PLAIN_NODES: tuple[str, ...] = (
    "View",
    "UnsafeView",
    "Alias",
    "Slice",
    "Select",
    "Clone",
    "ToCopy",
    "Mul",
    "Div",
    "Tanh",
)
# ZeRO-3's, which only gathers the head's weight. The head's second call gets one of its own.
_PLAIN_NODES += ("PreBackwardFunctionForModule",)
_READS_MEMORY = {"tolist", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__repr__"}
_READS_MEMORY |= {"__format__", "__reduce_ex__", "__deepcopy__"}
# After the forward, these are how a script sets logits aside for later, when the weight may have stepped.
_KEEPS = {"detach", "clone", "cpu", "__getitem__"}

_scored_rows_suffice: ContextVar[bool] = ContextVar("scored_rows_suffice", default=False)


class _Derivation(NamedTuple):
    """`outer * z`, or `outer * tanh(inner * z)`, where z is the head's output for some rows."""

    picks: tuple[Callable[[Tensor], Tensor], ...] = ()
    all_rows: bool = True
    inner: float | None = None
    outer: float = 1.0

    def pick(self, hidden: Tensor) -> Tensor:
        for pick in self.picks:
            hidden = pick(hidden)
        return hidden

    def criterion(self, **options: Any) -> Criterion:
        if self.inner is None:
            return Criterion(logit_scale=self.outer, **options)
        return Criterion(logit_scale=self.inner * self.outer, softcap=abs(self.outer), **options)


@dataclass(eq=False)
class _Values:
    """What derived logits hold of their source, in place of the tensor.

    Autograd saves an alias of tanh's output in that output's own node. An alias that held the output would
    close a cycle through C++, which no garbage collector frees.
    """

    make: Callable[[], Tensor] | None
    built: Tensor | None = None


class LazyLogits(Tensor):
    call: HeadCall
    derivation: _Derivation
    family: "list[weakref.ref[_Values]]"  # Of everything derived from one call, oldest first.
    own: _Values

    @classmethod
    def shaped_like(
        cls,
        meta: Tensor,
        call: HeadCall,
        derivation: _Derivation,
        family: list[Any],
        make: Callable[[], Tensor],
    ) -> "LazyLogits":
        lazy = private.wrapper_tensor(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=call.hidden.device
        )
        lazy.call, lazy.derivation, lazy.family, lazy.own = call, derivation, family, _Values(make)
        family.append(weakref.ref(lazy.own))
        return lazy

    @property
    def built(self) -> Tensor | None:
        return self.own.built

    def build(self, purpose: str) -> Tensor:
        if self.built is None:
            # All at once, so that a later in-place change reaches views and no copies, as it would have.
            for member in [ref() for ref in self.family]:
                if member is not None and member.make is not None:
                    member.built, member.make = member.make(), None
            self.call.built_for = purpose
            if self.call.causes is not None:
                cause = f"output.logits was read ({purpose}), so full logits were built. Use the loss alone."
                self.call.causes[cause] = None
        assert self.built is not None
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with private.without_subclass_functions():
            lazy = args[0] if args and isinstance(args[0], LazyLogits) else None
            if lazy is not None and name in _READS_MEMORY:
                return func(lazy.build(name), *args[1:], **kwargs)
            if lazy is not None and name == "retain_grad":
                raise RuntimeError(
                    "The fused loss sends no gradient through the logits. Pass keep_logits=True."
                )
            if lazy is not None and lazy.built is None:
                result = None
                if func is F.cross_entropy:
                    result = lazy._cross_entropy(*args[1:], **kwargs)
                elif name == "argmax":
                    result = lazy._argmax(*args[1:], **kwargs)
                elif (
                    name in _KEEPS
                    and lazy.call.head is None
                    # DDP clones outputs in an autograd function, and ZeRO-3 detaches them, not to keep them.
                    and not private.in_autograd_function()
                    and lazy.call.is_fresh()
                ):
                    lazy.build(name)
                if result is not None:
                    return result
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode skips the step at which `reshape` and `to` become the operations that we record.
        if (
            torch.is_inference_mode_enabled()
            and (result := func.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return result
        lazy = args[0] if args and isinstance(args[0], LazyLogits) else None
        if (
            lazy is not None
            and lazy.built is None
            and (derived := lazy._record(func, args[1:], kwargs)) is not None
        ):
            return derived
        if lazy is not None and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(
                f"{func} cannot reshape logits in place after a fused loss. Pass keep_logits=True."
            )
        args, kwargs = private.tree_map_only(LazyLogits, lambda x: x.build(str(func)), (args, kwargs))
        return func(*args, **kwargs)

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LazyLogits | None":
        derivation, shape, source = self.derivation, self.shape, self.own
        if func in _SCALES_IN_PLACE:
            # Only while nothing is derived from it, which would have to keep or follow the old values.
            if len(self.family) > 1 or type(args[0]) not in (int, float) or args[0] == 0:
                return None
            unscaled: Any = source.make
            self.derivation = derivation._replace(outer=derivation.outer * args[0] ** _SCALES_IN_PLACE[func])
            source.make = lambda: func(unscaled(), *args)
            return self
        is_view = func in (*_RESHAPES, *_ALIASES, aten.slice.Tensor, aten.select.int)
        if is_view:
            meta = torch.empty(0, dtype=self.dtype, device="meta")
            meta = func(meta.as_strided(shape, self.stride(), self.storage_offset()), *args, **kwargs)
            rows = meta.shape[:-1]
            if meta.shape[-1:] != shape[-1:] or (func is aten.select.int and args[0] in (-1, len(shape) - 1)):
                return None
            if func in _RESHAPES:
                derivation = derivation._replace(
                    picks=(*derivation.picks, lambda x: x.reshape(*rows, x.shape[-1]))
                )
            elif meta.shape != shape:
                derivation = derivation._replace(
                    picks=(*derivation.picks, lambda x: func(x, *args, **kwargs)), all_rows=False
                )
        else:
            meta = torch.empty(shape, dtype=kwargs.get("dtype") or self.dtype, device="meta")
            if func in _SCALES and type(args[0]) in (int, float) and args[0] != 0:
                derivation = derivation._replace(outer=derivation.outer * args[0] ** _SCALES[func])
            elif func is aten.tanh.default and derivation.inner is None:
                derivation = derivation._replace(inner=derivation.outer, outer=1.0)
            elif (
                func not in (aten.clone.default, private.TO_COPY)
                or not meta.is_floating_point()
                or kwargs.get("device", self.device) != self.device
            ):
                return None

        def make() -> Tensor:
            values = func(source.built, *args, **kwargs)
            return values if is_view else values.contiguous()

        # A view shares its base's version counter, so it is an inference tensor only if its base is.
        with torch.inference_mode(self.is_inference() if is_view else torch.is_inference_mode_enabled()):
            return LazyLogits.shaped_like(meta, self.call, derivation, self.family, make)

    def _gradient_is_as_recorded(self) -> bool:
        """False where a custom autograd function lies between the head and here."""
        node: Any = self.grad_fn
        while node is not None and node.name().rpartition("Backward")[0] in _PLAIN_NODES:
            node = node.next_functions[0][0]
        return getattr(node, "family", None) is self.family

    def _cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        differentiate = self.requires_grad and torch.is_grad_enabled()
        if self.ndim != 2 or target.dtype != torch.int64 or size_average is not None or reduce is not None:
            return None
        if differentiate and not self._gradient_is_as_recorded():
            return None
        criterion = self.derivation.criterion(
            class_weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        plain = weight is None and not label_smoothing and ignore_index == -100
        if plain and not differentiate and reduction != "none" and self.was_scored_on(target):
            assert self.call.scored is not None
            row_loss = self.call.scored[2].row_loss
            loss = row_loss.sum() * criterion.share(target, row_loss.dtype)
        else:
            with torch.set_grad_enabled(differentiate):
                scores = self.call.score(self.derivation.pick, target, criterion)
            if plain and self.derivation.all_rows:
                self.call.scored = (
                    target.clone(),
                    self.derivation.criterion(),
                    scores._replace(loss=scores.loss.detach()),
                )
            loss = scores.loss
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)

    def as_head(self) -> tuple[Tensor, Head] | None:
        """The rows and the head that make these logits, if the model has done no more than shape them."""
        call, shaping = self.call, self.derivation.criterion()
        if (
            self.built is not None
            or not self.derivation.all_rows
            or self.shape[:-1] != call.hidden.shape[:-1]
        ):
            return None
        if self.requires_grad and not self._gradient_is_as_recorded():
            return None
        return call.hidden, Head(call.weight, call.bias, shaping.logit_scale, shaping.softcap)

    def was_scored_on(self, target: Tensor) -> bool:
        """Whether the fused loss has seen these very rows and targets."""
        if self.call.scored is None or not self.derivation.all_rows:
            return False
        seen, criterion, _ = self.call.scored
        return criterion == self.derivation.criterion() and torch.equal(
            seen, target.flatten().to(seen.device)
        )

    def _argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
        if (
            not _scored_rows_suffice.get()
            or keepdim
            or dim not in (-1, self.ndim - 1)
            or not self.derivation.all_rows
        ):
            return None
        if self.call.scored is None or self.call.scored[1] != self.derivation.criterion():
            return None
        prediction = self.call.scored[2].prediction
        assert prediction is not None
        return prediction.view(self.shape[:-1]).clamp_min(0)


@contextmanager
def scored_rows_suffice(logits: Any, target: Tensor) -> Iterator[None]:
    """For code that ignores rows with no target: `argmax` comes from the fused loss, and is 0 there."""
    token = _scored_rows_suffice.set(isinstance(logits, LazyLogits) and logits.was_scored_on(target))
    try:
        yield
    finally:
        _scored_rows_suffice.reset(token)


class _Linear(torch.autograd.Function):
    """The head's place in the graph. Its backward runs only if real logits were used."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.family = []
        meta = torch.empty((*hidden.shape[:-1], len(weight)), dtype=call.dtype, device="meta")
        return LazyLogits.shaped_like(meta, call, _Derivation(), ctx.family, call.logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        hidden, weight, bias = ctx.saved_tensors
        rows, wants = grad.flatten(0, -2) if grad.ndim > 1 else grad[None], ctx.needs_input_grad
        inputs = hidden.reshape(len(rows), hidden.shape[-1]).to(grad.dtype)
        width = weight.shape[1]
        matrices = [weight] if inputs.shape[1] == width else [weight, bias]  # The second is an adapter's.
        dbias = rows.sum(0) if len(matrices) == 1 else product(rows.T, inputs[:, width:], bias.dtype)
        return (
            torch.cat([grad @ x.to(grad.dtype) for x in matrices], -1) if wants[0] else None,
            product(rows.T, inputs[:, :width], weight.dtype) if wants[1] else None,
            dbias if wants[2] else None,
            None,
        )


def defer(call: HeadCall) -> LazyLogits:
    return _Linear.apply(call.hidden, call.weight, call.bias, call)
