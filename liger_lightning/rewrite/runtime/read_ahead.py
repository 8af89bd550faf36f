"""This module reads the blocks' weights before a forward waits for its batch, while the device is busy.

After that wait the device idles until the host launches a layer, so the host should have little left to do.
"""

from torch import nn

from ..core.auditing import current_audit
from ..core.calls import embedding_of
from ..core.hooks import any_must_run, can_bypass
from ..core.layer_context import ReadAhead
from ..discovery.watched import WatchedBackbone
from .layer import user_checkpoints


def leaves_weights_alone(backbone: nn.Module, watched: WatchedBackbone) -> bool:
    """Returns whether nothing before the layers can change a weight, but for `watched.hooks_in_use`."""
    return not watched.has_foreign_code and all(map(can_bypass, embedding_of(backbone).modules()))


def read_ahead(backbone: nn.Module, watched: WatchedBackbone) -> ReadAhead:
    """Returns nothing if anyone else's code would run before the last layer, since it could change them."""
    if (
        any_must_run(watched.hooks_in_use)
        or current_audit.get()
        or not leaves_weights_alone(backbone, watched)
    ):
        return {}
    layers = list(watched.layers(backbone))
    if any(user_checkpoints(layer) for layer, _ in layers):  # The function that does it may be anyone's.
        return {}
    return {
        (id(pattern), id(layer)): pattern.weights(layer)
        for layer, plan in layers
        for pattern in (plan.whole.patterns if plan.whole else ())
    }
