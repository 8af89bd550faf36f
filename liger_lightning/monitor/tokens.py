"""Counts a batch's samples, its real, padding and supervised tokens, and the pairs that attention relates."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._compat.host_copies import on_host
from .._compat.transfers import send

IGNORED_LABEL = -100
FILLER = "is_filler_batch"  # A batch with this key only keeps its rank in step, and is not counted.
_DEVICE_COUNTS = ("real", "supervised", "pairs", "window_pairs", "unsupervised_batches")


def named_tensors(batch: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor in a nest of mappings and sequences, with its dotted path."""
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, Mapping | list | tuple):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from named_tensors(value, f"{path}.{key}" if path else str(key))


class TokenCounter:
    """Sums over the microbatches of a step. Counts stay on the batch's device."""

    def __init__(self, causal: bool, window: int | None) -> None:
        self._causal, self._window = causal, window
        self.reset()

    def reset(self) -> None:
        self._samples = self._slots = self._labelled_batches = 0
        self._counts: Tensor | None = None

    def add(self, tensors: dict[str, Tensor]) -> None:
        if FILLER in tensors:
            return
        sent, tensors = tensors, dict(zip(tensors, on_host(*tensors.values()), strict=True))
        sequences = list(_sequences(tensors))
        leading = [fields["input_ids"] for fields in sequences] or [t for t in tensors.values() if t.ndim]
        self._samples += len(leading[0]) if leading else 0
        if not sequences:
            return
        self._slots += sum(fields["input_ids"].numel() for fields in sequences)
        counts = torch.stack([self._count(fields) for fields in sequences]).sum(0)
        if any("labels" in fields or "shift_labels" in fields for fields in sequences):
            self._labelled_batches += 1
            counts[-1] = counts[1] == 0
        counts = send(counts, next(_sequences(sent))["input_ids"].device)
        self._counts = counts if self._counts is None else self._counts + counts

    def totals(self, device: torch.device) -> dict[str, float | Tensor]:
        counts = self._counts
        if counts is None:  # Tensors all the same, so that every rank packs its values alike.
            counts = torch.zeros(len(_DEVICE_COUNTS), device=device)
        return {
            "samples": self._samples,
            "slots": self._slots,
            "labelled_batches": self._labelled_batches,
            **dict(zip(_DEVICE_COUNTS, counts.unbind(), strict=True)),
        }

    def _count(self, fields: dict[str, Tensor]) -> Tensor:
        ids = fields["input_ids"]
        positions = fields.get("position_ids")
        if positions is not None and positions.shape not in (ids.shape, (1, ids.shape[-1])):
            positions = None
        real = _real_tokens(fields, positions)
        if not self._causal:
            context = real.sum(-1, keepdim=True) * real
        else:
            context = (real.cumsum(-1) if positions is None else positions + 1) * real
        pairs = context.sum()
        window_pairs = context.clamp(max=self._window).sum() if self._window else pairs

        labels = fields.get("shift_labels")
        if labels is None and (labels := fields.get("labels")) is not None:
            labels = labels[..., 1:] if self._causal and labels.shape == ids.shape else labels
        zero = torch.zeros_like(pairs)
        supervised = zero if labels is None else (labels != IGNORED_LABEL).sum().to(zero.device)
        return torch.stack([real.sum(), supervised, pairs, window_pairs, zero])


def _real_tokens(fields: dict[str, Tensor], positions: Tensor | None) -> Tensor:
    """Returns a mask of the real tokens. It never goes by id, as the pad token is often the end token."""
    ids, mask, sequence_id = fields["input_ids"], fields.get("attention_mask"), fields.get("sequence_id")
    if mask is not None and mask.shape == ids.shape:
        return mask != 0
    if sequence_id is not None and sequence_id.shape == ids.shape:
        return sequence_id >= 0
    if positions is not None:
        # A packed row's padding is the run of zeros at its end.
        return (positions.flip(-1).cumsum(-1).flip(-1) > 0).expand(ids.shape)
    return torch.ones_like(ids, dtype=torch.bool)


def _sequences(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yields the fields of each `input_ids`, whatever its prefix (`chosen_`, `rejected.`)."""
    prefixes = [name.removesuffix("input_ids") for name in tensors if name.endswith("input_ids")]
    for prefix in prefixes:
        if not prefix.endswith("decoder_") and tensors[prefix + "input_ids"].ndim:
            yield {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
    if prefixes:
        return
    # A bare matrix of token ids, or (inputs, targets) with the targets already shifted.
    ids, targets = tensors.get("", tensors.get("0")), tensors.get("1")
    if ids is not None and ids.ndim == 2 and ids.dtype in (torch.int32, torch.int64):
        labelled = len(tensors) == 2 and targets is not None and targets.shape == ids.shape
        yield {"input_ids": ids, "shift_labels": tensors["1"]} if labelled else {"input_ids": ids}
