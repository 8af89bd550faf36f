"""Compares an export, as plain transformers and peft load it, with the model that was trained."""

import ctypes
import json
import mmap
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.feed import Batch, Feed, processor_inputs
from ..data.images.workers import NO_IMAGES
from ..errors import RecipeError
from ..model import four_bit, models
from ..model.spec import ModelSpec
from .streaming import StreamedModel

_ROWS, _TOKENS = 3, 64
_FP32_ERROR = 1e-4  # Other kernels and other orders of summing explain this much.
_MARGIN = 4  # The error may be this many times what rounding does in one trial.
_DROWNED = 3  # Under rounding of this many times the update, chance decides which model is nearer.
_MADV_PAGEOUT = 21
_C_LIBRARY = ctypes.CDLL(None)


@dataclass(frozen=True)
class ReferenceLogits:
    """These are the logits that an export is held against."""

    start: Tensor  # These are from before the first step, in fp32.
    exact: Tensor  # These are the trained weights', in fp32.
    trained: Tensor  # These are the trained model's own, computed in `dtype`.
    dtype: torch.dtype


@dataclass(frozen=True)
class ProofResult:
    error: float
    allowed: float
    update: float  # How far training moved the logits, or 0 if it moved none measurably.
    kept: float | None  # The share of the update that the export has, if that can be told.

    @property
    def is_nearer_to_start(self) -> bool:
        return self.kept is not None and self.kept < 0.5

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed and not self.is_nearer_to_start

    def __str__(self) -> str:
        text = f"logits differ from the trained model's by {self.error:.1e}; "
        text += f"rounding explains {self.allowed:.1e}"
        if self.kept is not None:
            text += f"; training moved them by {self.update:.1e}, of which it keeps {self.kept:.0%}"
        elif self.update:
            text += f"; training moved them by only {self.update:.1e}, which rounding drowns"
        return text


def proof_batch(feed: Feed) -> Batch:
    """Returns a few training examples. A long one keeps its first token and its end, where the reply is."""
    if feed.images:
        return _batch_with_images(feed)
    rows = sorted({number * len(feed) // _ROWS for number in range(_ROWS)})
    examples = [torch.tensor(feed.examples(row)[0][0].tolist()) for row in rows]
    examples = [torch.cat([ids[:1], ids[1:][1 - _TOKENS :]]) for ids in examples]
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return {"input_ids": pad(examples), "attention_mask": pad([torch.ones_like(x) for x in examples])}


def _batch_with_images(feed: Feed) -> Batch:
    """Returns the shortest example that has images, whole. Only its end is scored, since logits are large."""
    rows = map(int, np.argsort(feed.row_lengths, kind="stable"))
    row = next(row for row in rows if feed.image_numbers([row]) != (NO_IMAGES,))
    batch = Feed.collate(feed, [row])  # Of a pair, this is the chosen side.
    ids = batch["input_ids"]
    scored = torch.arange(ids.shape[1])[-_TOKENS:]
    inputs = {"input_ids": ids, "attention_mask": batch["attention_mask"], "logits_to_keep": scored}
    return inputs | processor_inputs(feed.image_inputs(batch, ids))


def load_export(folder: Path, spec: ModelSpec, own_base: Path | None) -> nn.Module:
    """Returns the export on the host, with its weights still mapped from their files."""
    adapters = folder / "adapter_config.json"
    source, revision = own_base or folder, None
    if adapters.exists() and not own_base:
        stored = json.loads(adapters.read_bytes())
        source, revision = stored["base_model_name_or_path"], stored["revision"]
    model, loading = models.load_as_stored(source, revision, spec.settings, spec.config)
    if missing := sorted(loading["missing_keys"]):
        raise RecipeError(f"it lacks {missing[0]}")
    four_bit.settle(model, spec.base_skeleton.dtype)
    if adapters.exists():
        import peft

        model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    for name, packed in four_bit.packed_layers(model).items():
        dense = nn.Linear(packed.in_features, packed.out_features, False, device="meta")
        dense.weight, dense.bias = packed.weight, packed.bias
        model.set_submodule(name.removesuffix(".weight"), dense)
    return model


def compare(
    export: nn.Module,
    batch: Batch,
    references: ReferenceLogits,
    rounded_to: torch.dtype,
    device: torch.device,
) -> ProofResult:
    """Runs a loaded export, which is of no other use afterwards."""
    dtypes = {rounded_to} | {weight.dtype for weight in export.parameters() if weight.is_floating_point()}
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes) / 2
    model = StreamedModel(export, device, partial(_fetch, device))
    found = model.logits(batch)
    error, allowed = _distance(found, references.trained), _FP32_ERROR
    # How far rounding moves logits depends on the model, so it is tried on this one.
    if error > allowed:
        allowed += _MARGIN * _distance(model.logits(batch, noise=rounding), found)
    if error > allowed and references.dtype != torch.float32:
        allowed += _MARGIN * _distance(model.logits(batch, references.dtype), found)
    return ProofResult(error, allowed, *measure_update(references.start, references.exact, found))


def measure_update(start: Tensor, trained: Tensor, found: Tensor) -> tuple[float, float | None]:
    """Returns the update's relative size, and the share of it in `found` unless rounding drowns it.

    A share under a half means that `found` is nearer to `start`. Both figures are medians over tokens,
    since a token that changes its experts would swamp a mean.
    """
    trained, start, found = _centred(trained, start, found)
    update, change = trained - start, found - start
    lengths = update.norm(dim=1)
    sizes = lengths / trained.norm(dim=1).clamp(min=1e-12)
    if not (moved := sizes > _FP32_ERROR).any():
        return 0.0, None
    size = float(sizes[moved].median())
    if (change.norm(dim=1) / lengths)[moved].median() > _DROWNED:
        return size, None
    return size, float(((change * update).sum(1) / lengths**2)[moved].median())


def _distance(found: Tensor, wanted: Tensor) -> float:
    """Returns the mean over tokens of the logits' relative error."""
    wanted, found = _centred(wanted, found)
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-12)).mean())


def _centred(*logits: Tensor) -> list[Tensor]:
    """Takes away each token's mean, which softmax ignores, and the classes that the first one forbids."""
    allowed = ~(logits[0] < -1e9).any(0)
    return [x[:, allowed] - x[:, allowed].mean(1, keepdim=True) for x in logits]


def _fetch(device: torch.device, weight: Tensor, dtype: torch.dtype) -> Tensor:
    values = four_bit.values_of(weight) if four_bit.is_packed(weight) else weight
    copy = values.to(device, dtype if values.is_floating_point() else None, copy=True)
    # This advice changes no value. Without it, all that was read from the files would stay resident.
    skipped = weight.data_ptr() % mmap.PAGESIZE
    start, length = ctypes.c_void_p(weight.data_ptr() - skipped), ctypes.c_size_t(weight.nbytes + skipped)
    _C_LIBRARY.madvise(start, length, _MADV_PAGEOUT)
    return copy
