"""This module decides whether a batch's common openings are computed once.

Equal ids must be shown to give equal values, and to be the same function of the weights. So only libraries'
own code may lie between the ids and the last layer, with no hook and no random numbers.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from torch import Tensor, nn

from ..._compat.modules import children_of, hooks_of
from ..._compat.transformers import only_requires_grad
from ..._compat.wrappers import unwrapped
from ..core.batch_info import BatchInfo
from ..core.calls import Arguments, embedding_of, parameter_names
from ..core.declined import Declined
from ..core.forward_context import ForwardContext, asks_for
from ..core.hooks import any_watches
from ..core.masks import GivenMasks
from ..core.options import Options
from ..core.patch import foreign_patch
from ..core.prefixes import Prefixes
from ..core.reasons import NotShared
from ..discovery.plans import BackbonePlan
from ..discovery.sharing import SharingPlan, examine_sharing
from ..discovery.watched import WatchedBackbone
from ..probing.code import class_of, first_foreign
from ..probing.fingerprint import verdict
from ..probing.origin import has_foreign_wrapper
from .call_info import extra_arguments, other_inputs


class PrefixSharing:
    """It keeps what is known of one backbone, which holds until that is probed again."""

    def __init__(self, watched: WatchedBackbone, options: Options) -> None:
        self.watched, self.options = watched, options
        self._revision = 0
        self._plan: SharingPlan | str = ""
        self._dropouts: list[nn.Module] = []

    def choose(
        self,
        backbone: nn.Module,
        arguments: Arguments,
        caller: ForwardContext,
        batch: BatchInfo,
        masks: GivenMasks | None,
    ) -> Prefixes | str:
        """Returns what the batch's examples share, or the words for why they share nothing."""
        if not (self.options.share_prefixes and self.options.unpad):
            return NotShared.OFF.words()
        if batch.tokens is None:
            return _why_unread(arguments, batch).words()
        if batch.has_holes:
            return NotShared.HOLES.words()
        # Most batches end here, before any look at the model.
        if not (prefixes := batch.prefixes(batch.positions is None)).are_worth_sharing:
            return NotShared.FEW.words()
        try:
            _require_plain_inputs(backbone, arguments, caller)
            on_the_way = self._plain_modules(backbone, caller)
            plan = self._learn(backbone)
            drawing = (x for x in (*self._dropouts, *_dropouts(on_the_way)) if x.p)
            for module in chain(drawing, (_at(backbone, path) for path in plan.random_modules)):
                if module.training:
                    raise Declined(NotShared.RANDOM.words(class_of(module).__name__))
            self._require_causal(arguments.get("attention_mask"), masks)
        except Declined as reason:
            return str(reason)
        # A wrapper may keep the caller's positions from a backbone, which then counts columns.
        counts = arguments.get("position_ids") is None and "position_ids" in parameter_names(backbone)
        if (plan.needs_same_column or counts) and batch.positions is not None:
            prefixes = batch.prefixes(True)
        return prefixes if prefixes.are_worth_sharing else NotShared.FEW.words()

    def _plain_modules(self, backbone: nn.Module, caller: ForwardContext) -> list[nn.Module]:
        """Returns the modules that the ids pass and that no watch follows. It declines hooks and patches."""
        embedding = embedding_of(backbone)
        found = [backbone, *(embedding.modules() if embedding else ())]
        if caller.tokens is not None and caller.model is not None:
            found += _outside(caller.model, backbone)
            _require_own_code([caller.model])  # Its hooks have run before the ids were read.
        _require_own_code(found)
        for module in found:
            tables = [{n: x for n, x in own.items() if not only_requires_grad(x)} for own in hooks_of(module)]
            if any_watches(tables) or has_foreign_wrapper(module):
                raise Declined(NotShared.HOOKED.words(class_of(module).__name__))
        if any_watches(self.watched.hooks_in_use):
            raise Declined(NotShared.HOOKED.words("a layer"))
        return found

    def _learn(self, backbone: nn.Module) -> SharingPlan:
        if self._revision != self.watched.revision:
            assert self.watched.plan is not None
            try:
                self._plan = self._examine(backbone, self.watched.plan)
            except Declined as reason:
                self._plan = str(reason)
            self._revision = self.watched.revision
        if isinstance(self._plan, str):
            raise Declined(self._plan)
        return self._plan

    def _examine(self, backbone: nn.Module, plan: BackbonePlan) -> SharingPlan:
        inside = [x for x in backbone.modules() if unwrapped(x) is x]
        _require_own_code(inside)
        try:
            if plan.validates_masks:
                raise Declined("its masks may depend on a token's column")
            found = verdict(
                examine_sharing, backbone, plan, self.watched.probe_options, self.watched.executor
            )
        except Declined as reason:
            raise Declined(NotShared.MODEL.words(str(reason))) from None
        self._dropouts = _dropouts(inside)  # A stand-in has no adapters, whose dropout is a module.
        return found

    def _require_causal(self, given: object, masks: GivenMasks | None) -> None:
        """Declines a mask that a wrapper has built, unless it is causal, in some layer's window or none."""
        if masks is None or self.watched.plan is None:
            return
        windows = self.watched.plan.windows | {None}
        for name, mask in given.items() if isinstance(given, Mapping) else [("", given)]:
            # Each window that is tried waits for the device, so the likely one comes first.
            in_order = sorted(windows, key=lambda window: (window is None) == ("sliding" in name))
            if mask is not None and not any(masks.is_usual(mask, window) for window in in_order):
                raise Declined(NotShared.OTHER_INPUTS.words("a mask that is not the causal one"))


