"""This module has the steps of recognition that recurrent mixers share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

from torch import nn

from ...._compat.modules import children_of, parameters_of
from ...._compat.optional_kernels import in_pytorch
from ...._compat.wrappers import unwrapped
from ....ops._gated_norm import gated_norm
from ...core.declined import Declined
from ...probing import stand_in
from ...probing.code import class_of, code_of
from ...probing.fingerprint import fingerprint
from ...probing.probe import agrees, observe, observe_module, sample
from ..norm import epsilons
from .form import CONVOLUTION, NORM, RecurrentForm
from .shortcuts import Shortcuts

_Form = TypeVar("_Form", bound=RecurrentForm)


@contextmanager
def in_plain_pytorch(mixers: Iterable[nn.Module], in_a_probe: bool) -> Iterator[None]:
    """Makes these mixers run transformers' PyTorch code, even where a package of kernels is installed.

    Such kernels take no stand-in on a CPU, spend minutes tuning, and may refuse their backward pass.
    """
    kinds = set(map(class_of, mixers))
    functions = [value for kind in kinds for *_, value in code_of(kind).bindings]
    with in_pytorch(functions), Shortcuts() if kinds and in_a_probe else nullcontext():
        yield


def has_a_convolution(module: nn.Module) -> bool:
    convolution = children_of(module).get(CONVOLUTION)
    return convolution is not None and type(unwrapped(convolution)) is nn.Conv1d


def mixer_stand_in(module: nn.Module, channels: int, norm_width: int, vectors: dict[str, int]) -> Any:
    """Returns the mixer's stand-in.

    Its weights' shapes come from the settings, since FSDP1 may hide the real ones.
    """
    twin = stand_in.shell(module)
    for name, widths in stand_in.linear_children(module).items():
        children_of(twin)[name] = stand_in.LowRankLinear(
            *widths, stand_in.has_bias(children_of(module)[name])
        )
    real = unwrapped(children_of(module)[CONVOLUTION])
    stand_in.require_only(real, ("weight", "bias"))
    convolution = children_of(twin)[CONVOLUTION] = stand_in.shell(real)
    if (convolution.groups, convolution.out_channels) != (channels, channels):
        raise Declined("its convolution does not take each channel on its own")
    shapes = {"weight": (channels, 1, *convolution.kernel_size), "bias": (channels,)}
    parameters_of(convolution).update(
        {n: stand_in.random_weight(*shapes[n]) for n in stand_in.own_weights(real)}
    )
    if children_of(module).get(NORM) is not None:
        stand_in.require_only(real := unwrapped(children_of(module)[NORM]), ("weight",))
        norm = children_of(twin)[NORM] = stand_in.with_vectors(real, norm_width)
        children_of(norm).update({n: stand_in.of(x) for n, x in real.named_children()})
    others = {name: x for name, x in module.named_children() if name not in children_of(twin)}
    children_of(twin).update({name: stand_in.of(child) for name, child in others.items()})
    parameters_of(twin).update({name: stand_in.random_weight(size) for name, size in vectors.items()})
    return twin


def gated_norms(norm: nn.Module, groups: int, size: int, kinds: Iterable[str]) -> Iterator[tuple[str, float]]:
    """Yields each gate and eps with which our gated norm, on `groups` of this size, is that stand-in."""
    # Small values show eps, and large ones show a clamp.
    shape = (3, groups * size)
    inputs = [(sample(*shape, scale=x), sample(*shape, scale=max(x, 1))) for x in (1e-4, 1, 1e4)]
    leaves = [[*pair, *norm.parameters()] for pair in inputs]
    seen = [observe_module(norm, own[:2], own) for own in leaves]

    def ours(own: list[Any], eps: float, kind: str) -> object:
        x, gate = (x.view(-1, groups, size) for x in own[:2])
        return gated_norm(x, gate, own[2], eps, kind, "torch").flatten(1)

    for kind in kinds:
        for eps in epsilons(norm):
            pairs = zip(seen, leaves, strict=True)
            if all(agrees(theirs, partial(ours, own, eps, kind), own) for theirs, own in pairs):
                yield kind, eps


_latest: dict[Hashable, RecurrentForm] = {}


def probed_or_tried(module: nn.Module, twin: nn.Module, width: int, probe: Callable[[], _Form]) -> _Form:
    """Returns the mixer's form. Layers that differ only in number get one whole probe, and a trial each."""
    kind = fingerprint(module, indices=False)
    with in_plain_pytorch([module], in_a_probe=True):
        if kind not in _latest or not _passes_a_trial(_latest[kind], twin, width):
            found = probe()
            _latest.clear()
            _latest[kind] = found
    return cast(_Form, _latest[kind])


def _passes_a_trial(fused: RecurrentForm, twin: nn.Module, width: int) -> bool:
    x = sample(1, 5, width)
    leaves = [x, *twin.parameters()]
    return agrees(observe(partial(twin, x), leaves), partial(fused, twin, "torch", x), leaves, 1e-4)
