"""This module runs causal attention within segments of a flat run of tokens, on the best back end for it.

There is no autograd here: the fused block calls both directions itself, with autocast off. q is (tokens,
heads, size), and k and v are (tokens, kv_heads, size). A query sees the keys of its segment up to itself
whose column is less than `window` before its own, with a bias of -slope times that distance. A soft
cap applies to the scaled scores, before the bias. Segments that are the nodes of a prefix tree go on from
their ancestors, as if those came just before them.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import kernels
from .._compat import attention as built_in
from ..kernels.attention_tree import TreeTables
from . import _backend
from ._attention_plain import PlainAttention
from ._backend import use_triton
from ._cache import Cache
from ._rows import Copies

# On Hopper, our kernel beats torch's flash attention at these head sizes, and cuDNN up to this length.
_OURS_BEATS_CUDNN_UP_TO = {64: 2048, 128: 0}
# By head size, the mean length of a segment from which the kernels in Gluon run.
_HOPPER_FROM = {64: 2048, 128: 1024, 256: 1024}
# By head size, the keys of all heads from which they run. With fewer, backward leaves much of the card idle.
_HOPPER_LEAST_KEYS = {256: 12288}
# Their launches take the host 0.6 ms more for a layer, which a smaller batch might have to wait for.
_HOPPER_LEAST_TOKENS = 4096


@dataclass(frozen=True)
class Segments:
    """Says where the sequences lie in a flat run of tokens."""

    cu_seqlens: Tensor  # int32, on the device: n + 1 cumulative offsets, from 0 to the number of tokens.
    lengths: tuple[int, ...]
    longest: int
    columns: Tensor | None  # int32: each token's original column, rising in a segment. None if consecutive.
    steady: bool  # All lengths are equal and the shape recurs, so cuDNN's planning for it will pay.
    # A CUDA graph will replay the work with other `cu_seqlens`, some of them empty. Only the sum of `lengths`
    # is then true, and `longest` is a bound.
    replayed: bool = False
    shares: "Shares | None" = None  # These tokens are one rank's share of a longer run.
    cache: Cache | None = None  # The pass is one of decoding, and the mixers remember its tokens there.
    tree: "PrefixTree | None" = None  # The segments are its nodes, and `longest` is its longest path.

    @property
    def attended(self) -> tuple[int, ...]:
        """Returns the lengths of the sequences that attention runs over."""
        if self.tree is not None and self.tree.examples is not None:
            return self.tree.examples.segments.lengths
        return self.lengths if self.shares is None else self.shares.whole.lengths


class Examples(NamedTuple):
    """These are the examples of a prefix tree, each with all its tokens."""

    segments: Segments
    copies: Copies


class PrefixTree(NamedTuple):
    """It says which segments go on from others. A CUDA graph has the tables alone."""

    tables: TreeTables
    parents: tuple[int, ...] = ()
    examples: Examples | None = None


class Shares(NamedTuple):
    """The ranks of `group` hold equal runs of the tokens of `whole`, in their order."""

    group: "dist.ProcessGroup"
    whole: Segments


class Scoring(NamedTuple):
    """Says how a query and a key make a score.

    `sinks` is one more score for each head, whose value is zero.
    """

    scale: float
    window: int | None = None
    slopes: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


class AttentionInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    segments: Segments
    scoring: Scoring


class Traits(NamedTuple):
    """These facts about one call are worked out once, for all the back ends that ask."""

    backend: str  # This is the user's choice.
    capability: tuple[int, int]
    has_kernel: bool  # Our kernel can run it.
    is_tuned: bool  # Our kernel can run it, and beats torch's flash attention on this card and head size.
    is_unusual: bool  # None of torch's kernels offers its scores or its mask.
    suits_flash: bool


class TorchAttention:
    """This runs SDPA on one segment at a time. Each faster back end overrides its three methods."""

    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        return True

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        """Returns the output, and then what `backward` needs as `saved`."""
        q, k, v, segments, scoring = inputs
        if segments.replayed:
            raise RuntimeError("this attention has no kernel that reads its boundaries on the device")
        return [PlainAttention(segments.lengths, segments.columns, *scoring).forward(q, k, v)]

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        q, k, v, segments, scoring = inputs
        return PlainAttention(segments.lengths, segments.columns, *scoring).backward(dy, q, k, v)


class CudnnAttention(TorchAttention):
    """cuDNN plans for each shape, so it takes dense batches whose shape recurs."""

    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        q, k, v, segments, scoring = inputs
        return (
            traits.suits_flash
            and segments.steady
            and not (traits.is_tuned and segments.longest <= _OURS_BEATS_CUDNN_UP_TO[q.shape[2]])
            and scoring.window is None
            and q.shape[2] <= 128
            and built_in.torch_picks_cudnn(q, k, v, segments.longest, scoring.scale)
        )

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        q, k, v, segments, scoring = inputs
        return built_in.cudnn_forward(q, k, v, segments.longest, scoring.scale)

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        q, k, v, segments, scoring = inputs
        return built_in.cudnn_backward([dy.contiguous(), q, k, v, y], saved, segments.longest, scoring.scale)


class TritonAttention(TorchAttention):
    """Our kernel takes what it is tuned for, and what flash attention cannot run."""

    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        if traits.suits_flash:
            return traits.is_tuned
        return traits.has_kernel and (
            (inputs.q.itemsize == 2 and inputs.q.is_cuda)
            or (traits.is_unusual and traits.backend == "triton")
            or inputs.segments.replayed
        )

    def _launches(self, inputs: AttentionInputs) -> "kernels.attention.Attention":
        q, k, v, segments, scoring = inputs
        tables = None if segments.tree is None else segments.tree.tables
        return kernels.attention.Attention(q, k, v, segments.cu_seqlens, segments.columns, tables, *scoring)

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        return self._launches(inputs).forward()

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        return self._launches(inputs).backward(dy, y, saved[0])


class HopperAttention(TritonAttention):
    """Our kernels in Gluon take long segments with plain scores. They save what the kernel above saves."""

    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        q, k, _, segments, scoring = inputs
        return (
            traits.has_kernel
            and q.itemsize == 2
            and q.shape[0] >= _HOPPER_LEAST_TOKENS
            and q.shape[0] >= _HOPPER_FROM.get(q.shape[2], math.inf) * len(segments.lengths)
            and k.shape[0] * k.shape[1] >= _HOPPER_LEAST_KEYS.get(q.shape[2], 0)
            and not (traits.is_unusual or segments.replayed or scoring.window)
            and _backend.runs_gluon(q.device)
        )

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        q, k, v, segments, scoring = inputs
        return kernels.attention_hopper.forward(q, k, v, segments.cu_seqlens, scoring.scale)

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        q, k, v, segments, (scale, *_) = inputs
        # This pass sums q's gradient in no fixed order, in a buffer of fp32. The slower one does neither.
        if not torch.are_deterministic_algorithms_enabled():
            with suppress(torch.OutOfMemoryError):
                return kernels.attention_hopper.backward(dy, q, k, v, y, saved[0], segments.cu_seqlens, scale)
        return super().backward(inputs, dy, y, saved)


class RepeatedAttention(TorchAttention):
    """Where our kernel cannot run a prefix tree, each example gets a passing copy of its tokens."""

    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        return inputs.segments.tree is not None

    def _examples(self, inputs: AttentionInputs) -> Examples:
        tree = inputs.segments.tree
        if tree is None or tree.examples is None:
            raise RuntimeError("this attention has no kernel that reads a prefix tree on the device")
        return tree.examples

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        segments, copies = self._examples(inputs)
        q, k, v = (copies.repeat(x) for x in inputs[:3])
        y, saved = attention_forward(q, k, v, segments, inputs.scoring, "torch")
        return [copies.take(y), *saved]

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        segments, copies = self._examples(inputs)
        q, k, v, y = (copies.repeat(x) for x in (*inputs[:3], y))
        dq, dk, dv, *rest = attention_backward(copies.place(dy), q, k, v, y, saved, segments, inputs.scoring)
        return [copies.take(dq), copies.sum(dk), copies.sum(dv), *rest]


class FlashAttention(TorchAttention):
    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        return traits.suits_flash

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        q, k, v, segments, (scale, window, *_) = inputs
        return built_in.flash_forward(q, k, v, segments.cu_seqlens, segments.longest, scale, window)

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        q, k, v, segments, (scale, window, *_) = inputs
        return built_in.flash_backward(
            [dy, q, k, v, y], saved, segments.cu_seqlens, segments.longest, scale, window
        )


class EfficientAttention(TorchAttention):
    """torch's memory-efficient kernel serves the widest heads and the oldest cards. It groups no heads."""

    def supports(self, inputs: AttentionInputs, traits: Traits) -> bool:
        q, segments, capability = inputs.q, inputs.segments, traits.capability
        has_dtype = capability >= (8, 0) or (capability > (0, 0) and q.dtype == torch.float16)
        is_usual = not (traits.is_unusual or segments.replayed)
        return q.itemsize == 2 and has_dtype and is_usual and _is_aligned(q, segments)

    def forward(self, inputs: AttentionInputs) -> Sequence[Tensor]:
        q, k, v, segments, (scale, window, *_) = inputs
        k, v = _ungrouped(k, q), _ungrouped(v, q)
        return built_in.efficient_forward(q, k, v, segments.cu_seqlens, segments.longest, scale, window)

    def backward(
        self, inputs: AttentionInputs, dy: Tensor, y: Tensor, saved: Sequence[Tensor]
    ) -> list[Tensor]:
        q, k, v, segments, (scale, window, *_) = inputs
        tensors = [dy.contiguous(), q, _ungrouped(k, q), _ungrouped(v, q), y]
        dq, *grads = built_in.efficient_backward(
            tensors, saved, segments.cu_seqlens, segments.longest, scale, window
        )
        return [dq, *(grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in grads)]


