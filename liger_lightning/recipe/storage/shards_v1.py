"""Reads sharded checkpoints of format 1: a torch file of flat pieces for each rank."""

from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from .pieces import LazyTensor


class _StoredPiece(TypedDict):
    shape: list[int]
    start: int
    values: Tensor


@dataclass
class _JoinedShards(LazyTensor):
    shape: torch.Size
    pieces: list[_StoredPiece]

    def run(self, start: int, length: int) -> Tensor:
        found = [
            piece["values"][max(start - piece["start"], 0) : max(start + length - piece["start"], 0)]
            for piece in self.pieces
        ]
        return torch.cat(found)


def _merge(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Joins the ranks' pieces, each {"shape", "start", "values"}. Other values are the same on all ranks."""
    merged = {}
    for key in dict.fromkeys(key for entry in entries for key in entry):
        values = [entry[key] for entry in entries if key in entry]
        merged[key] = values[0]
        if isinstance(values[0], dict):
            merged[key] = _JoinedShards(torch.Size(values[0]["shape"]), values)
            if sum(len(piece["values"]) for piece in values) != merged[key].shape.numel():
                raise RuntimeError(f"a piece of {key} is missing")
    return merged


def read(parts: list[dict[str, Any]]) -> dict[str, object]:
    """Returns the weights and the optimizer's state, from what the ranks' files hold."""
    states = [_merge(list(entries)) for entries in zip(*(part["optimizer"] for part in parts), strict=True)]
    return {
        "weights": _merge([part["weights"] for part in parts]),
        "optimizer": {number: state for number, state in enumerate(states) if state},
    }
