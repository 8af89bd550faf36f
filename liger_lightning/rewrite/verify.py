"""This module compares a rewritten model with the original on its first batch: each part, then the loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .._compat.tensors import unobserved
from ..ops._precision import matmul_dtype
from . import audit
from .audit import VerificationError as VerificationError
from .core.auditing import auditing
from .core.batch_info import BatchInfo, start_reading
from .core.calls import Arguments, head_of
from .core.hooks import is_bound_to_a_batch
from .core.patch import original, suspended
from .core.prefixes import SHORTEST
from .core.share import least
from .modules.registry import MIXERS, mixers_as_defined
from .probing import stand_in
from .runtime.fp8.choice import forced
from .runtime.model import FusedModel

# Beyond this, the original's attention would take more time than a check is worth.
_LONGEST, _SHORT, _LEAST = 8192, 64, 16


def _examples(arguments: Arguments) -> tuple[list[Tensor], BatchInfo]:
    """Returns the batch's longest example and another, and what was read of the batch."""
    tokens, mask = arguments["input_ids"], arguments.get("attention_mask")
    mask = mask if getattr(mask, "shape", None) == tokens.shape else None
    pending = start_reading(tokens.shape, mask, arguments.get("position_ids"), None, tokens=tokens)
    pending = pending or start_reading(tokens.shape, mask, None, None)
    assert pending is not None
    batch = pending.result
    examples: list[Tensor] = []
    for row, real, restarts in zip(tokens.cpu(), batch.real, batch.restarts, strict=True):
        examples += row[torch.from_numpy(real)].tensor_split(restarts[real].nonzero()[0].tolist())
    examples.sort(key=len, reverse=True)
    # Every rank must run the same forwards, even one whose batch is all padding.
    longest = examples[0] if len(examples[0]) > 2 else tokens.flatten()[:1].repeat(3).cpu()
    other = examples[1] if len(examples) > 1 and len(examples[1]) > 1 else longest.flip(0)
    return [longest, other[: min(len(longest) - 1, _SHORT)]], batch


def _longest_that_fits(model: nn.Module, device: torch.device) -> int:
    """Returns the length at which two padded rows of the original fit in half the free memory.

    That counts full logits, eager attention and a mixer's own code.
    """
    if device.type == "cuda":
        room = (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        ) / 2
    else:
        room = 2**30
    config = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config  # type: ignore[union-attr]
    hidden, classes = stand_in.widths(head_of(model)) or (4096, 2**17)
    length, heads = _LONGEST, getattr(config, "num_attention_heads", 32)
    layer = 200 * hidden + max(kind.reference_bytes(x) for x in model.modules() for kind in MIXERS)
    while length > _LEAST and 2 * length * max(12 * classes, layer + 12 * heads * length) > room:
        length = length * 7 // 8
    return length


def _batches(examples: list[Tensor], packs: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns what the rewrite and the original are given.

    Every token is a target, since prompts seldom have any.
    """
    labels = pad_sequence(examples, batch_first=True, padding_value=-100)
    alone = {"input_ids": labels.clamp_min(0), "attention_mask": (labels != -100).long(), "labels": labels}
    if not packs:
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
        devices = [device] if device.type == "cuda" else []
        with torch.no_grad(), torch.random.fork_rng(devices=devices), unobserved():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        # Autocast would hand the real forward the weights that it cast here, which have no gradient.
        torch.clear_autocast_cache()


def verify(fused: FusedModel, model: nn.Module, arguments: Arguments) -> None:
    """Runs inside the model's first call, where a wrapper has already gathered its weights."""
    tokens, stats = arguments.get("input_ids"), fused.stats
    # Under inference mode nothing can be differentiated, so the parts wait for the next batch that can be.
    in_inference = torch.is_inference_mode_enabled()
    if in_inference and fused.loss_is_verified:
        fused.before_next_batch = verify
        return
    if tokens is None or tokens.ndim != 2 or not tokens.numel():
        stats.warn_once("verify was skipped, because the first batch has no input_ids.")
        return
    if any(map(is_bound_to_a_batch, model.modules())):
        stats.warn_once("verify was skipped, because peft has bound the adapters to the rows of this batch.")
        return
    (longest, other), first = _examples(arguments)
    length = _longest_that_fits(model, tokens.device)
    if fused.sequence_group is not None:
        (length,) = least([length], fused.sequence_group.group, tokens.device)
    longest = longest[:length]
    # Where training will share openings, so do these examples.
    if first.tokens is not None and not first.has_holes and first.prefixes(False).are_worth_sharing:
        other = torch.cat([longest[: max(len(longest) // 2, SHORTEST)], other])
    ours, theirs = (
        {name: value.to(tokens.device) for name, value in batch.items()}
        for batch in _batches(
            [longest, other[: len(longest) - 1]], first.packed and fused.backbone_path is not None
        )
    )
    with (
        _without_a_trace(model, tokens.device),
        stats.forward(counted=False),
        mixers_as_defined(model, in_a_probe=False),
    ):
        try:
            with suspended(model):
                output = original(model, **theirs, return_dict=True)
        except (TypeError, ValueError) as error:
            stats.warn_once(f"verify was skipped, because the model needs more than tokens ({error}).")
            return
        expected = float(output.loss)
        size = min(matmul_dtype(output.logits).itemsize, next(model.parameters()).element_size())
        del output
        try:
            # FP8's rounding would hide a small fault, so all else is first held to the usual tolerance.
            with forced(stats, False):
                if not in_inference:
                    _compare_parts(fused, model, theirs, False)
                loss = float(fused(model, **ours, return_dict=True).loss)
            # Rounding alone moves a real model's loss on few tokens by up to 1% in bf16, and 0.03% with TF32.
            allowed = (3e-2 if size < 4 else 1e-3) * max(1.0, abs(expected))
            if abs(expected) < torch.inf and not abs(loss - expected) <= allowed:
                raise VerificationError(
                    f"The fused loss ({loss:.5f}) is not the original model's ({expected:.5f})"
                )
            if fused.options.fp8 and not in_inference:
                with forced(stats, True):
                    _compare_parts(fused, model, theirs, True)
        except VerificationError as error:
            raise VerificationError(
                f"{error} on examples of the first batch, so training stopped. Turn rewrites off one at a "
                "time (block=False, unpad=False, loss=False, ...) to find the one at fault, and please "
                f"report it.\n{stats.report}"
            ) from None
    fused.loss_is_verified, fused.before_next_batch = True, verify if in_inference else None


def _compare_parts(fused: FusedModel, model: nn.Module, batch: dict[str, Tensor], in_fp8: bool) -> None:
    with auditing(partial(audit.compare, batch["attention_mask"] != 0, in_fp8=in_fp8)):
        fused(model, **batch, return_dict=True)
