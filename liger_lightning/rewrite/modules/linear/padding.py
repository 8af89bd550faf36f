"""This module says whether a linear layer, with any adapter or code in it, can take the real tokens alone."""

import torch
from torch import nn

from ...._compat.modules import children_of, parameters_of
from ...core.declined import Declined
from ...core.patch import require_unpatched
from ...probing import stand_in
from ...probing.branches import require_no_branch
from ...probing.code import class_of, first_foreign, require_stateless
from ...probing.fingerprint import class_verdict, down_to_linears, verdict
from ...probing.probe import any_failure_declines, is_close, keeping_nothing, mark, set_mode

_BATCH = (2, 3)


def _mixes_tokens(module: nn.Module, settings: str = "") -> bool:
    """Returns whether one token's output depends on the others. `settings` only keys the cached verdict."""

    twin, (inputs, _) = stand_in.StandInMaker().opened(module), stand_in.widths(module) or (0, 0)
    set_mode(twin, False)
    x = torch.randn(*_BATCH, inputs)
    others = torch.randn_like(x) * 50
    others[0, 0] = x[0, 0]
    with any_failure_declines():
        if not is_close(twin(others)[0, 0], twin(x)[0, 0], 1e-5):
            return True
        # What a training call leaves in a buffer is a statistic of the batch.
        set_mode(twin, True)
        marks = mark(buffers := list(twin.buffers()))
        twin(x)
        return not marks == mark(buffers) == mark(list(twin.buffers()))


def _foreign_mixes_tokens(module: nn.Module) -> bool:
    twin, (inputs, _) = stand_in.StandInMaker().opened(module), stand_in.widths(module) or (0, 0)
    with keeping_nothing(twin):
        for training in (False, True):
            set_mode(twin, training)
            require_no_branch(twin, (torch.randn(*_BATCH, inputs),), {}, _BATCH, is_replaced=False)
    return _mixes_tokens(module)


def require_tokenwise(module: nn.Module, may_be_foreign: bool = True) -> None:
    """Declines a linear layer unless it treats each token alone, and alike in every batch."""
    children, state = children_of(module), vars(module)
    variants = [x for name, x in state.get("lora_variant", {}).items() if not state["use_dora"].get(name)]
    # A quantised layer's kernels must not be given random bytes.
    is_dense = all(x.is_floating_point() for x in parameters_of(module).values() if x is not None)
    try:
        parts = list(down_to_linears(module)) if may_be_foreign else []
        if first_foreign(parts) is not None:
            for part in parts:
                require_unpatched(part)
            require_stateless(parts)
            if not is_dense:
                raise Declined("its weights are of a kind that a probe cannot make")
            mixes = verdict(_foreign_mixes_tokens, module)
        elif is_dense and "base_layer" in children and ("lora_A" not in children or variants):
            choices = [x for own in state.values() if type(own) is dict for x in own.values()]
            settings = repr([*map(type, variants), *(x for x in choices if type(x) is str)])
            mixes = (
                class_verdict(_mixes_tokens, module, settings) is not False
            )  # A failed probe shows nothing.
        else:
            mixes = False
        if mixes:
            raise Declined("it mixes tokens, those of the padding too")
    except Declined as reason:
        raise Declined(f"{class_of(module).__name__} needs the whole batch: {reason}") from None