BACKENDS = (
    CudnnAttention(),
    HopperAttention(),
    TritonAttention(),
    RepeatedAttention(),
    FlashAttention(),
    EfficientAttention(),
    TorchAttention(),
)
# Backward must use forward's back end, whatever SDPA's settings are by then. Only tensors can be saved, so
# its place in the list is the length of an empty one.
_MARKS = {own: torch.empty(place, 0, device="cpu") for place, own in enumerate(BACKENDS)}


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scoring: Scoring, backend: str
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the contiguous output, and the tensors that `attention_backward` needs."""
    _check(q, k, v, segments, scoring.window, scoring.slopes)
    inputs = AttentionInputs(q, k, v, segments, _without_idle_window(scoring, segments))
    chosen = backend_for(inputs, backend)
    y, *saved = chosen.forward(inputs)
    return y, (_MARKS[chosen], *saved)


def attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    y: Tensor,
    saved: Sequence[Tensor],
    segments: Segments,
    scoring: Scoring,
) -> list[Tensor]:
    """Returns the gradients of q, k, v and any sinks, in new tensors. The arguments must be forward's."""
    inputs = AttentionInputs(q, k, v, segments, _without_idle_window(scoring, segments))
    return BACKENDS[saved[0].shape[0]].backward(inputs, dy, y, saved[1:])


