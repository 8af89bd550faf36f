"""This module runs attention in which each token sees all of its segment, as the patches of an image do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.attention import two_way_flash
from . import _backend
from ._attention import Segments, fits_flash


def attend_both_ways(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    """Returns the attention of (tokens, heads, size) tensors. Autograd knows both of its ways.

    Flash attention takes all the segments in one call. Without it, or for a lone one, SDPA takes each.
    """
    is_worth_it = len(segments.lengths) > 1 and q.itemsize == 2
    if is_worth_it and fits_flash(q, k, v, segments, _backend.capability(q.device)):
        return two_way_flash(q, k, v, segments.cu_seqlens, segments.longest, scale)
    pieces = (x.transpose(0, 1)[None].split(list(segments.lengths), 2) for x in (q, k, v))
    each = (F.scaled_dot_product_attention(a, b, c, scale=scale) for a, b, c in zip(*pieces, strict=True))
    return torch.cat([y[0].transpose(0, 1) for y in each])
