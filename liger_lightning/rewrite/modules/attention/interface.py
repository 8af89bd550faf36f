"""Our attention behind transformers' attention interface, for a module that runs its own code round it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...._compat.transformers import ATTENTION_REGISTRY, EAGER_ATTENTION
from ....ops._self_attention import Heads, attend
from ...core.layer_context import LayerContext
from ...probing.probe import Declined

_IDLE = ("position_ids", "cache_position", "s_aux")


@dataclass
class Service:
    """For one call of an attention module."""

    context: LayerContext
    window: int | None
    caps: bool  # Some of transformers' attention functions leave the soft cap out.
    blank: Tensor  # The mask that the module was given, and must pass on as it is.
    real_mask: Any
    calls: list[None] = field(default_factory=list)

    def __call__(
        self, theirs: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any
    ) -> Any:
        mask = args[0] if args else options.pop("attention_mask", None)
        unknown = [name for name, x in options.items() if isinstance(x, Tensor) and name not in _IDLE]
        if (
            len(args) > 1
            or mask is not self.blank
            or options.get("dropout")
            or (unknown and self.context.windows is not None)
        ):
            raise Declined("its attention has dropout, a bias or a mask of its own")
        self.calls.append(None)
        context, layout, size = self.context, self.context.layout, q.shape[3]
        softcap = options.get("softcap") if self.caps else None
        scale = options.get("scaling") or size**-0.5
        heads = Heads(
            size, 0, float(scale), None, context.window(self.window), None, softcap and float(softcap)
        )

        def ours(*qkv: Tensor) -> Tensor:
            q, k, v = (layout.compact(x.transpose(1, 2)) for x in qkv)
            sinks = options.get("s_aux")
            y = attend(
                q.flatten(0, 1),
                k.flatten(0, 1),
                v.flatten(0, 1),
                heads,
                layout.segments,
                context.backend,
                sinks,
            )
            return y.unflatten(0, q.shape[:2])

        def padded(*qkv: Tensor) -> Tensor:
            q, k, v = (layout.restore(x.transpose(1, 2)).transpose(1, 2) for x in qkv)
            plain = {name: x for name, x in options.items() if name != "position_ids"}
            return layout.compact(theirs(module, q, k, v, self.real_mask, **plain)[0])

        if context.stats.audit is not None:
            context.stats.audit([], ours, padded, q, k, v)
        y = ours(q, k, v)
        return layout.restore(y) if (q.shape[0], q.shape[2]) == layout.shape else y, None


serving: ContextVar[Service] = ContextVar("attention")


def _served(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return serving.get()(theirs, *args, **kwargs)


class _Registry:
    def __init__(self, space: dict[str, Any]) -> None:
        self.space = space

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return partial(_served, self.space[ATTENTION_REGISTRY][name])

    def get_interface(self, name: str, default: Any) -> Callable[..., Any]:
        return partial(
            _served, self.space[ATTENTION_REGISTRY].get_interface(name, self.space.get(EAGER_ATTENTION))
        )


def _eager(space: dict[str, Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _served(space[EAGER_ATTENTION], *args, **kwargs)


OVERRIDES = ((ATTENTION_REGISTRY, _Registry), (EAGER_ATTENTION, _eager))
