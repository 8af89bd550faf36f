"""Supplies the functions by which Composer learns how to shard, checkpoint and initialise a model."""

from collections.abc import Iterable
from functools import partial

import torch
from composer.core import State
from composer.utils import dist
from torch import nn

from .. import distributed
from .._compat.composer import CHECKPOINT_MARK, WRAP_MARK


def _is_among(layers: set[nn.Module], module: nn.Module) -> bool:
    return module in layers


def _is_unit(units: set[nn.Module], lists: Iterable[nn.ModuleList], module: nn.Module) -> bool:
    """Under FSDP2 a layer is by now inside its checkpointing wrapper, and the wrapper is the unit."""
    is_member = any(module in members for members in lists)
    return is_member and any(inner in units for inner in module.modules())


def prepare(state: State) -> None:
    """Supplies what the model does not bring. Without these, it is one unit, and nothing is checkpointed."""
    if state.fsdp_config is None:
        return
    if state.auto_microbatching and dist.get_world_size() > 1:
        raise ValueError(
            "device_train_microbatch_size='auto' can hang under FSDP, when one rank runs out of memory while "
            "the others wait for its weights. Set it to a number."
        )
    units = distributed.text_units if state.fsdp_config_version == 2 else distributed.units
    for child in state.model.children():
        lists = distributed.layer_lists(child)
        if not lists:
            continue
        layers = {layer for members in lists for layer in members}
        for name, mark, function in (
            ("fsdp_wrap_fn", WRAP_MARK, partial(_is_unit, set(units(child)), lists)),
            ("activation_checkpointing_fn", CHECKPOINT_MARK, partial(_is_among, layers)),
            ("param_init_fn", "param_init_fn", distributed.MetaInit(child)),
        ):
            # Marks inside the layers say that the user has chosen. One on the head or the root only adds.
            chosen = any(hasattr(module, mark) for layer in layers for module in layer.modules())
            if not (chosen or hasattr(child, name)):
                setattr(child, name, function)


def after_wrapping(state: State) -> None:
    """Lets FSDP2's ranks differ in whether they have images, and makes that an error for FSDP1's."""
    if state.fsdp_config is not None and state.fsdp_config_version == 2:
        distributed.keep_in_step(state.model)
    device = torch.device("cuda" if state.device.name == "gpu" else "cpu")
    distributed.refuse_uneven_images(state.model, device)
