"""This module runs a model up to its head, for a loss that is not the model's own."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...ops._head import Head
from ..core.patch import rewrite_of
from ..modules.head.lazy_logits import LazyLogits
from .model import FusedModel


class HeadInputs(NamedTuple):
    """`rows` and `head` make the logits. Where those had to be built, they are `rows`, with no weight."""

    hidden: Tensor
    rows: Tensor
    head: Head


def _remember(seen: list[Tensor], head: nn.Module, args: tuple[Tensor, ...]) -> None:
    seen[:] = args[:1]


def head_inputs(
    model: Any, input_ids: Tensor, attention_mask: Tensor, target: Tensor, **images: Tensor
) -> HeadInputs:
    """Runs the model, and returns what makes its logits.

    `target` has each position's next token, or -100. A sharded head must stay gathered after this.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    is_rewritten = isinstance(rewrite_of(base), FusedModel)
    seen: list[Tensor] = []
    with model.get_output_embeddings().register_forward_pre_hook(partial(_remember, seen)):
        logits = model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            **images,
            use_cache=False,
            return_dict=True,
            **({"liger_targets": target} if is_rewritten else {}),
        ).logits
    found = logits.as_head() if isinstance(logits, LazyLogits) else None
    return HeadInputs(seen[0], *found or (logits, Head(None)))
