"""Moves an optimizer's state to and from a checkpoint, which has it in the trained weights' order."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...optim import AdamW, _state
from ..errors import RecipeError
from ..model.placed import PlacedModel
from ..storage.pieces import StoredWeights, whole

_HOST = torch.device("cpu")


def _numbers(optimizer: Optimizer, trainee: PlacedModel) -> list[int]:
    """Returns the checkpoint's number for each of the optimizer's weights, which are in order of group."""
    numbers = {weight: number for number, weight in enumerate(trainee.trained.values())}
    return [numbers[weight] for group in optimizer.param_groups for weight in group["params"]]


def whole_state(optimizer: Optimizer, trainee: PlacedModel) -> dict[int, dict[str, Tensor]]:
    """Returns the state of a model that is not sharded."""
    numbers = _numbers(optimizer, trainee)
    return {numbers[own]: entry for own, entry in optimizer.state_dict()["state"].items()}


def state_of_piece(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Returns this rank's state for a weight, in tensors that are cut as the weight is."""
    return _state.unpacked(optimizer.state.get(weight, {}), _HOST)


def restore(optimizer: Optimizer, trainee: PlacedModel, saved: dict[int, StoredWeights]) -> None:
    """Loads the state of the weights that `optimizer` has, whatever ranks and precision it was saved in."""
    try:
        (_restore_pieces if trainee.placement.is_sharded else _restore_whole)(optimizer, trainee, saved)
    except _state.NewerFormat as error:
        raise RecipeError(str(error)) from None


def _read(entry: StoredWeights) -> dict[str, Tensor]:
    return {key: whole(value) for key, value in entry.items()}


def _restore_whole(optimizer: Optimizer, trainee: PlacedModel, saved: dict[int, StoredWeights]) -> None:
    numbers = _numbers(optimizer, trainee)
    state = {own: _read(saved[number]) for own, number in enumerate(numbers) if number in saved}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _restore_pieces(optimizer: Optimizer, trainee: PlacedModel, saved: dict[int, StoredWeights]) -> None:
    for number, (name, weight) in enumerate(trainee.trained.items()):
        if not (weight.requires_grad and (entry := saved.get(number))):
            continue
        state = optimizer.state[weight]
        for key, value in (
            _state.unpacked(_read(entry), _HOST) if _state.PACKED[0] in entry else entry
        ).items():
            if value.shape:
                state[key] = torch.zeros_like(weight)
                trainee.fill(name, value, like=state[key])
            else:
                state[key] = whole(value).to(weight.device, copy=True)
        if isinstance(optimizer, AdamW) and optimizer.state_bits:  # Now, since all would not fit unpacked.
            _state.ready(state, weight, is_packed=True)
