"""This module samples through transformers' `generate`, which runs any model. The tokens are our choice."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from .request import Generated, Request


class _Chooser(LogitsProcessor):
    """It leaves a greedy search only the token that we have drawn, and notes that token."""

    def __init__(self, request: Request) -> None:
        self.request, self.chosen = request, list[tuple[Tensor, Tensor]]()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        # transformers may run one step too many, so as not to wait for the device.
        step = min(len(self.chosen), self.request.steps - 1)
        self.chosen.append(self.request.sampling.choose(scores, self.request.draws[:, step]))
        return torch.full_like(scores, -math.inf).scatter_(1, self.chosen[-1][0][:, None], 0)


@contextmanager
def _without_defaults(model: nn.Module) -> Iterator[None]:
    """The model's own settings, such as a repetition penalty, would fill in whatever is not given."""
    owners = [vars(module) for module in model.modules() if "generation_config" in vars(module)]
    before = [state["generation_config"] for state in owners]
    try:
        for state in owners:
            state["generation_config"] = GenerationConfig()
        yield
    finally:
        for state, config in zip(owners, before, strict=True):
            state["generation_config"] = config


def through_transformers(model: nn.Module, request: Request, in_step: bool) -> Generated:
    """With `in_step`, this rank goes on calling the model until every rank has finished."""
    if not hasattr(model, "generate"):
        raise TypeError(
            f"{type(model).__name__} has no `generate`. Add transformers' GenerationMixin to its class."
        )
    ids, mask = (x.to(request.device).repeat_interleave(request.group, 0) for x in request.left_padded())
    chooser = _Chooser(request)
    with _without_defaults(model):
        model.generate(  # type: ignore[operator]
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=request.steps,
            do_sample=False,
            use_cache=True,
            eos_token_id=request.ends.tolist() or None,
            pad_token_id=0,
            logits_processor=LogitsProcessorList([chooser]),
            synced_gpus=in_step,
        )
    tokens, logprobs = (torch.stack(x, 1) for x in zip(*chooser.chosen[: request.steps], strict=True))
    return request.result(tokens, logprobs)


def plain_logits(model: nn.Module, ids: Tensor, use_cache: bool) -> Tensor:
    mask = torch.ones_like(ids)
    return model(input_ids=ids, attention_mask=mask, use_cache=use_cache, return_dict=True).logits


def without_cache(model: nn.Module, request: Request) -> Generated:
    """Runs a whole forward for each token. The prompts must have one length."""
    ids = torch.stack(request.prompts).to(request.device).repeat_interleave(request.group, 0)
    start, logprobs = ids.shape[1], []
    for draws in request.draws.unbind(1):
        tokens, own = request.sampling.choose(plain_logits(model, ids, use_cache=False)[:, -1], draws)
        ids = torch.cat([ids, tokens[:, None]], 1)
        logprobs.append(own)
        if request.is_end(ids[:, start:]).any(1).all():
            break
    return request.result(ids[:, start:], torch.stack(logprobs, 1))
