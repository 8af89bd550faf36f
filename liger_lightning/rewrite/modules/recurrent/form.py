"""This module decides, call by call, whether a recurrent mixer runs on our kernels or by its own code."""

from abc import abstractmethod
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...._compat.modules import children_of
from ...._compat.wrappers import unwrapped
from ....ops._delta_mixer import DeltaSegments
from ...core.calls import Arguments
from ...core.hooks import can_bypass
from ...core.layer_context import LayerContext
from ...core.patch import is_plain, original, parameter
from ..block import BranchForm
from ..convolution import segments_of
from ..leaf import LeafForm

CONVOLUTION, NORM = "conv1d", "norm"
# A model passes these to all its layers. Any other argument, such as a cache, is for the module's own code.
_IDLE = {"position_ids", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch", "return_dict"}
_IDLE |= {"use_cache", "output_attentions", "output_hidden_states", "output_router_logits", "cache_position"}


def norm_weight(module: nn.Module) -> Tensor | None:
    """Returns the weight of the mixer's norm, or None if that norm must be called."""
    norm = children_of(module)[NORM]
    is_ours = can_bypass(norm) and unwrapped(norm) is norm
    return weight if is_ours and is_plain(weight := parameter(norm, "weight")) else None


class RecurrentForm(LeafForm, BranchForm):
    """This is the base of the forms of such mixers."""

    kind: ClassVar[str]  # It is the key in the report.
    vectors: ClassVar[tuple[str, ...]]  # These are the mixer's own weights, with a value for each head.

    @abstractmethod
    def mix(
        self, module: nn.Module, x: Tensor, rows: DeltaSegments, backend: str, mask: Tensor | None = None
    ) -> Tensor:
        """Returns the mixer's output. `mask` is given if x has padding, which is zeros by now."""

    def __call__(self, module: nn.Module, backend: str, /, *args: object, **kwargs: object) -> object:
        """Runs the mixer on a padded batch that has a row for each example."""
        given = Arguments.of(module, args, kwargs)
        x, mask = given.pop(given.first, None), given.pop("attention_mask", None)
        if not (
            all(value is None or name in _IDLE for name, value in given.items())
            and is_plain(x)
            and x.ndim == 3
            and x.numel()
            and (mask is None or (is_plain(mask) and mask.shape == x.shape[:2]))
            and self.can_run(module)
        ):
            return NotImplemented
        x = x if mask is None else (x * mask[..., None]).to(x.dtype)
        cu_seqlens = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device) * x.shape[1]
        return self.mix(module, x, DeltaSegments(cu_seqlens), backend, mask)

    def counts(self) -> dict[str, int]:
        return {self.kind: 1}

    def weights(self, module: nn.Module) -> list[Any]:
        """Returns the convolution's weight, its bias or None, and the `vectors`."""
        convolution = unwrapped(children_of(module)[CONVOLUTION])
        return [convolution.weight, convolution.bias, *(getattr(module, name) for name in self.vectors)]

    def can_run(self, module: nn.Module) -> bool:
        """Returns whether our kernels can read the weights.

        Offloaded weights are on `meta` until the module's own code fetches them.
        """
        return all(x is None or (is_plain(x) and not x.is_meta) for x in self.weights(module))

    def weights_in_a_block(self, module: nn.Module) -> list[Any] | None:
        """Returns the weights and then the norm's, or None if the block cannot read them."""
        children = children_of(module)
        weights = [*self.weights(module), parameter(children[NORM], "weight")]
        is_wrapped = any(unwrapped(children[name]) is not children[name] for name in (CONVOLUTION, NORM))
        return None if is_wrapped or not all(x is None or is_plain(x) for x in weights) else weights

    def run(self, module: nn.Module, x: Tensor, context: LayerContext) -> Tensor:
        rows, is_ours = segments_of(context.layout), self.can_run(module)
        context.stats.note(self.kind, module, int(is_ours))
        if is_ours:
            return self.mix(module, x, rows, context.backend)
        name = self.kind.replace("_", " ")
        context.stats.slow(
            f"{name} mixers whose weights are offloaded or sharded apart run their own code.", False
        )
        tokens = x.flatten(0, 1)
        if (examples := context.layout.examples) is None:
            y = _by_own_code(module, tokens, rows)
        else:  # Its own code cannot fork, so each example gets a copy of the shared tokens.
            apart, copies = DeltaSegments(examples.segments.cu_seqlens), examples.copies
            y = copies.take(_by_own_code(module, copies.repeat(tokens), apart))
        return y.unflatten(0, x.shape[:2])


def _by_own_code(module: nn.Module, x: Tensor, rows: DeltaSegments) -> Tensor:
    """Returns what the module's own code gives for each example alone."""
    spread, mask = rows.spread(x), rows.spread(x.new_ones(len(x)))
    examples = [
        original(module, spread[None, start:end], attention_mask=mask[None, start:end])[0]
        for start, end in pairwise(rows.cu_seqlens.tolist())
        if end > start
    ]
    return rows.gathered(torch.cat(examples))
