"""This module reads the blocks' weights before a forward waits for its batch, while the device is busy.

After that wait the device idles until the host launches a layer, so the host should have little left to do.
"""

from torch import nn

from ..._compat.graphs import is_observed
from ..._compat.modules import is_sharded
from ..core.auditing import current_audit
from ..core.calls import embedding_of
from ..core.hooks import any_must_run, can_bypass
from ..core.layer_context import ReadAhead
from ..discovery.plans import layers_at
from ..discovery.watched import WatchedBackbone
from .layer import user_checkpoints


def leaves_weights_alone(backbone: nn.Module, watched: WatchedBackbone) -> bool:
    """Returns whether nothing before the layers can change a weight, but for `watched.hooks_in_use`."""
    return not watched.has_foreign_code and all(map(can_bypass, embedding_of(backbone).modules()))


def _is_called_directly(layer: nn.Module, listed: nn.Module) -> bool:
    """Returns whether nothing runs between the backbone's call of `listed` and the layer's block.

    FSDP1 and accelerate put the weights in place there, without a hook of torch's. A checkpoint's function
    may be anyone's, and a selective one must see the same operators in both of its runs.
    """
    return layer is listed and can_bypass(layer) and not (is_sharded(layer) or user_checkpoints(layer))


def read_ahead(backbone: nn.Module, watched: WatchedBackbone) -> ReadAhead:
    """Returns nothing if anyone else's code would run before the last layer, since it could change them."""
    if watched.plan is None or any_must_run(watched.hooks_in_use) or current_audit.get():
        return {}
    if is_observed() or user_checkpoints(backbone) or not leaves_weights_alone(backbone, watched):
        return {}
    layers, listed = list(watched.layers(backbone)), layers_at(backbone, watched.plan.path)
    if not all(map(_is_called_directly, (layer for layer, _ in layers), listed)):
        return {}
    return {
        (id(pattern), id(layer)): pattern.weights(layer)
        for layer, plan in layers
        for pattern in (plan.whole.patterns if plan.whole else ())
    }
