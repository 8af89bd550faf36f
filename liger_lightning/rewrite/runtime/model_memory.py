"""This module reads from a model, as it is now, what the memory model needs to know of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.modules import hooks_of, is_sharded, is_streamed, parameters_of, whole_shape
from ..._compat.wrappers import is_checkpointed, local_part, unwrapped
from ...block import memory
from ...block.loss_memory import loss_bytes
from ...block.recompute import LEVELS, Recompute
from ...block.weight_memory import WAITING_SHARE, WeightMemory
from ...ops._precision import matmul_dtype
from ..core.calls import embedding_of, head_of
from ..core.declined import Declined
from ..core.hooks import any_must_run
from ..discovery.plans import layers_at
from ..discovery.watched import WatchedBackbone
from ..discovery.widths import widths_of
from ..probing import stand_in
from ..probing.code import first_foreign
from .offload import pinned_bytes


class BatchShape(NamedTuple):
    """This is what a forward's memory depends on, apart from the model.

    Attributes:
        is_long: Attention's output is kept at every level.
        is_share: The tokens are one rank's share of the rows.
        uses_blocks: Layers can run as blocks, which they cannot on their padding.
        fuses_loss: None if the caller computes the loss, in a way that is unknown.
        input_trains: The embeddings were passed in, and need a gradient.
    """

    tokens: int
    is_long: bool = False
    is_share: bool = False
    uses_blocks: bool = True
    fuses_loss: bool | None = True
    input_trains: bool = False


class _Layer(NamedTuple):
    """These are one layer's facts. The sizes are in bytes.

    Attributes:
        kind: What the report calls it.
        casts: The copies of its weights that wait for the backward pass.
        passing: What its weights and gradients take only while it runs.
        lasting: What its backward pass adds until the optimizer's step.
        is_reached: It or something before it trains.
        is_checkpointed: The user checkpoints it.
    """

    widths: memory.LayerWidths
    kind: str | None
    casts: int
    passing: float
    lasting: int
    is_reached: bool
    is_checkpointed: bool


@dataclass(frozen=True)
class ModelMemory:
    """It holds numbers only, and so keeps no model alive. The sizes are in bytes.

    Attributes:
        stream, work: The size of a value in the residuals, and in the products.
        head: A meta tensor like the head's weight, or like the embedding's if there is no head.
        waiting: The gradients that wait while the layers' backward passes run.
        idle: The room that the optimizer's state will fill after the first backward pass, if it is AdamW.
    """

    layers: tuple[_Layer, ...]
    stream: int
    work: int
    head: Tensor
    has_head: bool
    waiting: float
    idle: float

    def layer_bytes(self, batch: BatchShape) -> list[memory.LayerBytes]:
        sizes = {layer: self._bytes_of(layer, batch) for layer in set(self.layers)}
        return [sizes[layer] for layer in self.layers]

    def _bytes_of(self, layer: _Layer, batch: BatchShape) -> memory.LayerBytes:
        def sized(is_fused: bool) -> memory.LayerBytes:
            rest = layer.casts, layer.lasting, batch.is_long, batch.is_share
            return memory.layer_bytes(layer.widths, batch.tokens, self.stream, self.work, is_fused, *rest)

        kind = layer.kind if batch.uses_blocks else None
        size = sized(False).halfway_to(sized(True)) if kind == "half_block" else sized(kind == "block")
        if not (layer.is_reached or batch.input_trains):
            size = size._replace(kept=dict.fromkeys(LEVELS, 0))
        elif layer.is_checkpointed:
            size = size._replace(kept={x: min(size.kept[x], size.kept[Recompute.FULL]) for x in LEVELS})
        return size.beside(layer.passing)

    def loss_bytes(self, batch: BatchShape) -> tuple[int, int]:
        """Returns the least and the most that the loss may hold. They differ where it is the caller's own."""
        fused, unfused = (
            loss_bytes(self.head, batch.tokens, self.stream, self.work, x) for x in (True, False)
        )
        if not self.has_head:
            return 0, fused
        return unfused if batch.fuses_loss is False else fused, fused if batch.fuses_loss else unfused


def widths_in(backbone: nn.Module, layers: Iterable[nn.Module]) -> list[memory.LayerWidths]:
    hidden = vars(stand_in.base_of(embedding_of(backbone)))["embedding_dim"]
    return [widths_of(layer, hidden, getattr(backbone, "config", None)) for layer in layers]


def host_bytes(widths: Iterable[memory.LayerWidths], batch: BatchShape, stream: int, work: int) -> int:
    """Returns the pinned memory that these layers take when they offload."""
    attention = batch.tokens * work if batch.is_long else 0
    return sum(
        pinned_bytes(batch.tokens * x.hidden * stream)
        + pinned_bytes(attention * x.mixed)
        + (pinned_bytes(batch.tokens * x.third * stream) if x.third else 0)
        for x in widths
    )


