"""Sums up each frozen weight in a few numbers, by which a resumed run knows that it has the same ones."""

import numpy as np
import torch

from .placed import PlacedModel

Fingerprint = dict[str, list[float]]  # A weight's squared norm, and its product with a fixed random vector.
_PERIOD = 65521  # A prime, so that no two rows of a matrix meet the same part of the vector.
_CHUNK = 64 * _PERIOD


def fingerprint(placed: PlacedModel, names: list[str] | None = None) -> Fingerprint:
    """Returns the fingerprint of the named weights, or of the frozen ones.

    It does not depend on how they are cut.
    """
    names = [name for name in placed.weights if name not in placed.trained] if names is None else names
    if not names:
        return {}
    placement = placed.placement
    vector = torch.from_numpy(np.random.RandomState(0).standard_normal(_PERIOD)).to(placement.ranks.device)
    sums = vector.new_zeros(len(names), 2)
    for row, name in zip(sums, names, strict=True):
        piece = placed.piece(name)
        repeats = min(len(piece.values), _CHUNK) // _PERIOD + 1
        repeated = vector.roll(-(piece.start % _PERIOD)).repeat(repeats)
        for chunk in piece.values.split(_CHUNK):
            values = chunk.to(vector.device).double()
            row += torch.stack([values @ values, values @ repeated[: len(values)]])
    if placement.is_sharded:
        parts = sums.new_tensor([[placement.shards if name in placed.split else 1] for name in names])
        sums = placement.ranks.total(sums) * parts / placement.ranks.count
    return dict(zip(names, sums.tolist(), strict=True))


def first_difference(stored: Fingerprint, found: Fingerprint, tolerance: float) -> str | None:
    """Returns the first weight that has changed by more than the share `tolerance` of its norm, if any."""
    for name, (square, product) in stored.items():
        if name not in found:
            return name
        norm = square**0.5
        if max(abs(found[name][0] ** 0.5 - norm), abs(found[name][1] - product)) > tolerance * norm:
            return name
    return None
