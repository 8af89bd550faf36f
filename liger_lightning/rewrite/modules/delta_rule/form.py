"""This module runs a gated delta rule mixer in the block or between its own projections."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...._compat.modules import children_of
from ...._compat.wrappers import unwrapped
from ....block.delta_rule import DeltaRule
from ....block.gate import OutputGate
from ....ops._delta_mixer import DeltaMixer, DeltaSegments
from ....ops._gated_norm import gated_norm
from ...core.calls import Arguments
from ...core.hooks import can_bypass
from ...core.layer_context import LayerContext
from ...core.patch import is_plain, original, parameter
from ..block import BranchForm
from ..convolution import segments_of
from ..leaf import LeafForm

CONVOLUTION, NORM, DECAY = "conv1d", "norm", ("A_log", "dt_bias")
# A model passes these to all its layers. Any other argument, such as a cache, is for the module's own code.
_IDLE = {"position_ids", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch", "return_dict"}
_IDLE |= {"use_cache", "output_attentions", "output_hidden_states", "output_router_logits"}


def _weights(module: nn.Module) -> list[Any]:
    convolution = unwrapped(children_of(module)[CONVOLUTION])
    return [convolution.weight, convolution.bias, *(getattr(module, name) for name in DECAY)]


def _are_at_hand(weights: list[Tensor | None]) -> bool:
    """Returns whether our kernels can read the weights.

    Offloaded weights are on `meta` until the module's own code fetches them.
    """
    return all(x is None or (is_plain(x) and not x.is_meta) for x in weights)


@dataclass(frozen=True)
class DeltaRuleForm(LeafForm, BranchForm):
    """It describes a gated delta rule mixer of a form that our kernels know."""

    inputs: tuple[str, ...]
    output: str
    mixer: DeltaMixer
    gate: str
    eps: float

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
        return self._run(module, x, DeltaSegments(cu_seqlens), backend)

    def counts(self) -> dict[str, int]:
        return {"delta_rule": 1}

    def can_run(self, module: nn.Module) -> bool:
        return _are_at_hand(_weights(module))

    def run(self, module: nn.Module, x: Tensor, context: LayerContext) -> Tensor:
        rows, is_ours = segments_of(context.layout), self.can_run(module)
        context.stats.note("delta_rule", module, int(is_ours))
        if is_ours:
            return self._run(module, x, rows, context.backend)
        context.stats.slow(
            "delta rule mixers whose weights are offloaded or sharded apart run their own code.", False
        )
        spread, bounds = rows.spread(x.flatten(0, 1)), pairwise(rows.cu_seqlens.tolist())
        examples = [original(module, spread[None, start:end])[0] for start, end in bounds if end > start]
        return rows.gathered(torch.cat(examples)).unflatten(0, x.shape[:2])

    def _run(self, module: nn.Module, x: Tensor, rows: DeltaSegments, backend: str) -> Tensor:
        children = children_of(module)
        inputs, gate = self.mixer.split([children[name](x).flatten(0, 1) for name in self.inputs])
        mixed, norm = self.mixer.mix(rows, backend, *inputs, *_weights(module)), children[NORM]
        if can_bypass(norm) and unwrapped(norm) is norm and is_plain(scales := parameter(norm, "weight")):
            y = gated_norm(mixed, gate, scales, self.eps, self.gate, backend)
        else:
            y = norm(mixed.flatten(0, 1), gate.flatten(0, 1))
        return children[self.output](y.reshape(*x.shape[:2], -1))

    def core(self, module: nn.Module, context: LayerContext | None) -> DeltaRule | None:
        children, weights = children_of(module), _weights(module)
        scales = parameter(children[NORM], "weight")
        is_wrapped = any(unwrapped(children[name]) is not children[name] for name in (CONVOLUTION, NORM))
        if is_wrapped or not all(x is None or is_plain(x) for x in (*weights, scales)):
            return None
        rows = None if context is None else segments_of(context.layout)
        return DeltaRule(self.mixer, weights, OutputGate(self.gate, scales, self.eps), rows)
