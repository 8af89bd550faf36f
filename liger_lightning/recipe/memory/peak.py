"""This module finds a step's peak of allocated memory: at the loss, in a layer's backward pass, or after."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor, nn

from ... import distributed
from ...block import memory as block
from ...block.context import keeps_attention
from ...block.loss_memory import adds_in_place, loss_bytes
from ...block.recompute import LEVELS, Recompute
from ...block.weight_memory import WAITING_SHARE
from ...distributed.footprint import LayerActivations, ModelUnits, StepMemory, footprint
from ...distributed.layers import largest_list
from ...optim._eight_bit import BYTES_A_WEIGHT
from ...rewrite.discovery.widths import layer_widths, main_layers
from ...rewrite.runtime.offload import pinned_bytes
from ..config.schema import Optimizer
from ..model.offloading import FrozenLayers
from ..model.placement import Placement
from ..model.spec import ModelSpec
from ..model.weight_groups import hidden_matrices
from .images import ImageBytes, image_bytes

# A graph captures layers in pieces whose gradients take about this much.
_PIECE_BYTES = 2**28
_STATES = {"decoupled_adamw": 2, "adamw": 2, "muon": 2, "decoupled_lionw": 1, "adafactor": 0}


@dataclass(frozen=True)
class Estimate:
    """These sizes are in bytes.

    The peak is less than the sum: activations are freed while gradients are made.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    loss: int
    peak: int
    host: int = 0  # Pinned, for activations that wait there.
    host_weights: int = 0  # Pinned too. They are no part of `weights`.


