"""Here attention runs its own code on real tokens, and finds ours behind transformers' interface."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ...._compat.transformers import ATTENTION_REGISTRY, EAGER_ATTENTION
from ....ops._self_attention import Heads, attend
from ...core.auditing import current_audit
from ...core.calls import Arguments, Result
from ...core.declined import Declined
from ...core.layer_context import LayerContext, blank_mask
from ...core.private_globals import globals_used
from ...probing.probe import any_failure_declines, sample
from ..mixer import MixerProbe, MixerSignature, MixerStrategy, compacted
from ..own_code import run_own_code

_IDLE = ("position_ids", "cache_position", "s_aux")
_AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class AttentionInterface(MixerStrategy):
    """The module runs its own code, and calls our attention function.

    `caps` is False where transformers' own attention function leaves the soft cap out.
    """

    limit: int | None
    caps: bool
    is_attention = takes_boundaries = takes_trees = True

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy | None:
        call, windows = probe.call, (None, *(probe.context.windows or ()))
        if call.counts_positions or ATTENTION_REGISTRY not in globals_used(type(call.module).forward):
            return None
        alike = [x for settings in product(windows, (True, False)) if probe.accepts(x := cls(*settings))]
        if len(alike) < 2:
            return alike[0] if alike else None
        # Only large scores show whether a soft cap is applied.
        x_large, compact = sample(*call.x.shape, scale=50).detach(), probe.context.layout.compact
        with any_failure_declines(), torch.no_grad():
            theirs = compact(call.again(x_large))
            best = min(alike, key=lambda x: float((probe.run(x, compact(x_large)) - theirs).norm()))
            call.again(call.x)  # What it shares with later layers must be the traced input's again.
        return best

    @property
    def window(self) -> int | None:
        return self.limit

    def can_decode(self, module: nn.Module, signature: MixerSignature) -> bool:
        # Its code might read `cache_position`, which is right only with transformers' own cache.
        return "cache_position" not in dict(signature.passed)

    def query_heads(self, module: nn.Module) -> int | None:
        in_config = getattr(getattr(module, "config", None), "num_attention_heads", None)
        return getattr(module, "num_heads", in_config)

    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Result:
        masks = [
            name
            for name in arguments
            if "mask" in name and (name in signature.masks or arguments[name] is not None)
        ]
        call = _MixerCall(self, context, blank_mask(arguments.x), arguments[masks[0]] if masks else None)
        arguments = compacted(arguments, signature.passed, context).changed(dict.fromkeys(masks, call.blank))
        token = _running.set(call)
        try:
            result = run_own_code(module, arguments, _OVERRIDES)
        finally:
            _running.reset(token)
        if not call.was_served:
            raise RuntimeError(
                f"{type(module).__name__} did not call its attention function. "
                "Use unpad=False and block=False."
            )
        return result


@dataclass
class _MixerCall:
    """It serves one call of an attention module.

    The module is given `blank` as its mask, and must pass that on as it is.
    """

    strategy: AttentionInterface
    context: LayerContext
    blank: Tensor
    real_mask: Tensor | None
    was_served: bool = False

    def attend(
        self,
        theirs: _AttentionFunction,
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: object,
        **options: Any,
    ) -> tuple[Tensor, None]:
        context, layout, size = self.context, self.context.layout, q.shape[3]
        mask = args[0] if args else options.pop("attention_mask", None)
        unknown = [name for name, x in options.items() if isinstance(x, Tensor) and name not in _IDLE]
        if (
            len(args) > 1
            or mask is not self.blank
            or options.get("dropout")
            or (unknown and context.windows is not None)
        ):
            raise Declined("its attention has dropout, a bias or a mask of its own")
        self.was_served = True
        softcap = options.get("softcap") if self.strategy.caps else None
        scale = float(options.get("scaling") or size**-0.5)
        heads = context.heads(
            Heads(size, 0, scale, None, self.strategy.limit, None, softcap and float(softcap))
        )

        def ours(*qkv: Tensor) -> Tensor:
            q, k, v = (layout.compact(x.transpose(1, 2)) for x in qkv)
            flat = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            y = attend(*flat, heads, layout.segments, context.backend, options.get("s_aux"))
            return y.unflatten(0, q.shape[:2])

        def padded(*qkv: Tensor) -> Tensor:
            q, k, v = (layout.restore(x.transpose(1, 2)).transpose(1, 2) for x in qkv)
            plain = {name: x for name, x in options.items() if name != "position_ids"}
            return layout.compact(theirs(module, q, k, v, self.real_mask, **plain)[0])

        if audit := current_audit.get():
            audit([], ours, padded, q, k, v)
        y = ours(q, k, v)
        return layout.restore(y) if (q.shape[0], q.shape[2]) == layout.shape else y, None


_running: ContextVar[_MixerCall] = ContextVar("attention")


def _serve(theirs: _AttentionFunction, /, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return _running.get().attend(theirs, *args, **kwargs)


class _Registry:
    """It stands for transformers' registry of attention functions, in the globals of one instance."""

    def __init__(self, space: Mapping[str, Any]) -> None:
        self.space = space

    def __getitem__(self, name: str) -> _AttentionFunction:
        return partial(_serve, self.space[ATTENTION_REGISTRY][name])

    def get_interface(self, name: str, default: object) -> _AttentionFunction:
        theirs = self.space[ATTENTION_REGISTRY].get_interface(name, self.space.get(EAGER_ATTENTION))
        return partial(_serve, theirs)


def _eager(space: Mapping[str, Any]) -> _AttentionFunction:
    return lambda *args, **kwargs: _serve(space[EAGER_ATTENTION], *args, **kwargs)


_OVERRIDES = ((ATTENTION_REGISTRY, _Registry), (EAGER_ATTENTION, _eager))
