"""This module recognises the attention that the block can run, and also runs it by calling its children."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product, takewhile
from typing import Any

from torch import Tensor, nn

from ...._compat.modules import children_of
from ....block.attention import GATE, Attention, BorrowingAttention
from ....ops._gated_norm import gated_norm
from ....ops._rope import PAIRINGS, RopeTables, in_halves, is_interleaved, rotate
from ....ops._self_attention import Heads, attend
from ...core.calls import Arguments, Result, as_result
from ...core.declined import Declined
from ...core.layer_context import LayerContext
from ...core.patch import is_plain, parameter
from ...probing import stand_in
from ...probing.compare import exchanges_alike
from ...probing.fingerprint import verdict
from .. import norm
from ..block import BranchForm
from ..mixer import MixerProbe, MixerSignature, MixerStrategy
from ..norm import FusedNorm
from ..shared_keys import SharedKeys, ways_of_sharing

# Names only propose a reading of the module. Its behaviour decides.
_PROJECTIONS = (
    (("q_proj", "k_proj", "v_proj"), "o_proj"),
    (("q_proj", "k_proj", "v_proj"), "dense"),
    (("q_proj", "k_proj", "v_proj"), "out_proj"),
    (("qkv_proj",), "o_proj"),
    (("query_key_value",), "dense"),
    (("Wqkv",), "out_proj"),
    (("c_attn",), "c_proj"),
    (("q_proj", "k_proj"), "o_proj"),
)
_BORROWING = ((("q_proj",), "o_proj"),)
_HEAD_NORMS = ("q_norm", "k_norm", "v_norm")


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
    norms: int = 0  # So many of q, k and v have a norm.
    sharing: SharedKeys | None = None

    @property
    def borrows(self) -> bool:
        return self.sharing is not None and self.sharing.reads is not None

    @property
    def is_ordinary(self) -> bool:
        return self.sharing is None and self.norms < 3 and len(self.inputs) != 2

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
        kind = BorrowingAttention if self.borrows else Attention
        return None if None in norms else kind(heads, norms, self.qk_norms == "wide", sinks)

    def run(self, module: Any, arguments: Arguments, context: LayerContext) -> Tensor:
        x, options = arguments.x, context.options
        taken = [] if self.sharing is None else self.sharing.taken(arguments, context.layout)
        parts = self.heads.split([*(getattr(module, name)(x) for name in self.inputs), *taken])
        for number, name in enumerate(_HEAD_NORMS[: self.norms]):
            part = parts[number]
            rows = part if self.qk_norms == "head" else part.flatten(2)
            parts[number] = getattr(module, name)(rows).view(part.shape)
        q, k, v, *gates = (part.flatten(0, 1) for part in parts)
        if tables := self.rope_tables(context, arguments):
            cos, sin = tables.per_token(len(q))
            pair = (t[None].transpose(1, 2) for t in (q, k[:, :1].detach() if self.borrows else k))
            backend = options.backend if options.rope else "torch"
            turned = rotate(next(pair), next(pair), cos[None], sin[None], tables.interleaved, backend)
            q, own = (t.transpose(1, 2).squeeze(0) for t in turned)
            k = k if self.borrows else own
        if self.sharing is not None:
            self.sharing.leave(arguments, x, (k, v))
        sinks = None if self.sinks is None else getattr(module, self.sinks)
        mixed = attend(q, k, v, context.heads(self.heads), context.layout.segments, options.backend, sinks)
        for gate in gates:
            mixed = gated_norm(mixed, gate, None, GATE.eps, GATE.kind, options.backend)
        return getattr(module, self.output)(mixed.view(*x.shape[:2], -1))


def _forms(
    module: Any, real: nn.Module, arguments: Arguments, windows: list[int], sharing: SharedKeys | None
) -> Iterator[AttentionForm]:
    """Yields what a stand-in might be, given the arguments that its layer passes."""
    linears, weights = stand_in.linear_children(module), stand_in.own_weights(module)
    borrows = sharing is not None and sharing.reads is not None
    known = _BORROWING if borrows else _PROJECTIONS
    found = next(((x, y) for x, y in known if {*x, y} == linears.keys()), None)
    size = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
    if found is None or type(size) is not int or len(weights) > 1:
        return
    norm_names = tuple(takewhile(lambda name: children_of(module).get(name) is not None, _HEAD_NORMS))
    norm_names = norm_names[:1] if borrows else norm_names if len(norm_names) > 1 else ()
    if len(found[0]) == 2 and not norm_names:  # The block might stack the two, and take them for all three.
        return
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
    if clip and borrows:
        return
    bias, slopes = arguments.get("position_bias"), None
    if isinstance(bias, Tensor) and bias.ndim == 3 and bias.shape[2] > 1:
        slopes = tuple((bias[:, 0, -1] - bias[:, 0, -2]).tolist())
    q_width = linears[found[1]][0]
    gated = len(found[0]) == 3 and linears[found[0][0]][1] == 2 * q_width
    for norms, pairing, by_head, cap, window in product(
        ("head", "wide") if norm_names else (None,),
        (*PAIRINGS, None) if type(arguments.get("position_embeddings")) is tuple else (None,),
        (False, True) if len(found[0]) == 1 and not borrows else (False,),
        dict.fromkeys((softcap, None)),  # Some of transformers' attention functions leave the cap out.
        (None, *windows),
    ):
        heads = Heads(size, q_width, float(scale), clip, window, slopes, cap and float(cap), by_head, gated)
        sinks = weights[0] if weights else None
        yield AttentionForm(*found, heads, norms, forms, pairing, sinks, len(norm_names), sharing)


@dataclass(frozen=True)
class FusedAttention(MixerStrategy):
    """Our RoPE and attention run between the module's own projections."""

    form: AttentionForm
    is_attention = takes_boundaries = takes_trees = True

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy | None:
        call, windows = probe.call, list(probe.context.windows or ())
        if call.counts_positions:
            return None
        ways = ways_of_sharing(call) if call.shares_state else [None]
        forms = (x for way in ways for x in _forms(call.module, probe.real, call.arguments, windows, way))
        found = probe.first(map(cls, forms))
        if found is None or not call.shares_state:
            return found
        run = partial(found.run, probe.signature, probe.context, call.module)
        return found if exchanges_alike(probe.context, call, run) else None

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
