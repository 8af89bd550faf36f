"""This module recognises the attention that the block can run, and also runs it by calling its children."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor, nn

from ...._compat.modules import children_of
from ....block.attention import GATE, Attention
from ....ops._gated_norm import gated_norm
from ....ops._rope import PAIRINGS, RopeTables, in_halves, is_interleaved, rotate
from ....ops._self_attention import Heads, attend
from ...core.calls import Arguments, Result, as_result
from ...core.declined import Declined
from ...core.layer_context import LayerContext
from ...core.patch import is_plain, parameter
from ...probing import stand_in
from ...probing.fingerprint import verdict
from .. import norm
from ..block import BranchForm
from ..mixer import MixerProbe, MixerSignature, MixerStrategy
from ..norm import FusedNorm

# Names only propose a reading of the module. Its behaviour decides.
_PROJECTIONS = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "dense"),
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("qkv_proj",), "o_proj"),
    (("query_key_value",), "dense"),
    (("Wqkv",), "out_proj"),
    (("c_attn",), "c_proj"),
)
_HEAD_NORMS = ("q_norm", "k_norm")


@dataclass(frozen=True)
class AttentionForm(BranchForm):
    """It describes attention of a form that our kernels know."""

    inputs: tuple[str, ...]
    output: str
    heads: Heads
    qk_norms: str | None  # They are over each "head", or as "wide" as all of them.
    norm_forms: tuple[FusedNorm, ...] | None  # It is None where the block cannot run them.
    pairing: str | None  # It is RoPE's pairing, or None without RoPE.
    sinks: str | None

    @property
    def window(self) -> int | None:
        return self.heads.window

    def counts(self) -> dict[str, int]:
        return {"norm": len(self.norm_forms or ()), "rope": int(self.pairing is not None)}

    def takes(self, arguments: Arguments) -> bool:
        return self.pairing is None or not arguments["position_embeddings"][0].requires_grad

    def rope_tables(self, context: LayerContext, arguments: Arguments) -> RopeTables | None:
        if self.pairing is None:
            return None
        cos, sin = (in_halves(table, self.pairing) for table in arguments["position_embeddings"])
        return RopeTables(cos, sin, context.layout.index, is_interleaved(self.pairing))

    def core(self, module: nn.Module, context: LayerContext | None) -> Attention | None:
        children, sinks = children_of(module), None if self.sinks is None else parameter(module, self.sinks)
        if self.norm_forms is None or not (sinks is None or is_plain(sinks)):
            return None
        norms: Any = [
            form.in_block(children[name]) for name, form in zip(_HEAD_NORMS, self.norm_forms, strict=False)
        ]
        heads = self.heads if context is None else context.heads(self.heads)
        return None if None in norms else Attention(heads, norms, self.qk_norms == "wide", sinks)

    def run(self, module: Any, arguments: Arguments, context: LayerContext) -> Tensor:
        x, options = arguments.x, context.options
        q, k, v, *gates = self.heads.split([getattr(module, name)(x) for name in self.inputs])
        if self.qk_norms == "head":
            q, k = module.q_norm(q), module.k_norm(k)
        elif self.qk_norms:
            q, k = module.q_norm(q.flatten(2)).view(q.shape), module.k_norm(k.flatten(2)).view(k.shape)
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        if tables := self.rope_tables(context, arguments):
            cos, sin = tables.per_token(len(q))
            q, k = q[None].transpose(1, 2), k[None].transpose(1, 2)
            turned = rotate(
                q, k, cos[None], sin[None], tables.interleaved, options.backend if options.rope else "torch"
            )
            q, k = (t.transpose(1, 2).squeeze(0) for t in turned)
        sinks = None if self.sinks is None else getattr(module, self.sinks)
        mixed = attend(q, k, v, context.heads(self.heads), context.layout.segments, options.backend, sinks)
        for gate in gates:
            mixed = gated_norm(mixed, gate.flatten(0, 1), None, GATE.eps, GATE.kind, options.backend)
        return getattr(module, self.output)(mixed.view(*x.shape[:2], -1))


def _forms(module: Any, real: nn.Module, arguments: Arguments, windows: list[int]) -> Iterator[AttentionForm]:
    """Yields what a stand-in might be, given the arguments that its layer passes."""
    linears, weights = stand_in.linear_children(module), stand_in.own_weights(module)
    found = next(((x, y) for x, y in _PROJECTIONS if {*x, y} == linears.keys()), None)
    size = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
    if found is None or type(size) is not int or len(weights) > 1:
        return
    has_norms = all(children_of(module).get(name) is not None for name in _HEAD_NORMS)
    norm_names = _HEAD_NORMS if has_norms else ()
    forms = None
    try:
        stand_in.require_only(module, {*linears, *weights, *norm_names})
    except Declined:
        return
    with suppress(Declined):
        forms = tuple(verdict(norm.recognise, real.get_submodule(name)) for name in norm_names)
    scale = getattr(module, "scaling", None) or getattr(module, "softmax_scale", None) or size**-0.5
    clip, softcap = (
        getattr(module, name, None) or getattr(getattr(module, "config", None), name, None) or None
        for name in ("clip_qkv", "attn_logit_softcapping")
    )
    bias, slopes = arguments.get("position_bias"), None
    if isinstance(bias, Tensor) and bias.ndim == 3 and bias.shape[2] > 1:
        slopes = tuple((bias[:, 0, -1] - bias[:, 0, -2]).tolist())
    q_width = linears[found[1]][0]
    gated = len(found[0]) == 3 and linears[found[0][0]][1] == 2 * q_width
    for norms, pairing, by_head, cap, window in product(
        ("head", "wide") if has_norms else (None,),
        (*PAIRINGS, None) if type(arguments.get("position_embeddings")) is tuple else (None,),
        (False, True) if len(found[0]) == 1 else (False,),
        dict.fromkeys((softcap, None)),  # Some of transformers' attention functions leave the cap out.
        (None, *windows),
    ):
        heads = Heads(size, q_width, float(scale), clip, window, slopes, cap and float(cap), by_head, gated)
        yield AttentionForm(*found, heads, norms, forms, pairing, weights[0] if weights else None)


@dataclass(frozen=True)
class FusedAttention(MixerStrategy):
    """Our RoPE and attention run between the module's own projections."""

    form: AttentionForm
    is_attention = takes_boundaries = True

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy | None:
        call, windows = probe.call, list(probe.context.windows or ())
        if call.counts_positions or call.shares_state:
            return None
        return probe.first(map(cls, _forms(call.module, probe.real, call.arguments, windows)))

    @property
    def window(self) -> int | None:
        return self.form.window

    @property
    def reads_positions(self) -> bool:
        return self.form.pairing is not None

    def can_decode(self, module: nn.Module, signature: MixerSignature) -> bool:
        return True

    def query_heads(self, module: nn.Module) -> int | None:
        return self.form.heads.q_width // self.form.heads.size

    @property
    def branch_form(self) -> AttentionForm | None:
        return None if self.form.norm_forms is None else self.form

    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Result:
        context.stats.note("rope", module, int(self.form.pairing is not None and context.options.rope))
        return as_result(self.form.run(module, arguments, context), signature.results)