def _require_plain_inputs(backbone: nn.Module, arguments: Arguments, caller: ForwardContext) -> None:
    given = other_inputs(arguments) if caller.tokens is None else caller.extra_inputs
    if names := [*given, *extra_arguments(arguments)]:
        raise Declined(NotShared.OTHER_INPUTS.words(names[0]))
    positions = arguments.get("position_ids")
    # Positions on several axes are not read, and a wrapper may give each row an offset of its own.
    if (
        positions is not None
        and positions.ndim == 3
        and (caller.positions is not None or caller.tokens is None or _vary(positions))
    ):
        raise Declined(NotShared.OTHER_INPUTS.words("position_ids on several axes"))
    if asks_for(backbone, arguments, "output_hidden_states"):
        raise Declined(NotShared.HIDDEN_STATES.words())


def _vary(positions: Tensor) -> bool:
    """Returns whether the rows may have different positions, as opposed to views of one row."""
    return positions.shape[1] > 1 and positions.stride(1) != 0


def _why_unread(arguments: Arguments, batch: BatchInfo) -> NotShared:
    if len(batch.real) == 1 and not batch.packed:
        return NotShared.FEW
    if (positions := arguments.get("position_ids")) is not None and positions.is_floating_point():
        return NotShared.FRACTIONS
    is_bare = arguments.get("attention_mask") is None and positions is None
    return (
        NotShared.NO_MASK if is_bare and isinstance(arguments.get("input_ids"), Tensor) else NotShared.NO_IDS
    )


def _at(module: nn.Module, path: tuple[str, ...]) -> nn.Module:
    for name in path:
        module = unwrapped(children_of(module)[name])
    return module


def _outside(module: nn.Module, backbone: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules below `module`, without a walk through the backbone's."""
    for child in module.children():
        if child is not backbone:
            yield child
            yield from _outside(child, backbone)


def _dropouts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [x for x in modules if "Dropout" in type(x).__name__ and hasattr(x, "p")]


def _require_own_code(modules: Iterable[nn.Module]) -> None:
    modules = [x for x in modules if unwrapped(x) is x]
    if (module := first_foreign(modules) or next(filter(foreign_patch, modules), None)) is not None:
        raise Declined(NotShared.FOREIGN.words(class_of(module).__name__))
