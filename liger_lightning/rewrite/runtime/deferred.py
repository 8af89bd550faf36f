"""This module holds the layers' calls back until a backbone's own code has made them all.

Between layers, that code gets a stand-in for the hidden states. The stand-in notes features that are added
at some tokens, as an image's are, and fails at any other use. So the layers can then run as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..._compat.graphs import is_observed
from ..._compat.tensors import tree_leaves
from ..._compat.wrappers import unwrapped
from ..core.calls import Arguments, Result, as_result
from ..core.declined import Declined
from ..discovery.plans import LayerPlan

_WORKS_ON_THEM = "it works on the hidden states between layers"


class CannotDefer(Declined):
    """The backbone's own code needs each layer's output when it calls that layer."""


@dataclass(eq=False)
class PendingStates:
    """It stands for the output of so many `layers`, plus `added`. `like` is the first layer's input."""

    like: Tensor
    layers: int
    added: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def device(self) -> torch.device:
        return self.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def clone(self) -> "PendingStates":
        return PendingStates(self.like, self.layers, self.added)

    def __getitem__(self, index: object) -> "PendingStates | _PendingTokens":
        """A slice that leaves nothing out changes nothing."""
        mask = self._mask_in(index)
        return self if mask is None else _PendingTokens(self.layers, mask)

    def __setitem__(self, index: object, value: object) -> None:
        mask = self._mask_in(index)
        if not (type(value) is _PendingTokens and value.layers == self.layers and value.mask is mask):
            raise CannotDefer(_WORKS_ON_THEM)
        if value.added is not None:
            self.added = self.like.new_zeros(self.shape).index_put_((value.mask,), value.added)

    def _mask_in(self, index: object) -> Tensor | None:
        """Returns the flags by which the index picks whole tokens, or None if it takes everything."""
        parts = index if type(index) is tuple else (index,)
        if all(map(_is_whole, parts)):
            return None
        mask = parts[0]
        is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == self.shape[:2]
        if not (is_mask and all(map(_is_whole, parts[1:])) and self.added is None):
            raise CannotDefer(_WORKS_ON_THEM)
        return mask  # type: ignore[return-value]


@dataclass(frozen=True, eq=False)
class _PendingTokens:
    """It stands for the tokens that `mask` picks from the output of so many `layers`, plus `added`."""

    layers: int
    mask: Tensor
    added: Tensor | None = None

    def __add__(self, other: object) -> "_PendingTokens":
        if self.added is not None or type(other) is not Tensor:
            raise CannotDefer(_WORKS_ON_THEM)
        return replace(self, added=other)


def _is_whole(part: object) -> bool:
    return type(part) is slice and part.start in (None, 0) and part.stop is part.step is None


def added_before(call: Arguments) -> Tensor | None:
    """Returns what a held call's layer gets on top of the previous layer's output, in the batch's shape."""
    return call.x.added if type(call.x) is PendingStates else None


class DeferredLayers:
    """It takes the layers' calls. At the last one, `run_all` is given them all, and returns the output."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        plans: Sequence[LayerPlan],
        run_all: Callable[[list[Arguments]], Tensor],
    ) -> None:
        self.layers, self.plans, self.run_all, self.calls = layers, plans, run_all, list[Arguments]()
        self.had_gradients, self.has_begun, self.is_running = torch.is_grad_enabled(), False, False

    def run(self, backbone: Callable[[Callable[..., Result]], Result]) -> Result:
        """Calls `backbone` with what stands for its layers. The layers' own errors pass as they are."""
        try:
            output = backbone(self._call)
        except Exception as error:
            if (
                self.is_running
                or not self.has_begun
                or isinstance(error, CannotDefer | torch.OutOfMemoryError)
            ):
                raise
            raise CannotDefer(_WORKS_ON_THEM) from error
        if any(isinstance(x, PendingStates | _PendingTokens) for x in tree_leaves(output)):
            raise CannotDefer(_WORKS_ON_THEM)
        return output

    def _call(self, number: int, /, *args: object, **kwargs: object) -> Result:
        given, results = (
            Arguments.of(unwrapped(self.layers[number]), args, kwargs),
            self.plans[number].results,
        )
        follows = type(given.x) is PendingStates and given.x.layers == number
        if number != len(self.calls) or (number and not follows):
            raise CannotDefer("its layers do not simply follow each other")
        self.has_begun = True
        self.calls.append(given.with_x(given.x.clone()) if number else given)
        if len(self.calls) < len(self.layers):
            return as_result(PendingStates(self.calls[0].x, number + 1), results)  # type: ignore[arg-type]
        if is_observed() or torch.is_grad_enabled() != self.had_gradients:
            raise CannotDefer("it checkpoints its layers")
        self.is_running, calls, self.calls = True, self.calls, []
        y = self.run_all(calls)
        self.is_running = False
        return as_result(y, results)
