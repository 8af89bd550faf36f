"""Makes each parameter's state, and converts it between full precision, 8 bits and its stored forms."""

import torch
from torch import Tensor

from .._compat.wrappers import local_part
from ._eight_bit import BLOCK, BYTES_A_WEIGHT, FORMAT_VERSION, Packed, pack, unpack
from ._eight_bit import KEYS as PACKED
from ._shards import is_sharded

FULL = ("exp_avg", "exp_avg_sq")
State = dict[str, Tensor]


class NewerFormat(ValueError):
    """A later release wrote this state."""


def _moment_dtype(param: Tensor) -> torch.dtype:
    return torch.float32 if param.dtype is torch.float16 else param.dtype


def size_for(param: Tensor, is_packed: bool) -> float:
    """Returns the bytes of this rank's state for `param`."""
    return local_part(param).numel() * (BYTES_A_WEIGHT if is_packed else 2 * _moment_dtype(param).itemsize)


def ready(state: State, param: Tensor, is_packed: bool) -> list[Tensor]:
    """Returns the step count, the moments and any scales, which it makes or converts as `param` needs.

    A kernel reaches them by address, so they must fit `param`. Codes are those of this rank's part.
    """
    device, keys = param.device, PACKED if is_packed else FULL
    wide = _moment_dtype(param)
    if keys[0] not in state:
        _fill(state, param, is_packed, wide)
    shape = local_part(param).shape if is_packed else param.shape
    fits = not is_packed or state["scales"].shape == (-(-shape.numel() // BLOCK),)
    if not (fits and state[keys[0]].shape == state[keys[1]].shape == shape):
        raise RuntimeError(
            f"AdamW holds state of shape {tuple(state[keys[0]].shape)} for a parameter of {tuple(shape)}. "
            "Load the state that was saved with this model, or build a new optimizer."
        )
    dtypes = (torch.uint8, torch.uint8, torch.int32) if is_packed else (wide, wide)
    for key, dtype in zip(keys, dtypes, strict=True):
        if state[key].dtype is not dtype or state[key].device != device:
            state[key] = state[key].to(device, dtype)
    step = state["step"]
    if type(step) is not Tensor or step.dtype is not torch.float32 or step.device != device:
        step = state["step"] = torch.full((), float(step), dtype=torch.float32, device=device)
    return [step, *(state[key] for key in keys)]


def _fill(state: State, param: Tensor, is_packed: bool, wide: torch.dtype) -> None:
    if param.is_complex():
        raise TypeError("AdamW takes no complex parameters. Use torch.optim.AdamW for those.")
    if FULL[0] in state:
        mean, square = (local_part(state.pop(key)) for key in FULL)
        state.update(zip(PACKED, pack(mean, square, param.device), strict=True))
        return
    state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
    if is_packed:
        state.update(zip(PACKED, Packed.zeros(local_part(param).shape, param.device), strict=True))
    else:
        state.update({key: torch.zeros_like(param, dtype=wide) for key in FULL})


def unpacked(state: State, device: torch.device) -> State:
    """Returns the state with any codes turned into bf16 moments on `device`, which can be cut anywhere."""
    if PACKED[0] not in state:
        return state
    if (version := int(state.get("format_version", FORMAT_VERSION))) != FORMAT_VERSION:
        raise NewerFormat(
            f"This 8-bit state has format version {version}. Upgrade liger-lightning to load it."
        )
    moments = unpack(Packed(*(state[key] for key in PACKED)), device)
    return {"step": state["step"], **dict(zip(FULL, moments, strict=True))}


def stored(state: State, param: Tensor) -> State:
    """Returns 8-bit state as it is saved. A shard's blocks depend on the ranks, so it is saved unpacked."""
    if PACKED[0] not in state:
        return state
    if not is_sharded(param):
        return state | {"format_version": torch.tensor(FORMAT_VERSION, device="cpu")}
    full = unpacked(state, param.device)
    for key in FULL:
        own, full[key] = full[key], torch.empty_like(param, dtype=torch.bfloat16)
        local_part(full[key]).copy_(own)
    return full


def loaded(given: State, param: Tensor, is_packed: bool) -> State:
    """Returns saved state of either form as `param` needs it."""
    saves_codes = is_packed and not is_sharded(param)
    # torch's `set_optimizer_state_dict` merges what it loads into the optimizer's own blank state.
    if PACKED[0] in given and not (saves_codes and FULL[0] in given):
        if saves_codes and int(given["format_version"]) == FORMAT_VERSION:
            state = {key: given[key].to(param.device, copy=True).contiguous() for key in ("step", *PACKED)}
        else:
            state = unpacked(given, param.device)
            state |= {key: _placed_like(state[key], param) for key in FULL}
    else:
        state = {key: given[key] for key in ("step", *FULL)}
    state["step"] = torch.as_tensor(state["step"]).clone()
    ready(state, param, is_packed)
    return state


def _placed_like(whole: Tensor, param: Tensor) -> Tensor:
    if local_part(param) is param:
        return whole
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(param, DTensor)
    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
