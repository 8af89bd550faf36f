"""The last step's tables of addresses are reused for as long as only the gradients have moved."""

from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ._plain import Plain
from ._shards import Shards

_dtype, _nbytes, _is_cuda = attrgetter("dtype"), attrgetter("nbytes"), attrgetter("is_cuda")
_step = itemgetter("step")


class Bucket(NamedTuple):
    """These are the tensors that one launch serves."""

    group: int
    device: torch.device
    shards: Shards
    places: list[int]  # Among all of the optimizer's parameters.
    tensors: "kernels.adamw.Table | Plain"


def layout_of(
    groups: list[dict[str, Any]],
    params: list[Tensor],
    grads: list[Tensor | None],
    state: Any,
    keys: tuple[str, ...],
) -> list[object] | None:
    """Returns all that the tables rest on. It holds no tensor, so state that is dropped is freed.

    It is None for what is too unusual to have a table, such as a sparse gradient or state not yet made.
    """
    has_grad = [grad is not None for grad in grads]
    params, given = list(compress(params, has_grad)), [grad for grad in grads if grad is not None]
    try:
        states = list(map(state.get, params))
        written, steps = (
            [*params, *chain.from_iterable(map(itemgetter(*keys), states))],
            [*map(_step, states)],
        )
        every = written + given
        # A table walks each tensor's memory in order, so a transpose at the same address must end it.
        if not all(map(Tensor.is_contiguous, every)):
            return None
        return [
            *([len(group["params"]) for group in groups], has_grad),
            list(map(Tensor.data_ptr, written + steps)),
            list(map(_nbytes, every)),
            list(map(_dtype, every + steps)),
            list(map(_is_cuda, given)),
        ]
    except (KeyError, RuntimeError, TypeError):
        return None