def value_sizes(backbone: nn.Module) -> tuple[int, int]:
    """Returns the bytes of a value in the residuals, and in the products."""
    weight = next(embedding_of(backbone).parameters())
    if local_part(weight) is not weight:  # FSDP has yet to gather it, most likely in half precision.
        return 2, 2
    return weight.itemsize, matmul_dtype(weight).itemsize


def read_memory(
    backbone: nn.Module,
    watched: WatchedBackbone,
    widths: Sequence[memory.LayerWidths],
    model: nn.Module,
    device: torch.device,
    uses_blocks: bool,
) -> ModelMemory:
    """Walks the weights. `model` is the outermost one that is known, which may be the backbone itself.

    Raises:
        Declined: The layers are not all on `device`, or running one twice might not be harmless.
    """
    assert watched.plan is not None
    (stream, work), needs, embedding = value_sizes(backbone), WeightMemory(), embedding_of(backbone)
    # `enable_input_require_grads` and prompt tuning work through hooks.
    is_reached = _trains(embedding) or any(hooks_of(embedding))
    layers, all_freed = [], 0
    wrapped = layers_at(backbone, watched.plan.path)
    for outer, (layer, kind, _), own in zip(wrapped, watched.outcomes(backbone), widths, strict=True):
        modules = list(layer.modules())
        weights = [x for module in modules for x in parameters_of(module).values() if x is not None]
        if not is_streamed(layer) and any(x.device != device for x in weights):
            raise Declined("the layers are on several devices")
        _require_repeatable(modules, is_ours=uses_blocks and kind == "block")
        trained = [x for x in weights if x.requires_grad]
        lasting, freed = needs.coming_gradients(x for x in trained if x.is_leaf)
        all_freed += freed
        casts, passing = _copies(weights, work, any(map(is_sharded, modules)))
        # A gradient that is added to an earlier one, or applied at once, lasts no longer than the layer.
        passing += sum(local_part(x).nbytes for x in trained) - lasting
        # Under `in_backward`, the first backward pass also makes the state.
        lasting += int(needs.coming_state(trained)) if freed else 0
        is_reached = is_reached or bool(trained)
        checkpoints = is_checkpointed(outer) or _has_the_switch_on(layer) or _has_the_switch_on(backbone)
        layers.append(_Layer(own, kind, casts, passing, lasting, is_reached, checkpoints))
    head = head_of(model) if hasattr(model, "get_output_embeddings") else None
    like = _like(head if head is not None else embedding, widths[0].hidden)
    waiting = WAITING_SHARE * all_freed + (like.numel() * stream if like.requires_grad else 0)
    idle = 0 if all_freed else needs.coming_state(model.parameters())
    return ModelMemory(tuple(layers), stream, work, like, head is not None, waiting, idle)


def _require_repeatable(modules: Sequence[nn.Module], is_ours: bool) -> None:
    """Declines a layer whose second run might count something twice, or wait for ranks that run it once."""
    inner = modules[1:]
    if any_must_run([table for module in inner for table in hooks_of(module)]):
        raise Declined("a layer's children are hooked")
    if any(unwrapped(module) is not module for module in inner):
        raise Declined("a layer's children are wrapped")
    if not is_ours and first_foreign(modules) is not None:
        raise Declined("a layer runs foreign code")


def _copies(weights: Sequence[Tensor], work: int, is_gathered: bool) -> tuple[int, int]:
    """Returns the bytes of the weights' copies that wait for the backward pass, and of those that do not."""
    if is_gathered:  # This layer and the next are whole, and so are this one's gradients.
        sizes = [(torch.Size(whole_shape(x) or x.shape).numel(), x) for x in weights]
        return 0, sum(size * min(work, x.itemsize) * (2 + x.requires_grad) for size, x in sizes)
    cast = [x for x in weights if x.is_floating_point() and x.itemsize != work]
    # Experts are cast, and 4-bit weights unpacked, for one product at a time.
    passing = [x.numel() for x in cast if x.ndim == 3]
    passing += [2 * x.numel() for x in weights if x.dtype == torch.uint8]
    return work * sum(x.numel() for x in cast if x.ndim != 3), work * max(passing, default=0)


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _has_the_switch_on(module: nn.Module) -> bool:
    return bool(getattr(module, "gradient_checkpointing", False)) and module.training


def _like(head: nn.Module, hidden: int) -> Tensor:
    base = stand_in.base_of(head)
    classes = found[1] if (found := stand_in.widths(base)) else vars(base)["num_embeddings"]
    return torch.empty(classes, hidden, device="meta", requires_grad=_trains(base))
