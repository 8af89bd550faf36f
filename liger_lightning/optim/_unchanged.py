"""Reuse the last step's tables of addresses, for as long as only the gradients have moved."""

from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

_dtype, _nbytes = attrgetter("dtype"), attrgetter("nbytes")
_tensors_of = itemgetter("exp_avg", "exp_avg_sq", "step")


class Batch(NamedTuple):
    """Tensors that one launch serves."""

    group: int
    device: torch.device
    shards: tuple[Any, ...]
    places: list[int]  # Among all of the optimizer's parameters.
    tensors: Any  # A `Table` or a `Plain`.


def layout_of(
    groups: list[dict[str, Any]], params: list[Tensor], grads: list[Any], state: Any
) -> list[Any] | None:
    """All that the tables rest on. It holds no tensor, so state that is dropped is freed.

    None for what is too unusual to have a table, such as a sparse gradient or state that is yet to be made.
    """
    has_grad = [grad is not None for grad in grads]
    params, grads = list(compress(params, has_grad)), list(compress(grads, has_grad))
    try:
        written = [*params, *chain.from_iterable(map(_tensors_of, map(state.get, params)))]
        if not all(map(Tensor.is_contiguous, grads)):
            return None
        return [
            *([len(group["params"]) for group in groups], has_grad),
            list(map(Tensor.data_ptr, written)),
            list(map(_nbytes, chain(written, grads))),
            list(map(_dtype, chain(params, grads))),
        ]
    except (KeyError, RuntimeError, TypeError):
        return None
