"""Recognise an attention module, and run it within a layout's segments, calling its children."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor, nn

from ..ops._rope import rope
from ..ops._self_attention import Heads, attend
from ..ops._steps import Angles, token_angles
from . import stand_in
from .layout import Layout, layout_in
from .patch import Rewrite, original
from .probe import Declined

# Names only propose a reading of the module. Its behaviour decides.
_PROJECTIONS = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("qkv_proj",), "o_proj"),
    (("Wqkv",), "out_proj"),
)
HEAD_NORMS = ("q_norm", "k_norm")


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs["hidden_states"]


@dataclass(frozen=True)
class AttentionPattern:
    inputs: tuple[str, ...]
    output: str
    heads: Heads
    head_norms: bool
    rotates: bool

    def angles(self, layout: Layout, kwargs: dict[str, Any]) -> Angles | None:
        return Angles(*kwargs["position_embeddings"], layout.index) if self.rotates else None  # type: ignore[call-arg]

    def run(
        self, module: Any, x: Tensor, layout: Layout, kwargs: dict[str, Any], backend: str, rope_backend: Any
    ) -> Tensor:
        is_batch = x.shape[:2] == layout.shape
        x = layout.compact(x)
        q, k, v = self.heads.split([getattr(module, name)(x) for name in self.inputs])
        if self.head_norms:
            q, k = module.q_norm(q), module.k_norm(k)
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if angles := self.angles(layout, kwargs):
            cos, sin = token_angles(angles, len(q))
            turned = rope(
                q[None].transpose(1, 2), k[None].transpose(1, 2), cos[None], sin[None], backend=rope_backend
            )
            q, k = (t.transpose(1, 2).squeeze(0) for t in turned)
        mixed = attend(q, k, v, self.heads, layout.segments, backend)
        y = getattr(module, self.output)(mixed.view(*x.shape[:2], -1))
        return layout.restore(y) if is_batch else y


@dataclass(frozen=True)
class SegmentedAttention:
    pattern: AttentionPattern
    results: int  # How many values the forward returns. All but the first are weights and caches.
    backend: str
    rope_backend: str
    otherwise: Rewrite = original

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = first_argument(args, kwargs)
        layout = layout_in(kwargs, x)
        if layout is None:
            return self.otherwise(module, *args, **kwargs)
        y = self.pattern.run(module, x, layout, kwargs, self.backend, self.rope_backend)
        return y, *[None] * (self.results - 1)


def projections(module: nn.Module) -> tuple[tuple[str, ...], str] | None:
    linears = stand_in.linear_children(module)
    return next(
        ((inputs, output) for inputs, output in _PROJECTIONS if {*inputs, output} == linears.keys()), None
    )


def miniature(module: nn.Module) -> nn.Module:
    """The heads keep their real number and size, which the module's own attributes describe."""
    twin, found = stand_in.with_vectors(module, 0), projections(module)
    if (
        found is None
        or not isinstance(getattr(module, "head_dim", None), int)
        or stand_in.own_weights(module)
    ):
        raise Declined(f"{type(module).__name__} is not an attention module that we know")
    linears = stand_in.linear_children(module)
    for name, child in module.named_children():
        if name == found[1]:
            twin._modules[name] = stand_in.linear(linears[name][0], stand_in.WIDTH)
        elif name in linears:
            twin._modules[name] = stand_in.linear(stand_in.WIDTH, linears[name][1])
        else:
            twin._modules[name] = stand_in.with_vectors(child, twin.head_dim)
    return twin


def patterns(module: Any, kwargs: dict[str, Any], windows: list[int]) -> Iterator[AttentionPattern]:
    """What the module might be, given the arguments that its layer passes."""
    found = projections(module)
    assert found is not None
    inputs, output = found
    scale = (
        getattr(module, "scaling", None) or getattr(module, "softmax_scale", None) or module.head_dim**-0.5
    )
    clip = (
        getattr(module, "clip_qkv", None)
        or getattr(getattr(module, "config", None), "clip_qkv", None)
        or None
    )
    bias, slopes = kwargs.get("position_bias"), None
    if isinstance(bias, Tensor) and bias.ndim == 3 and bias.shape[2] > 1:
        slopes = tuple((bias[:, 0, -1] - bias[:, 0, -2]).tolist())
    q_width = stand_in.linear_children(module)[output][0]
    head_norms = all(name in module._modules for name in HEAD_NORMS)
    for rotates, window in product(
        (True, False) if kwargs.get("position_embeddings") else (False,), (None, *windows)
    ):
        heads = Heads(module.head_dim, q_width, float(scale), clip, window, slopes)
        yield AttentionPattern(inputs, output, heads, head_norms, rotates)
