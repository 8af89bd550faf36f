"""This module finds out whether a model can be decoded on our ops, and as a CUDA graph."""

import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._compat.modules import COLLECTIONS, children_of, is_streamed
from ..ops._attention import Segments
from ..ops._precision import matmul_dtype
from ..rewrite.core.calls import embedding_of
from ..rewrite.core.declined import Declined
from ..rewrite.core.hooks import any_watches, block_device, can_bypass
from ..rewrite.probing.code import class_of, first_foreign
from ..rewrite.runtime.backbone import FusedBackbone
from .passes import HOOKED, Passes
from .request import Request
from .wrapped import weights_of

PROBED_TOKENS = 8
_TF32_EPS = 2**-10  # A GPU may multiply fp32 in this precision.


class Evidence(NamedTuple):
    """A model has passed the probe in this `state`. `captured` has the kinds of step captured since."""

    state: Hashable
    captured: set[Hashable]


_passed: "weakref.WeakKeyDictionary[FusedBackbone, Evidence]" = weakref.WeakKeyDictionary()


def require_decodable(passes: Passes, request: Request, is_all_known: bool) -> Evidence:
    """Raises `Declined` with the reason. With `is_all_known`, no hook or foreign code can have changed."""
    modules, plan, watched = passes.modules, passes.plan, passes.fused.watched
    if any(map(is_streamed, modules)):
        raise Declined("its weights are streamed from the host")
    if any(weight.device != request.device for weight in weights_of(modules)):
        raise Declined("its weights are not all on one device")
    for layer, own in watched.layers(passes.backbone):
        for mixer in own.mixers:
            if not mixer.strategy.can_decode(module := children_of(layer)[mixer.name], mixer.signature):
                raise Declined(f"we have no decoding step for {type(module).__name__}")
    if any_watches(watched.hooks_in_use):
        raise Declined(HOOKED)
    if watched.linear_needs_padding:
        raise Declined(watched.linear_needs_padding)
    if plan.validates_masks or not plan.skips_mask:
        raise Declined("its own code needs its attention masks")
    if max(map(len, request.prompts)) + request.steps > (limit := steady_positions(modules)):
        raise Declined(f"its RoPE changes once a sequence has {limit:,} tokens, and these may have more")
    state = watched.revision, tuple(map(id, modules))
    if not is_all_known or passes.fused not in _passed or _passed[passes.fused].state != state:
        _require_tokenwise(passes, request.device)
        _passed[passes.fused] = Evidence(state, set())
    return _passed[passes.fused]


def probe_ids(model: nn.Module, device: torch.device | str) -> Tensor:
    words = getattr(embedding_of(model), "num_embeddings", 64)
    return (7 * torch.arange(PROBED_TOKENS, device=device) + 11) % words


def _require_tokenwise(passes: Passes, device: torch.device) -> None:
    """Shows that only our ops look across tokens, and that positions come from `position_ids`.

    Our ops get the same sequence twice. The model's own code gets it first as it would in training, and then
    as a decoding step gives it tokens: each in a row of its own. So both round alike.
    """
    positions = torch.arange(PROBED_TOKENS, device=device)
    ids = probe_ids(passes.model, device)
    bounds = torch.arange(2, dtype=torch.int32, device=device) * PROBED_TOKENS
    segments = Segments(bounds, (PROBED_TOKENS,), PROBED_TOKENS, None, False)
    try:
        usual = passes.usual_logits(ids, segments)[1:]
        apart = passes.logits(ids, positions, segments, positions[1:])
    except (Declined, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Declined(f"its forward fails on one token without a mask ({error!r:.200})") from error
    if not agree(passes.model, usual, apart):
        raise Declined("its own code gives other logits for a token alone than for that token in its row")


def agree(model: nn.Module, usual: Tensor, other: Tensor) -> bool:
    """Returns whether two sets of logits differ by no more than a few of the model's roundings."""
    weight = next(x for x in embedding_of(model).parameters() if x.is_floating_point())
    tolerance = 4 * max(torch.finfo(matmul_dtype(weight)).eps, _TF32_EPS)
    return usual.shape == other.shape and distance(usual, other) <= tolerance


def distance(usual: Tensor, other: Tensor) -> float:
    """Returns how far two sets of logits are apart, as a share of the first's spread."""
    # Some models switch tokens off with a huge logit, which would drown the others.
    usual, other = (x.float().log_softmax(1).clamp_min(-100) for x in (usual, other))
    spread = usual - usual.mean(1, keepdim=True)
    return float((usual - other).norm() / spread.norm().clamp_min(1e-30))


def steady_positions(modules: list[nn.Module]) -> float:
    """Returns up to what length the angles of a position do not depend on the length of its sequence."""
    kinds = {module: str(vars(module).get("rope_type")) for module in modules}
    configs = [x.config for x, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]
    return min((limit for config in configs for limit in _limits(vars(config))), default=float("inf"))


def _limits(settings: Mapping[str, object]) -> Iterator[int]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _limits(value)
        elif str(name).endswith("max_position_embeddings") and isinstance(value, int):
            yield value


def unknown_code(modules: list[nn.Module], device: torch.device) -> str | None:
    """Returns why a replay, which runs no Python, might leave something out."""
    modules = [x for x in modules if type(x) not in COLLECTIONS]  # Most are peft's, and none is ever called.
    if (module := first_foreign(modules)) is not None:
        return f"a replay would skip the code of {class_of(module).__name__}, which is not a known library's"
    token = block_device.set(device)
    try:
        return None if all(map(can_bypass, modules)) else "a replay would skip a hook. Remove it"
    finally:
        block_device.reset(token)
