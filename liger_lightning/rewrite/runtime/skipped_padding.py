"""This module gives a script the original's values at skipped pad positions, if the script reads them.

Each output that has a value for each token leaves the forward as a lazy tensor. Its first read runs the model
again on the padded batch, and takes the pad positions from there. A gradient that arrives at them goes back
through a third run. A step that reads only the loss does none of this. Where the model cannot run again,
only the real tokens can be read.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.tensors import (
    after_this_backward,
    backward_fills_grad,
    outside_of_dispatch,
    register_first_hook,
)
from ...ops._autograd import Context, FusedFunction, Gradients
from ..core.aliases import aliased_weights
from ..core.batch_info import BatchInfo
from ..core.calls import map_tensors, tensors_in
from ..core.lazy_tensor import LazyTensor, values_of
from ..core.stats import Stats
from ..discovery.loss import has_a_value_for_each_token
from .partly_known import PartlyKnown
from .rerun import CHANGED, Rerun

_RAN_AGAIN = (
    "an output was read at every position, so the model ran again on its padding. Use unpad='always' if only "
    "real tokens are read."
)


class SkippedPadding:
    """It stands for the pad positions of one forward. `on_gradient` is called if a gradient reaches one."""

    def __init__(self, batch: BatchInfo, rerun: Rerun, stats: Stats, on_gradient: Callable[[], None]) -> None:
        self.batch, self.rerun, self.stats, self.on_gradient = batch, rerun, stats, on_gradient
        self.causes = stats.causes if stats.counting else {}
        self._output: Any = None

    @cached_property
    def real(self) -> Tensor:
        """Returns a flag for each position of the batch, on the host."""
        with torch.inference_mode(False):
            return torch.from_numpy(self.batch.real.copy())

    def defer(self, output: Any) -> object:
        """Returns the model's output, in which every value for a token is lazy."""
        if isinstance(output, MutableMapping):
            for key, value in list(output.items()):
                output[key] = self._deferred(key, value)
            return output
        return type(output)(self._deferred(key, value) for key, value in enumerate(output))

    def _select(self, value: object) -> list[Tensor]:
        return [x for x in tensors_in(value) if has_a_value_for_each_token(x, self.batch.real.shape)]

    def _deferred(self, key: str | int, value: object) -> object:
        tensors = self._select(value)
        if not tensors:
            return value
        lazy = dict(zip(map(id, tensors), _Fill.apply(self, key, *tensors), strict=True))
        return map_tensors(lambda x: lazy.get(id(x), x), value)

    def is_real(self, x: Tensor) -> Tensor:
        """Returns flags that broadcast to `x`."""
        real = self.real.to(x.device)
        real = real if x.shape[:2] == real.shape else real.flatten()
        return real.reshape(*real.shape, *[1] * (x.ndim - real.ndim))

    def fill(self, key: str | int, number: int, ours: Tensor) -> Tensor:
        """Returns `ours` with the original's values at the pad positions, or with flags if it cannot."""
        ours, is_real, obstacle = values_of(ours), self.is_real(ours), self.rerun.obstacle()
        if obstacle is None:
            with outside_of_dispatch():
                if self._output is None:
                    with self.rerun.as_it_was():
                        self._output = self.rerun.run(self.rerun.arguments)
                    self.causes[_RAN_AGAIN] = True
                theirs = values_of(self._select(self._output[key])[number]).detach()
                if self.rerun.is_like_the_first(ours, theirs, self.real.flatten()):
                    return torch.where(is_real, ours, theirs, out=theirs)
        return PartlyKnown.of(ours, ~is_real, _refusal(obstacle or CHANGED))

    def add_gradients(self, key: str | int, grads: Sequence[Tensor | None]) -> None:
        """Sends gradients back from the pad positions, to join those of the backward pass that is running."""
        if obstacle := self.rerun.obstacle():
            raise RuntimeError(_refusal(obstacle))
        after_this_backward(self.on_gradient)  # Until then, a checkpoint may run the same forward again.
        sources: dict[Tensor, Tensor] = {}
        trained = self.rerun.trained_weights()

        def as_leaf(x: Tensor) -> Tensor:
            if not x.requires_grad:
                return x
            leaf = x.detach().requires_grad_()
            sources[leaf] = x
            return leaf.clone()

        with (
            torch.enable_grad(),
            self.rerun.as_it_was(),
            aliased_weights(self.rerun.model.modules()) as aliases,
        ):
            sources |= {alias: weight for weight, alias in aliases.items() if weight in trained}
            arguments = self.rerun.arguments
            output: Any = self.rerun.run(
                arguments.changed({name: map_tensors(as_leaf, x) for name, x in arguments.items()})
            )
            pairs = [
                (y, grad.masked_fill(self.is_real(grad), 0))
                for y, grad in zip(self._select(output[key]), grads, strict=True)
                if grad is not None and y.requires_grad
            ]
            if not pairs:
                return
            outputs, upstream = zip(*pairs, strict=True)
            unfrozen = set(aliases.values()) - sources.keys()
            leaves = [x for x in _leaves(outputs) if x not in unfrozen]
            with torch.autocast(self.rerun.autocast[0], enabled=False):
                extras = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
        for leaf, extra in zip(leaves, extras, strict=True):
            if extra is not None:
                _add_when_it_arrives(sources.get(leaf, leaf), [extra])


def _refusal(obstacle: str) -> str:
    return (
        f"This reads pad positions, which the model has skipped and cannot compute now: {obstacle}. Mask the "
        "padding out first, or pass keep_logits=True to compute them in the forward. If their values do not "
        "matter, pass unpad='always'."
    )


def _leaves(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yields every tensor that a backward pass from `outputs` would give a gradient."""
    pending, seen = [y.grad_fn for y in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _add_when_it_arrives(x: Tensor, extra: list[Tensor]) -> None:
    """Adds to x's gradient on its way, so that `.grad` is written once, as DDP requires."""
    handle = register_first_hook(x, lambda grad: grad + extra.pop() if extra and grad is not None else grad)
    fills_grad = backward_fills_grad()

    def finish() -> None:
        handle.remove()
        if extra and fills_grad and x.is_leaf:  # Only pad positions have used it, as they may an expert.
            x.grad = extra.pop() if x.grad is None else x.grad + extra.pop()

    after_this_backward(finish)


class _Fill(FusedFunction):
    """It parts a gradient into that of the real tokens, which passes on, and that of the padding."""

    @staticmethod
    def forward(
        ctx: Context, padding: SkippedPadding, key: str | int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.padding, ctx.key = padding, key
        ctx.set_materialize_grads(False)
        return tuple(
            LazyTensor.filled(x, padding, partial(padding.fill, key, number))
            for number, x in enumerate(tensors)
        )

    @staticmethod
    def backward(ctx: Context, *grads: Tensor | None) -> Gradients:
        padding: SkippedPadding = ctx.padding
        rows = padding.real.numel()
        # A NaN is an overflow under a loss scale, and not a reading.
        sizes = (torch.linalg.vector_norm(x.reshape(rows, -1), torch.inf, 1) for x in grads if x is not None)
        if not any((x.cpu()[~padding.real.flatten()] > 0).any() for x in sizes):
            return None, None, *grads
        padding.add_gradients(ctx.key, grads)
        return None, None, *(None if x is None else x.masked_fill(~padding.is_real(x), 0) for x in grads)
