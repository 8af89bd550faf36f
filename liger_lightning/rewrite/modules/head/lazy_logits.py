"""Lazy logits are built only if something other than cross-entropy asks for them.

The head returns a tensor with a shape and a place in the autograd graph, but no values. It records the
reshapes, row slices, casts, scales and soft cap that the model applies, and `F.cross_entropy` on the
result runs the fused op. Any other operation builds the values first, so every use is right.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._compat import tensors as private
from ...._compat.operators import OpOverload
from ....ops._autograd import Context, FusedFunction, Gradients
from ....ops._criterion import Criterion
from ....ops._head import Head
from ....ops._precision import product
from ...core.lazy_tensor import LazyTensor
from .call import HeadCall

aten = torch.ops.aten

_RESHAPES = (aten.view.default, private.UNSAFE_VIEW)
_SCALES = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_SCALES_IN_PLACE = {aten.mul_.Tensor: 1, aten.mul_.Scalar: 1, aten.div_.Tensor: -1, aten.div_.Scalar: -1}
# These are the backward nodes of the operations that are recorded.
_PLAIN_NODES = {"View", "UnsafeView", "Alias", "Slice", "Select", "Clone", "ToCopy", "Mul", "Div", "Tanh"}
# The first is ZeRO-3's, which only gathers the head's weight. The second passes real tokens' gradients on.
_PLAIN_NODES |= {"PreBackwardFunctionForModule", "_Fill"}

_scored_rows_suffice: ContextVar[bool] = ContextVar("scored_rows_suffice", default=False)


class _Derivation(NamedTuple):
    """The logits are `outer * z`, or `outer * tanh(inner * z)`. z is the head's output for some rows."""

    picks: tuple[Callable[[Tensor], Tensor], ...] = ()
    all_rows: bool = True
    inner: float | None = None
    outer: float = 1.0

    def then(self, pick: Callable[[Tensor], Tensor]) -> "_Derivation":
        return self._replace(picks=(*self.picks, pick))

    def pick(self, hidden: Tensor) -> Tensor:
        for pick in self.picks:
            hidden = pick(hidden)
        return hidden

    def criterion(self, **options: Any) -> Criterion:
        if self.inner is None:
            return Criterion(logit_scale=self.outer, **options)
        return Criterion(logit_scale=self.inner * self.outer, softcap=abs(self.outer), **options)


class LazyLogits(LazyTensor):
    """It is the output of a head's call, or something that was derived from it."""

    call: HeadCall
    derivation: _Derivation

    def build(self, purpose: str) -> Tensor:
        if self.built is None:
            super().build(purpose)
            self.call.built_for = purpose
            if self.call.causes is not None:
                cause = f"output.logits was read ({purpose}), so full logits were built. Use the loss alone."
                self.call.causes[cause] = True
        return self.own.get()

    def can_be_kept(self) -> bool:
        return self.call.head is None and self.call.is_fresh()

    def without_values(
        self, func: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        name = getattr(func, "__name__", "")
        if name == "retain_grad":
            raise RuntimeError("The fused loss sends no gradient through the logits. Pass keep_logits=True.")
        if not self._is_as_deferred():
            return None
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        return self._argmax(*args, **kwargs) if name == "argmax" else None

    def _is_as_deferred(self) -> bool:
        """Returns whether it has no values yet, and has not been sent to another device than the head's."""
        return self.built is None and self.device == self.call.hidden.device

    def record(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyTensor | None:
        derivation, is_view = self.derivation, func in (*_RESHAPES, aten.slice.Tensor, aten.select.int)
        is_by_a_number = bool(args) and type(args[0]) in (int, float) and args[0] != 0
        if func in _SCALES_IN_PLACE:
            # This is safe only while nothing is derived from it, which must keep or follow the old values.
            return self._scale_in_place(func, args[0]) if is_by_a_number and len(self.family) == 1 else None
        if is_view:
            meta = func(self.as_meta(), *args, **kwargs)
            rows, picks_a_class = meta.shape[:-1], func is aten.select.int and args[0] in (-1, self.ndim - 1)
            if meta.shape[-1:] != self.shape[-1:] or picks_a_class:
                return None
            if func in _RESHAPES:
                derivation = derivation.then(lambda x: x.reshape(*rows, x.shape[-1]))
            elif meta.shape != self.shape:
                derivation = derivation.then(lambda x: func(x, *args, **kwargs))._replace(all_rows=False)
        else:
            meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
            if func in _SCALES and is_by_a_number:
                derivation = derivation._replace(outer=derivation.outer * args[0] ** _SCALES[func])
            elif func is aten.tanh.default and derivation.inner is None:
                derivation = derivation._replace(inner=derivation.outer, outer=1.0)
            else:
                return super().record(func, args, kwargs)
        derived = self.deferred(meta, func, args, kwargs, is_view)
        derived.derivation = derivation
        return derived

    def _scale_in_place(self, func: OpOverload, factor: float) -> "LazyLogits":
        unscaled, derivation = self.own.make, self.derivation
        assert unscaled is not None
        self.derivation = derivation._replace(outer=derivation.outer * factor ** _SCALES_IN_PLACE[func])
        self.own.make = lambda: func(unscaled(), factor)
        return self

    def _scores_padding(self, target: Tensor, ignore_index: int) -> bool:
        if self.padding is None:
            return False
        real = self.derivation.pick(self.padding.real[..., None]).flatten()
        return real.shape != target.shape or bool((target.cpu()[~real] != ignore_index).any())

    def _gradient_is_as_recorded(self) -> bool:
        """Returns False where a custom autograd function lies between the head and here."""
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
        if (differentiate and not self._gradient_is_as_recorded()) or self._scores_padding(
            target, ignore_index
        ):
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
        """Returns the rows and the head that make these logits, if the model has only shaped them."""
        call, shaping = self.call, self.derivation.criterion()
        if (
            not self._is_as_deferred()
            or self.padding is not None
            or not self.derivation.all_rows
            or self.shape[:-1] != call.hidden.shape[:-1]
        ):
            return None
        if self.requires_grad and not self._gradient_is_as_recorded():
            return None
        return call.hidden, Head(call.weight, call.bias, shaping.logit_scale, shaping.softcap)

    def was_scored_on(self, target: Tensor) -> bool:
        """Returns whether the fused loss has seen these very rows and targets."""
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
def scored_rows_suffice(logits: object, target: Tensor) -> Iterator[None]:
    """Lets `argmax` come from the fused loss, for code that ignores rows with no target. It is 0 there."""
    token = _scored_rows_suffice.set(isinstance(logits, LazyLogits) and logits.was_scored_on(target))
    try:
        yield
    finally:
        _scored_rows_suffice.reset(token)


class _Linear(FusedFunction):
    """This is the head's place in the graph. Its backward runs only if real logits were used."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        meta = torch.empty((*hidden.shape[:-1], len(weight)), dtype=call.dtype, device="meta")
        lazy = LazyLogits.shaped_like(meta, hidden.device, call.logits)
        lazy.call, lazy.derivation, ctx.family = call, _Derivation(), lazy.family
        return lazy

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> Gradients:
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
