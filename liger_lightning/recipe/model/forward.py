"""Computes a microbatch's loss, the same under both trainers."""

import math
from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from ..._compat.training import viewed
from ..data.feed import IGNORED, PADDED_WITH, Batch, processor_inputs
from ..ranks import Ranks
from .models import LanguageModel

_SHORTEST_IN_GROUP = 0.75


def mean_loss(
    model: torch.nn.Module, batch: Batch, isolates: bool, in_step_with: Ranks | None = None
) -> torch.Tensor:
    """Returns the mean over supervised tokens. `isolates` says that the model keeps packed examples apart."""
    inputs = {name: batch[name] for name in (*PADDED_WITH, "position_ids") if name in batch}
    if "position_ids" not in batch or isolates:
        return model(**inputs, **processor_inputs(batch), use_cache=False).loss
    groups = list(_unpack(batch))
    counts = [(group["labels"] != IGNORED).sum() for group in groups]
    if in_step_with:  # Each call of a sharded model needs every rank, so some run a row of weight 0.
        spare = max(in_step_with.on_all(lambda: len(groups))) - len(groups)
        groups += [{name: values[:1] for name, values in groups[-1].items()}] * spare
        counts += [torch.zeros_like(counts[0])] * spare
    losses = [model(**group, use_cache=False).loss for group in groups]
    weights = torch.stack(counts)
    return (torch.stack(losses) * weights).sum() / weights.sum()


def _unpack(batch: Batch) -> Iterator[Batch]:
    """Yields batches of like lengths with a row for each example, which isolates it in any model."""
    real = batch["attention_mask"].bool()
    starts = (batch["position_ids"][real] == 0).nonzero().flatten().tolist()
    pieces = {name: batch[name][real].tensor_split(starts[1:]) for name in PADDED_WITH}
    lengths = [len(piece) for piece in pieces["input_ids"]]
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while waiting:
        group = [index for index in waiting if lengths[index] >= _SHORTEST_IN_GROUP * lengths[waiting[0]]]
        waiting = waiting[len(group) :]
        yield {
            name: pad_sequence([pieces[name][index] for index in group], batch_first=True, padding_value=pad)
            for name, pad in PADDED_WITH.items()
        }


def activations_on_host(device: torch.device) -> torch.autograd.graph.saved_tensors_hooks:
    """Returns hooks that keep what the backward pass needs in host memory, apart from weights."""
    move = torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda")

    def pack(x: torch.Tensor) -> object:
        is_computed = viewed(x).grad_fn is not None
        return move.pack_hook(x) if is_computed else x

    return torch.autograd.graph.saved_tensors_hooks(
        pack, lambda packed: packed if isinstance(packed, torch.Tensor) else move.unpack_hook(packed)
    )


def add_neftune(model: LanguageModel, alpha: float, length: float) -> RemovableHandle:
    """Adds uniform noise on the embeddings in training. `length` is the data's mean, not a batch's width."""

    def add_noise(module: torch.nn.Module, _: object, embedded: torch.Tensor) -> torch.Tensor:
        if not module.training:
            return embedded
        bound = alpha / math.sqrt(length * embedded.shape[-1])
        return embedded + torch.empty_like(embedded).uniform_(-bound, bound)

    return model.get_input_embeddings().register_forward_hook(add_noise)
