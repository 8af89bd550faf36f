"""This module fuses a vision tower's attention, where it gets all images as one run with their boundaries.

Such a module's own code waits for the device in every layer, and then takes one image at a time.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...._compat.modules import children_of
from ...._compat.tensors import BUILT_IN_SDPA, is_transformed, version_of
from ...._compat.transfers import send
from ...._compat.transformers import unknown_attention
from ....ops._attention import Segments
from ....ops._rope import rotate
from ....ops._two_way_attention import attend_both_ways
from ...core.calls import Arguments, parameter_names, tensors_in
from ...core.declined import Declined
from ...core.patch import is_plain
from ...probing import limits, stand_in
from ...probing.code import first_foreign
from ...probing.compare import TOLERANCE
from ...probing.fingerprint import verdict
from ...probing.probe import agrees, observe_module, sample
from ..leaf import LeafForm, LeafKind, probed_once

_READ = ("cu_seqlens", "position_embeddings")
# A wrapper hands these on to its tower, and attention does nothing with them.
_IDLE = {"max_seqlen", "return_dict", "use_cache", "output_hidden_states", "output_router_logits"}
_IDLE |= {"num_items_in_batch", "shift_labels"}
_PROBED_LENGTHS = (9, 1, 4)
# For each tensor of boundaries, this has its segments. So only the first layer waits for its values.
_known = WeakIdKeyDictionary()


def _segments_of(cu_seqlens: object, x: Tensor) -> Segments | None:
    """Returns None unless the boundaries cut all of x's rows into segments."""
    if not (is_plain(cu_seqlens) and cu_seqlens.ndim == 1) or cu_seqlens.is_floating_point():
        return None
    if cu_seqlens.is_inference():  # It has no version that would show a change.
        return _read_segments(cu_seqlens, x)
    key, known = (version_of(cu_seqlens), x.shape[0], x.device), _known.get(cu_seqlens)
    if known is None or known[0] != key:
        known = _known[cu_seqlens] = key, _read_segments(cu_seqlens, x)
    return known[1]


def _read_segments(cu_seqlens: Tensor, x: Tensor) -> Segments | None:
    bounds = cu_seqlens.tolist()
    lengths = tuple(end - start for start, end in pairwise(bounds))
    if not lengths or min(lengths) < 1 or (bounds[0], bounds[-1]) != (0, x.shape[0]):
        return None
    # It is a copy, since a value that held its key would never leave `_known`.
    own = cu_seqlens.to(torch.int32, copy=True).contiguous()
    return Segments(send(own, x.device), lengths, max(lengths), None, False)


@dataclass(frozen=True)
class FusedTowerAttention(LeafForm):
    """One projection makes q, k and v. They are rotated, and each patch attends to all of its image."""

    qkv: str
    output: str
    size: int
    scale: float

    def __call__(self, module: nn.Module, backend: str, /, *args: object, **kwargs: object) -> object:
        given = Arguments.of(module, args, kwargs)
        x, tables = given.x, tensors_in(given.get("position_embeddings"))
        others = (given[name] for name in given.keys() - {given.first, *_READ} - _IDLE)
        if any(other is not None and other is not False for other in others) or is_transformed():
            return NotImplemented
        if not (is_plain(x) and x.ndim == 2 and F.scaled_dot_product_attention is BUILT_IN_SDPA):
            return NotImplemented
        if len(tables) != 2 or not all(is_plain(t) and t.shape == (x.shape[0], self.size) for t in tables):
            return NotImplemented
        if (segments := _segments_of(given.get("cu_seqlens"), x)) is None:
            return NotImplemented
        children, (cos, sin) = children_of(module), (table.to(x.device)[None] for table in tables)
        q, k, v = children[self.qkv](x).reshape(x.shape[0], 3, -1, self.size).unbind(1)
        turned = rotate(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin, False, backend)
        q, k = (own[0].transpose(0, 1) for own in turned)
        return children[self.output](attend_both_ways(q, k, v, segments, self.scale).flatten(1))


def _proposed(module: nn.Module) -> FusedTowerAttention | None:
    heads = vars(module).get("num_heads")
    if type(heads) is not int or not parameter_names(module).issuperset(_READ):
        return None
    linears = stand_in.linear_children(module)
    if len(linears) != 2:
        return None
    (qkv, (_, made)), (output, (width, _)) = linears.items()
    if made != 3 * width or width % (2 * heads):
        return None
    size = width // heads
    return FusedTowerAttention(qkv, output, size, float(getattr(module, "scaling", None) or size**-0.5))


def recognise(module: nn.Module) -> FusedTowerAttention:
    form = _proposed(module)
    if form is None or unknown_attention(getattr(module, "config", module)):
        raise Declined("it is not a tower's attention that we know")
    stand_in.require_only(module, (form.qkv, form.output))
    twin = stand_in.of(module)
    if first_foreign(twin.modules()) is not None:
        raise Declined("its code is not a known library's")
    tokens, width = sum(_PROBED_LENGTHS), stand_in.linear_children(module)[form.qkv][0]
    given = {
        "cu_seqlens": torch.tensor([0, *accumulate(_PROBED_LENGTHS)], dtype=torch.int32),
        "position_embeddings": tuple(sample(2, tokens, form.size).detach()),
    }
    # The large input shows clamps and caps. Its softmax is too sharp for gradients to be compared.
    x, large = sample(tokens, width), sample(tokens, width, scale=50)
    for own, leaves, tolerance in ((x, [x], TOLERANCE), (large, [], 2e-3)):
        theirs = observe_module(twin, [own], leaves, **given)
        if not agrees(theirs, partial(form, twin, "torch", own, **given), leaves, tolerance):
            raise Declined("it is not two-way attention within each image")
    if name := limits.unshown(twin, lambda: [twin(x, **given)]):
        raise Declined(f"{name} is a limit that a probe cannot show")
    return form


def is_candidate(module: nn.Module) -> bool:
    """What this declines may still have its RoPE fused, so only what it accepts is a candidate."""
    with suppress(Declined):
        return _proposed(module) is not None and bool(verdict(recognise, module))
    return False


KIND = LeafKind("rope", is_candidate, probed_once(recognise))
