"""Reads and writes a model's weights in the same way, whether it is on one device or in shards."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import distributed
from ..._compat.modules import is_flattened
from ..._compat.wrappers import local_part, plain_name, unwrapped
from ...distributed.four_bit import give_weight
from ...distributed.streaming import WeightStream
from ..storage.pieces import LazyTensor, Piece, StoredWeights, run_of, whole
from ..storage.reading import fitting_weights
from . import four_bit
from .placement import Placement

T = TypeVar("T")


def _shard(model: nn.Module, placement: Placement) -> nn.Module:
    """Shards the model before either trainer sees it, so that `fsdp_config` means the same to both."""
    from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision

    config, plan, device = placement.fsdp, placement.sharding, placement.ranks.device
    assert config and plan
    mesh, precision = distributed.device_mesh(device, plan.shards), placement.fsdp_precision
    if config.version == 2:
        distributed.apply_plan(model, plan, mesh, device, precision, casts_inputs=True)
        return model
    return distributed.shard_flat(
        model,
        mesh,
        device,
        reshard=config.sharding_strategy != "SHARD_GRAD_OP",
        mixed_precision=MixedPrecision(*precision),
        limit_all_gathers=config.limit_all_gathers,
        forward_prefetch=config.forward_prefetch,
        backward_prefetch=getattr(BackwardPrefetch, config.backward_prefetch, None),
    )


class PlacedModel:
    """Holds a model on its device or in shards. Every rank makes every call, and rank 0 gives the values."""

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        self.placement, self._ranks = placement, placement.ranks
        described = (
            self._ranks.on_main(lambda: _describe(model)) if placement.is_sharded else _describe(model)
        )
        # By each name in the state dict: its shape, and the first name of the same tensor.
        self.shapes, self.first_names = described
        self.packed = four_bit.packed_layers(model)  # `shapes`, `piece` and `whole` give them unpacked.
        if placement.half_dtype:
            four_bit.compute_in(model, placement.half_dtype)
        self.module = _shard(model, placement) if placement.is_sharded else model
        named = {plain_name(name): x for name, x in self.module.named_parameters(remove_duplicate=False)}
        self.weights = {name: named[name] for name in self.first_names.values() if name in named}
        self.trained = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        self.buffer_names = [name for name, first in self.first_names.items() if first not in named]
        cut = {name for name, x in self.weights.items() if is_flattened(x) or local_part(x) is not x}
        self.split = cut - self.packed.keys()  # Of any other weight, each rank's `piece` is the whole.
        own = {name: local_part(self.weights[name]).numel() for name in cut}
        # What each rank holds of one copy of the model, and this rank's place among them.
        self._lengths = self._ranks.on_all(lambda: own)[: placement.shards] if placement.is_sharded else [own]
        self._place = self._ranks.rank % placement.shards
        self.stream: WeightStream | None = None  # It is set if some frozen weights wait on the host.

    def _at_home(self) -> None:
        """Puts offloaded weights on the host, since a copy on the card is gone once later layers run."""
        if self.stream:
            self.stream.to_host()

    def piece(self, name: str, like: Tensor | None = None) -> Piece:
        """Returns this rank's part of a weight, or of a tensor that is cut `like` it, where it lies."""
        self._at_home()
        if name in self.packed:
            values = four_bit.unpacked(self.packed[name], self.packed_weight(name))
            return Piece(self.shapes[name], 0, values.reshape(-1))
        values = local_part(self.weights[name] if like is None else like).detach().reshape(-1)
        return Piece(self.shapes[name], self._start(name), values)

    def _start(self, name: str) -> int:
        return sum(lengths.get(name, 0) for lengths in self._lengths[: self._place])

    def whole(self, name: str, like: Tensor | None = None) -> Tensor:
        """Returns a weight or a buffer by any of its names, on every rank's device."""
        name = self.first_names[name]
        if name not in self.weights:
            return self._buffer(name)
        own = self.piece(name, like)
        values = self._joined(name, own.values) if name in self.split else own.values
        return (values.to(self._ranks.device) if self.stream else values).view(own.shape)

    def _joined(self, name: str, own: Tensor) -> Tensor:
        sizes = [lengths[name] for lengths in self._lengths]
        joined = own.new_empty(sum(sizes))
        for rank, part in enumerate(joined.split(sizes)):
            if len(part):
                dist.broadcast(part.copy_(own) if rank == self._ranks.rank else part, rank)
        return joined

    def packed_weight(self, name: str) -> nn.Parameter:
        """Returns a 4-bit weight by any of its names, whole and still packed."""
        name = self.first_names[name]
        layer = self.packed[name]
        self._at_home()
        if name not in self._lengths[0]:
            return four_bit.copy_on(layer.weight, self._ranks.device) if self.stream else layer.weight
        joined = self._joined(name, local_part(self.weights[name]).detach().view(-1))
        return four_bit.from_parts(joined.view(layer.quant_storage)[:, None], layer.quant_state)

    @torch.no_grad()
    def fill_packed(self, name: str, weight: Any) -> None:
        """Keeps this rank's part of a packed `weight`, and all of its scales."""
        layers = [layer for other, layer in self.packed.items() if self.first_names[other] == name]
        if name not in self._lengths[0]:
            self.weights[name] = weight
            for layer in layers:
                give_weight(layer, weight)
            return
        own = local_part(self.weights[name]).view(-1)
        own.copy_(weight.data.view(-1).view(own.dtype)[self._start(name) :][: len(own)])
        for layer in layers:
            layer.quant_state, layer.quant_storage = weight.quant_state, weight.dtype

    def _buffer(self, name: str) -> Tensor:
        path, _, attribute = name.rpartition(".")
        return unwrapped(self.module.get_submodule(path)).get_buffer(attribute)

    @torch.no_grad()
    def fill(self, name: str, value: Tensor | LazyTensor, like: Tensor | None = None) -> None:
        """Reads only this rank's part of `value`."""
        self._at_home()
        name = self.first_names[name]
        if name not in self.weights:
            self._buffer(name).copy_(whole(value))
        elif name not in self.split:
            (self.weights[name] if like is None else like).copy_(whole(value))
        elif len((own := self.piece(name, like)).values):
            own.values.copy_(run_of(value, own.start, len(own.values)))

    def load(self, stored: StoredWeights, path: Path) -> None:
        for name, value in fitting_weights(stored, self.trained, self.shapes, path).items():
            self.fill(name, value)

    def is_finite(self) -> bool:
        each = [self.piece(name).values.isfinite().all() for name in self.trained]
        own = torch.stack([x.to(self._ranks.device) for x in each]).all()
        return not self._ranks.any(not own)

    def at_rest(self, action: Callable[[nn.Module], T]) -> T:
        """Returns `action(module)` with no gradient or dropout.

        It runs inside the call that FSDP gathers for.
        """
        inner, results = unwrapped(self.module), []
        modes, own_forward = (
            {part: part.training for part in self.module.modules()},
            vars(inner).get("forward"),
        )

        def forward(action: Callable[[nn.Module], T]) -> None:
            del inner.forward
            if own_forward is not None:
                inner.forward = own_forward
            results.append(action(inner))

        try:
            self.module.eval()
            inner.forward = forward
            with torch.no_grad():
                self.module(action=action)  # On a GPU, FSDP2 fails on a call with no argument.
        finally:
            for part, mode in modes.items():
                part.training = mode
        return results[0]


def _describe(model: nn.Module) -> tuple[dict[str, torch.Size], dict[str, str]]:
    tensors, firsts = model.state_dict(keep_vars=True), dict[int, str]()
    packed = {name: four_bit.unpacked_shape(layer) for name, layer in four_bit.packed_layers(model).items()}
    scales = tuple(f"{name}." for name in packed)
    tensors = {name: x for name, x in tensors.items() if not name.startswith(scales)}
    return (
        {name: x.shape for name, x in tensors.items()} | packed,
        {name: firsts.setdefault(id(x), name) for name, x in tensors.items()},
    )
