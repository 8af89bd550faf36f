"""Recognise an attention module, and run it within a layout's segments, calling its children."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor, nn

from ..ops._rope import PAIRINGS, in_halves, rotate
from ..ops._self_attention import Heads, attend
from ..ops._steps import Angles, token_angles
from . import stand_in
from .layout import Layout, layout_in
from .patch import Rewrite, original
from .probe import Declined

# Names only propose a reading of the module. Its behaviour decides.
_PROJECTIONS = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "dense"),
    (("qkv_proj",), "o_proj"),
    (("query_key_value",), "dense"),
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
    qk_norms: str | None  # Over each "head", or as "wide" as all of them.
    pairing: str | None  # Of RoPE, if there is any.

    def angles(self, layout: Layout, kwargs: dict[str, Any]) -> Angles | None:
        if self.pairing is None:
            return None
        cos, sin = kwargs["position_embeddings"]
        return Angles(
            in_halves(cos, self.pairing), in_halves(sin, self.pairing), layout.index, self.pairing != "halves"
        )

    def run(
        self, module: Any, x: Tensor, layout: Layout, kwargs: dict[str, Any], backend: str, rope_backend: Any
    ) -> Tensor:
        is_batch = x.shape[:2] == layout.shape
        x = layout.compact(x)
        q, k, v = self.heads.split([getattr(module, name)(x) for name in self.inputs])
        if self.qk_norms == "head":
            q, k = module.q_norm(q), module.k_norm(k)
        elif self.qk_norms:
            q, k = module.q_norm(q.flatten(2)).view(q.shape), module.k_norm(k.flatten(2)).view(k.shape)
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if angles := self.angles(layout, kwargs):
            cos, sin = token_angles(angles, len(q))
            q, k = q[None].transpose(1, 2), k[None].transpose(1, 2)
            turned = rotate(q, k, cos[None], sin[None], angles.neighbours, rope_backend)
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


def _head_size(module: nn.Module) -> Any:
    return getattr(module, "head_dim", None) or getattr(module, "head_size", None)


def miniature(module: nn.Module, wide_norms: bool) -> nn.Module:
    """The heads keep their real number and size, which the module's own attributes describe."""
    twin, found = stand_in.with_vectors(module, 0), projections(module)
    if found is None or not isinstance(_head_size(module), int) or stand_in.own_weights(module):
        raise Declined(f"{type(module).__name__} is not an attention module that we know")
    linears = stand_in.linear_children(module)
    for name, child in module.named_children():
        if name == found[1]:
            twin._modules[name] = stand_in.linear(linears[name][0], stand_in.WIDTH)
        elif name in linears:
            twin._modules[name] = stand_in.linear(stand_in.WIDTH, linears[name][1])
        elif wide_norms and name in HEAD_NORMS and len(found[0]) == 3:
            twin._modules[name] = stand_in.with_vectors(child, linears[found[0][HEAD_NORMS.index(name)]][1])
        else:
            twin._modules[name] = stand_in.with_vectors(child, _head_size(module))
    return twin


def patterns(module: Any, kwargs: dict[str, Any], windows: list[int]) -> Iterator[AttentionPattern]:
    """What the module might be, given the arguments that its layer passes."""
    found = projections(module)
    assert found is not None
    inputs, output = found
    size = _head_size(module)
    scale = getattr(module, "scaling", None) or getattr(module, "softmax_scale", None) or size**-0.5
    clip, softcap = (
        getattr(module, name, None) or getattr(getattr(module, "config", None), name, None) or None
        for name in ("clip_qkv", "attn_logit_softcapping")
    )
    bias, slopes = kwargs.get("position_bias"), None
    if isinstance(bias, Tensor) and bias.ndim == 3 and bias.shape[2] > 1:
        slopes = tuple((bias[:, 0, -1] - bias[:, 0, -2]).tolist())
    q_width = stand_in.linear_children(module)[output][0]
    norms = None
    if all(name in module._modules for name in HEAD_NORMS):
        weight = getattr(module.q_norm, "weight", None)
        norms = "head" if weight is None or len(weight) == size else "wide"
    for pairing, by_head, cap, window in product(
        (*PAIRINGS, None) if kwargs.get("position_embeddings") else (None,),
        (False, True) if len(inputs) == 1 else (False,),
        dict.fromkeys((softcap, None)),  # Some of transformers' attention functions leave the cap out.
        (None, *windows),
    ):
        heads = Heads(size, q_width, float(scale), clip, window, slopes, cap and float(cap), by_head)
        yield AttentionPattern(inputs, output, heads, norms, pairing)
