"""These are the fused ops. Each runs a Triton kernel on a GPU and its plain PyTorch definition elsewhere."""

from ._activation import geglu, gelu, swiglu
from ._cross_entropy import cross_entropy
from ._linear_cross_entropy import linear_cross_entropy
from ._norm import layer_norm, rms_norm
from ._rope import rope

__all__ = [
    "cross_entropy",
    "geglu",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rope",
    "swiglu",
]
