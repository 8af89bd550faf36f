"""Compare the fused and the original loss on a slice of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..ops._precision import matmul_dtype
from .model import FusedModel
from .patch import original, suspended
from .survey import survey

_EXAMPLES, _TOKENS = 4, 64


class VerificationError(RuntimeError):
    """The rewritten model does not compute the original's loss."""


def _examples(kwargs: dict[str, Any]) -> tuple[list[Tensor], bool]:
    """The first tokens of the batch's first examples, and whether they were packed."""
    tokens, mask, positions = kwargs["input_ids"], kwargs.get("attention_mask"), kwargs.get("position_ids")
    mask = mask if getattr(mask, "shape", None) == tokens.shape else None
    positions = positions if getattr(positions, "shape", ())[1:] == tokens.shape[1:] else None
    batch = survey(tokens.shape, mask, positions, None, 0)
    examples: list[Tensor] = []
    for row, real, restarts in zip(tokens[:_EXAMPLES].cpu(), batch.real, batch.restarts, strict=False):
        examples += row[real].tensor_split(restarts[real].nonzero()[:, 0])
    examples = [example[:_TOKENS] for example in examples if len(example) > 1][:_EXAMPLES]
    # Every rank must run the same forwards, even one whose batch is all padding.
    return examples or [tokens.flatten()[:1].repeat(2).cpu()], batch.packed


def _batches(kwargs: dict[str, Any], isolates: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What the rewrite and the original are given. Every token is a target, since prompts seldom have any."""
    examples, packed = _examples(kwargs)
    if len(examples[0]) > 2:
        examples[0] = examples[0][:-1]  # So that the slice has padding.
    labels = pad_sequence(examples, batch_first=True, padding_value=-100)
    alone = {"input_ids": labels.clamp_min(0), "attention_mask": (labels != -100).long(), "labels": labels}
    if not (packed and isolates):
        return alone, alone
    tokens, positions = torch.cat(examples)[None], torch.cat([torch.arange(len(x)) for x in examples])[None]
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": tokens.masked_fill(positions == 0, -100),
    }, alone


@contextmanager
def _without_a_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        # Autocast would hand the real forward the weights that it cast here, which have no gradient.
        torch.clear_autocast_cache()


def verify(fused: FusedModel, model: nn.Module, kwargs: dict[str, Any]) -> None:
    """Runs inside the model's first call, where a wrapper has already gathered its weights."""
    tokens = kwargs.get("input_ids")
    if tokens is None or tokens.ndim != 2 or not tokens.numel():
        fused.warn_once("verify was skipped, because the first batch has no input_ids.")
        return
    ours, theirs = (
        {name: value.to(tokens.device) for name, value in batch.items()}
        for batch in _batches(kwargs, fused.stack is not None)
    )
    counted = fused.fused_losses
    with _without_a_trace(model, tokens.device):
        try:
            with suspended(model):
                expected = original(model, **theirs, return_dict=True)
        except (TypeError, ValueError) as error:
            fused.warn_once(f"verify was skipped, because the model needs more than tokens ({error}).")
            return
        loss = float(fused(model, **ours, return_dict=True).loss)
    fused.fused_losses = counted
    half = min(matmul_dtype(expected.logits).itemsize, next(model.parameters()).element_size()) < 4
    # Rounding alone moves a real model's loss on so few tokens by up to 1% in bf16, and 0.03% with TF32.
    allowed = (3e-2 if half else 1e-3) * max(1.0, abs(float(expected.loss)))
    if torch.isfinite(expected.loss) and not abs(loss - float(expected.loss)) <= allowed:
        raise VerificationError(
            f"The fused loss ({loss:.5f}) is not the original model's ({float(expected.loss):.5f}) on a "
            "slice of the first batch, so training stopped. Turn rewrites off one at a time (block=False, "
            f"unpad=False, loss=False, ...) to find the one at fault, and please report it.\n{fused.report}"
        )