@dataclass(frozen=True)
class StepShape:
    """This is all that the peak depends on, on one rank."""

    model: ModelSpec
    trainee: nn.Module  # The model on the meta device, with what an objective adds to it.
    beside: ModelSpec | None  # A reference or a teacher.
    lengths: tuple[int, ...]  # Of the sequences in the largest microbatch, with any padding that is kept.
    recompute: Recompute
    room: float | None  # What "auto" may fill. Where that is unknown, it stands for "cheap".
    fuses_block: bool
    fuses_halves: bool  # Of the layers that are not blocks.
    fuses_loss: bool
    autocasts: bool
    accumulates: bool
    optimizer: Optimizer
    keeps_activations: bool
    placement: Placement
    image_values: int = 0  # The most pixel values that a microbatch has.

    @property
    def images(self) -> ImageBytes:
        recomputes = self.placement.checkpoints_activations
        return image_bytes(self.model.skeleton, self.image_values, self.work, recomputes)

    @property
    def frozen_layers(self) -> list[FrozenLayers]:
        return frozen_layers(self.trainee, self.model, self.beside)

    @property
    def ranks(self) -> int:
        return self.placement.ranks.count

    @property
    def ranks_per_row(self) -> int:
        return self.placement.ranks.per_row

    @property
    def leanest(self) -> Recompute:
        """Returns the last level that "auto" may take."""
        if self.ranks_per_row > 1:
            return Recompute.MLP if self.fuses_block else Recompute.CHEAP
        return Recompute.OFFLOAD

    @property
    def shards(self) -> int:
        return self.placement.shards

    @property
    def tokens(self) -> int:
        return -(-sum(self.lengths) // self.ranks_per_row)

    @property
    def work(self) -> int:
        """Returns the bytes of a value in the matrix products."""
        return 2 if self.autocasts else self.model.base_skeleton.dtype.itemsize

    @property
    def is_rounded_as_gathered(self) -> bool:
        return self.placement.gathered_dtype is not None and not self.model.packed

    @property
    def stream(self) -> int:
        """Returns the same for the residual stream, and for the weights as the layers see them."""
        return self.work if self.is_rounded_as_gathered else self.model.base_skeleton.dtype.itemsize


def frozen_layers(trainee: nn.Module, model: ModelSpec, beside: ModelSpec | None) -> list[FrozenLayers]:
    """Returns what can be offloaded, of the trained model and of any beside it."""
    others = [FrozenLayers.of(beside.on_meta().requires_grad_(False), beside)] if beside else []
    return [FrozenLayers.of(trainee, model), *others]


def estimate(step: StepShape) -> Estimate:
    if step.shards > 1:
        return _sharded(step)
    images = step.images
    room = step.room and step.room - images.kept
    return _with_images(_without_images(replace(step, room=room)), images)


def _sharded(step: StepShape) -> Estimate:
    """Under "auto", it is the estimate at the first level that fits, taken by every layer."""
    assert step.placement.sharding
    levels: Sequence[Recompute] = [step.recompute]
    if step.recompute.is_automatic:
        levels = LEVELS[LEVELS.index(Recompute.CHEAP) : LEVELS.index(step.leanest) + 1]
    for level in levels:
        found = ShardedStep(replace(step, recompute=level)).estimate(step.placement.sharding)
        if not step.room or found.peak <= step.room:
            break
    return found


def _with_images(found: Estimate, images: ImageBytes) -> Estimate:
    # The tower's layers run while the language model holds neither activations nor a loss.
    beyond = max(images.working - found.activations - found.loss, 0)
    return replace(found, activations=found.activations + images.kept, peak=found.peak + images.kept + beyond)


def _without_images(step: StepShape) -> Estimate:
    weights = _bytes(step.trainee.parameters()) - _saved_by_packing(step.model)
    if step.beside:
        weights += _bytes(step.beside.skeleton.parameters()) - _saved_by_packing(step.beside)
    # Until the share is chosen, a step is planned with all that can be on the host.
    share = 1.0 if step.placement.offloaded_share is None else step.placement.offloaded_share
    offloaded = step.frozen_layers if step.placement.offloads_weights else []
    weights -= sum(x.saved(share) for x in offloaded)
    idle = set() if step.model.settings.sees_images else distributed.tower_weights(step.trainee)
    trained = [weight for weight in step.trainee.parameters() if weight.requires_grad]
    reached = [weight for weight in trained if weight not in idle]
    gradients = _bytes(reached)
    optimizer, in_backward = _state_bytes(step, reached), step.optimizer.in_backward
    buckets = _bytes(trained) if step.ranks > 1 else 0  # DDP keeps a second copy of the gradients there.
    accumulated = gradients if step.accumulates else 0
    steady = weights + optimizer + buckets + accumulated

    widths = layer_widths(step.model.skeleton)
    layers, (loss, head_gradient) = _layers(step, widths), _loss(step)
    embedding, head = (x.weight for x in _ends(step.model))
    is_in_place = step.accumulates and step.fuses_loss and adds_in_place(head, step.tokens, step.work)
    if is_in_place:
        loss, head_gradient = loss - head_gradient, 0
    waiting = int(WAITING_SHARE * _bytes(trained)) if in_backward else 0
    waits = waiting + (head_gradient if embedding is head or not (step.accumulates or in_backward) else 0)
    levels = (step.recompute.where_it_fits,) * len(layers)
    if step.recompute.is_automatic and step.room and layers and step.keeps_activations:
        planned = [x._replace(new_grads=0) for x in layers] if step.accumulates or in_backward else layers
        levels = block.choose(planned, step.room - steady, loss, waits, step.leanest)
    kept = [x.kept[level] if step.keeps_activations else 0 for x, level in zip(layers, levels, strict=True)]
    working = [layer.working_at(level) for layer, level in zip(layers, levels, strict=True)]
    host = sum(_host_bytes(step, x) for x, level in zip(widths, levels, strict=True) if level.offloads)
    if in_backward:  # Only the newest gradients are alive, with a few that wait to be applied together.
        newest = [_gradient_bytes(embedding), head_gradient, *(int(layer.new_grads) for layer in layers)]
        gradients = max(newest) + waiting
    host_weights = sum(x.on_host(share) for x in offloaded)
    whole = Estimate(weights, gradients, optimizer, int(sum(kept)), loss, 0, host, host_weights)

    # A layer's gradients join those of the later layers, or are added to an earlier microbatch's and freed.
    own = [layer.new_grads for layer in layers]
    grads = own if step.accumulates or in_backward else list(accumulate(reversed(own)))[::-1]
    backward = map(sum, zip(accumulate(kept, initial=0), working, grads, strict=False))
    # A tied embedding adds its rows to the head's gradient if they are few, and else makes one of its own.
    is_added = step.fuses_loss and 3 * step.tokens <= len(head)
    needs_none = not step.accumulates or (embedding is head and is_added and is_in_place)
    extra = 0 if needs_none else _gradient_bytes(embedding)
    if embedding is head and not is_added:
        extra += _gradient_bytes(embedding)
    update = _update_bytes(step, reached)
    peak = steady + max(
        whole.activations + loss,
        waits + max(backward, default=0),
        gradients - accumulated + max(extra, update),
    )
    return replace(whole, peak=int(peak))


def _state_bytes(step: StepShape, weights: Sequence[Tensor]) -> int:
    if step.optimizer.state_bits:
        return int(BYTES_A_WEIGHT * sum(x.numel() for x in weights))
    has_one_moment = hidden_matrices(step.trainee) if step.optimizer.name == "muon" else set()
    return _STATES[step.optimizer.name] * _bytes(weights) - _bytes(has_one_moment.intersection(weights))


def _update_bytes(step: StepShape, weights: Sequence[Tensor]) -> int:
    """Returns the temporaries of the update, which all but AdamW make of one weight at a time."""
    if step.optimizer.name == "muon":
        return 6 * 4 * max((x.numel() for x in hidden_matrices(step.trainee) if x.requires_grad), default=0)
    return 0 if "adamw" in step.optimizer.name else 3 * max((x.nbytes for x in weights), default=0)


def replayed_peak(step: StepShape) -> int:
    """Returns the peak while CUDA graphs replay the layers, whose pool stays reserved through the whole step.

    The pool holds what the layers save, one layer's working memory, and the gradients of one captured piece.
    """
    eager, layers = _without_images(step), _layers(step, layer_widths(step.model.skeleton))
    level = step.recompute.where_it_fits
    working = max((layer.working_at(level) - layer.kept[level] for layer in layers), default=0)
    piece = max(max((layer.new_grads for layer in layers), default=0), min(_PIECE_BYTES, eager.gradients))
    buckets = eager.gradients if step.ranks > 1 else 0
    steady = eager.weights + eager.optimizer + buckets + eager.activations + working + piece
    at_the_loss = eager.loss + (eager.gradients if step.accumulates else 0)
    # The pool stays reserved while the tower runs.
    return max(eager.peak, int(steady + max(at_the_loss, eager.gradients))) + sum(step.images)


def _gradient_bytes(weight: Tensor) -> int:
    return weight.nbytes if weight.requires_grad else 0


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


def _saved_by_packing(model: ModelSpec) -> int:
    return sum(x.nbytes - sum(size) for x, size in model.packed_in(model.skeleton).items())


def _ends(model: ModelSpec) -> tuple[nn.Embedding, nn.Linear]:
    return model.skeleton.get_input_embeddings(), model.skeleton.get_output_embeddings()


def _layers(step: StepShape, widths: Sequence[block.LayerWidths]) -> list[block.LayerBytes]:
    packed, is_long, sizes = step.model.packed_weights, keeps_attention(step.lengths), []
    # Under `disable_grad`, the layers below the first trained weight have no backward pass.
    is_reached = not step.model.disable_grad or step.placement.checkpoints_activations
    is_reached = is_reached or any(x.requires_grad for x in _ends(step.model)[0].parameters())
    for own, layer in zip(widths, main_layers(step.model.skeleton), strict=True):
        weights = list(layer.parameters())
        cast = [x for x in weights if x.itemsize != step.work and not step.is_rounded_as_gathered]
        # Experts are cast, and 4-bit weights unpacked, for one product at a time.
        passing = {x for x in cast if x.ndim == 3} | packed.intersection(weights)
        casts = step.work * sum(x.numel() for x in cast if x not in passing)
        grads = _bytes(x for x in weights if x.requires_grad)
        size, fused = (
            block.layer_bytes(
                own,
                step.tokens,
                step.stream,
                step.work,
                is_fused,
                casts,
                grads,
                is_long,
                step.ranks_per_row > 1,
            )
            for is_fused in (step.fuses_block, True)
        )
        if step.fuses_halves:
            size = size.halfway_to(fused)
        if not (is_reached := is_reached or grads > 0):
            size = size._replace(kept=dict.fromkeys(size.kept, 0))
        sizes.append(size.beside(step.work * max((x.numel() for x in passing), default=0)))
    return sizes


def _host_bytes(step: StepShape, widths: block.LayerWidths) -> int:
    """Returns the pinned bytes of an offloaded layer's input, and on long rows of its attention's output."""
    mixed = widths.mixed * step.work if keeps_attention(step.lengths) and not widths.choices else 0
    sizes = widths.hidden * step.stream, mixed, widths.third * step.work
    return sum(pinned_bytes(step.tokens * size) for size in sizes if size)


def _loss(step: StepShape) -> tuple[int, int]:
    """Returns what the loss holds beside the layers' activations, and the size of the head's gradient."""
    head = _ends(step.model)[1].weight
    return loss_bytes(head, step.tokens, step.stream, step.work, step.fuses_loss), _gradient_bytes(head)


class ShardedStep:
    """Estimates one step under any plan that shards."""

    def __init__(self, step: StepShape) -> None:
        precision, widths = step.placement.fsdp_precision, layer_widths(step.model.skeleton)
        level = step.recompute.where_it_fits
        layers = {
            layer: LayerActivations(size.kept[level] if step.keeps_activations else 0, size.working_at(level))
            for layer, size in zip(largest_list(step.trainee), _layers(step, widths), strict=False)
        }
        self.units = ModelUnits(step.trainee, precision, step.model.packed_in(step.trainee))
        self._beside: ModelUnits | None = None
        if step.beside:
            frozen = step.beside.on_meta().requires_grad_(False)
            self._beside = ModelUnits(frozen, precision, step.beside.packed_in(frozen))
        trained = [weight for weight in step.trainee.parameters() if weight.requires_grad]
        states = _state_bytes(step, trained) / _bytes(trained)
        self._memory = StepMemory(layers, _loss(step)[0], states, step.accumulates)
        self._host = sum(_host_bytes(step, x) for x in widths) if level.offloads else 0
        self._images = step.images

    def estimate(self, plan: distributed.ShardingPlan) -> Estimate:
        weights, gradients, optimizer, peak = footprint(self.units, self._memory, plan)
        if self._beside:
            other = footprint(self._beside, StepMemory({}, 0), plan)
            weights, peak = weights + other.weights, peak + other.peak
        activations = sum(x.kept for x in self._memory.layers.values())
        found = Estimate(
            weights, gradients, optimizer, int(activations), int(self._memory.loss), peak, self._host
        )
        return _with_images(found, self._images)
