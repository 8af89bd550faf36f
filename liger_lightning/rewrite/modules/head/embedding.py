"""This module rewrites an embedding that is tied to the head, so that both share one gradient."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....ops._tied_embedding import embed_tied
from ...core.options import Options
from ...core.patch import foreign_patch, install, is_plain, original, patch_of


class Tie(TorchFunctionMode):
    """It links the embedding's lookup to the head for one forward of a model.

    It is on only inside the embedding, whose own code may scale the rows.
    """

    weight: Tensor | None = None
    for_head: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.embedding and self.weight is None and _is_plain_lookup(*args, **kwargs):
            rows, self.for_head = embed_tied(args[0], args[1], kwargs["padding_idx"])
            self.weight = args[1]
            return rows
        return func(*args, **kwargs)

    def head_weight(self, weight: Tensor) -> Tensor:
        """Returns what the fused loss should use in place of `weight`."""
        if self.for_head is None or weight is not self.weight:
            return weight
        return self.for_head if self.for_head.data_ptr() == weight.data_ptr() else weight


current_tie: ContextVar[Tie | None] = ContextVar("tie", default=None)


def _is_plain_lookup(ids: Tensor, weight: Tensor, **options: object) -> bool:
    unusual = options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]
    # ZeRO-3 frees a weight by replacing its storage, which a second name would keep alive.
    return (
        is_plain(ids)
        and is_plain(weight)
        and weight.requires_grad
        and not (unusual or hasattr(weight, "ds_id"))
    )


def tied_forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    tie = None if torch.compiler.is_compiling() else current_tie.get()
    if tie is None or not torch.is_grad_enabled():
        return original(module, *args, **kwargs)
    with tie:
        return original(module, *args, **kwargs)


def prepare(model: nn.Module, head: nn.Module, options: Options) -> None:
    weight = getattr(head, "weight", None)
    for module in model.modules():
        is_tied = isinstance(module, nn.Embedding) and getattr(module, "weight", None) is weight
        if is_tied and not (patch_of(module) or foreign_patch(module)):
            install(module, tied_forward, options)
