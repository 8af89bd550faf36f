"""These records say where logits come from, for ops that make them a chunk at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.tensors import is_transformed
from ._autograd import refuse_trained
from ._chunked_head import check_linear, linear, linear_into, logit_buffer
from ._precision import widened


class Head(NamedTuple):
    """Logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`.

    With no `weight`, the hidden states are the logits already.
    """

    weight: Tensor | None
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class TopK(NamedTuple):
    """Holds a teacher's stored logits and their token ids, both (..., k).

    Every other token has probability 0.
    """

    logits: Tensor
    indices: Tensor


def checked_head(hidden: Tensor, weight: Tensor | Head | None, whose: str = "") -> tuple[Head, int]:
    """Returns the head, and its number of classes."""
    head = weight if isinstance(weight, Head) else Head(weight)
    if not whose:  # A teacher gets no gradient anyway.
        refuse_trained(logit_scale=head.logit_scale, softcap=head.softcap)
    if head.softcap is not None and not head.softcap > 0:
        raise ValueError(f"softcap={head.softcap} is not positive. Give None for no cap.")
    if head.weight is None:
        if head.bias is not None:
            raise ValueError(f"The {whose}head has a bias and no weight. Add the bias to the logits.")
        return head, hidden.shape[-1]
    check_linear(hidden, head.weight, head.bias, whose)
    return head, len(head.weight)


def unshaped_logits(room: int, hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Returns logits that need no gradient, in the weight's dtype and a buffer of `room` rows."""
    if weight is None:
        return hidden.contiguous()
    x = hidden.to(weight.dtype)
    if is_transformed():  # Those transforms take no `out=`.
        return linear(x, weight, None if bias is None else bias.to(x.dtype))
    return linear_into(logit_buffer(x, room, len(weight))[: len(x)], x, weight, bias)


def dense_logprobs(room: int, stored: TopK, classes: int, temperature: float) -> Tensor:
    """An id that is named twice gets the sum of its probabilities."""
    probabilities = torch.softmax(widened(stored.logits) / temperature, -1)
    dense = logit_buffer(probabilities, room, classes)[: len(probabilities)].zero_()
    return dense.scatter_add_(1, stored.indices.long(), probabilities).log_()