def backend_for(inputs: AttentionInputs, backend: str) -> TorchAttention:
    q, k, v, segments, scoring = inputs
    has_kernel = use_triton(backend, q)
    is_degenerate = not (q.numel() and scoring.scale > 0)  # No kernel takes these.
    if is_degenerate and segments.tree is None:
        return BACKENDS[-1]
    size, capability = q.shape[2], _backend.capability(q.device)
    # The memory-efficient kernel serves wider heads, but a replay needs ours.
    widest = 512 if segments.replayed and q.itemsize == 2 else 256
    has_kernel = has_kernel and not is_degenerate and size <= widest and _backend.triton_multiplies(q.device)
    is_tuned = has_kernel and capability[0] == 9 and size in _OURS_BEATS_CUDNN_UP_TO
    shapes_scores = not (scoring.slopes is scoring.softcap is scoring.sinks is None)
    has_gaps = scoring.window is not None and segments.columns is not None
    is_unusual = shapes_scores or has_gaps or segments.tree is not None
    suits_flash = q.itemsize == 2 and not is_unusual and fits_flash(q, k, v, segments, capability)
    traits = Traits(backend, capability, has_kernel, is_tuned, is_unusual, suits_flash)
    for implementation in BACKENDS:
        if implementation.supports(inputs, traits):
            break
    return implementation


def _ungrouped(x: Tensor, q: Tensor) -> Tensor:
    return x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1).flatten(1, 2).contiguous()


def _check(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, slopes: Tensor | None
) -> None:
    tokens, heads, size = q.shape
    if not (k.shape == v.shape == (tokens, k.shape[1], size) and heads % k.shape[1] == 0):
        raise ValueError(f"Attention got q, k and v of shapes {q.shape}, {k.shape} and {v.shape}.")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"Attention got q, k and v as {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one.")
    if sum(segments.lengths) != tokens:
        raise ValueError(f"Attention got {tokens} tokens, but segments of {sum(segments.lengths)} in all.")
    if window is not None and window < 1:
        raise ValueError(f"window={window} must be 1 or more.")
    if slopes is not None and (slopes.shape != (heads,) or slopes.dtype != torch.float32):
        raise ValueError(f"slopes must be {heads} float32 values, not {slopes.shape} of {slopes.dtype}.")


def _without_idle_window(scoring: Scoring, segments: Segments) -> Scoring:
    """Drops a window that hides nothing, since more back ends can then run."""
    idle = scoring.window is not None and segments.columns is None and scoring.window >= segments.longest
    return scoring._replace(window=None) if idle else scoring


def _is_aligned(x: Tensor, segments: Segments) -> bool:
    (tokens, _, size), (row, head, column) = x.shape, x.stride()
    return (
        column == 1
        and (size | row | head | int(x.storage_offset())) % 8 == 0
        and tokens * row < 2**31
        and len(segments.lengths) < 2**16  # Segments are a dimension of torch's grids.
    )


def fits_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, capability: tuple[int, int]) -> bool:
    return (
        capability >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
        # Other cards lack the shared memory for backward.
        and q.shape[2] <= (256 if capability in ((8, 0), (9, 0)) else 192)
        and segments.longest > 1  # A lone query takes a decoding path.
        and all(_is_aligned(x, segments) for x in (q, k, v))
    )
