"""This module replays a capture as nodes of autograd. Nothing that leaves here lies in the graphs' memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...._compat.graphs import backward_keeps_its_graph
from ...._compat.tensors import reshaped_apart
from ....block.dropout import draw_key
from ....ops._accumulation import InPlace
from ....ops._autograd import Context, FusedFunction, Gradients, Unchanged
from ....ops._precision import without_autocast
from ....ops._rows import place_rows
from ...core.declined import Declined
from ...core.layout import Layout
from .accumulation import gradients
from .capture import Capture, LayerGroup
from .inputs import Inputs
from .snapshot import Snapshot


class Replay:
    """It replays one forward pass. The pool is its own until its last backward pass, or until it is freed."""

    def __init__(self, capture: Capture, snapshot: Snapshot, layout: Layout) -> None:
        self._held: tuple[Capture, Snapshot] | None = capture, snapshot
        self.layout, self.tokens, self.is_spent = layout, sum(layout.segments.lengths), False

    @property
    def is_over(self) -> bool:
        return self._held is None

    @property
    def capture(self) -> Capture:
        assert self._held is not None
        return self._held[0]

    @property
    def snapshot(self) -> Snapshot:
        assert self._held is not None
        return self._held[1]

    def forward(self, inputs: Inputs, on_host: Layout) -> Tensor:
        """Returns the last layer's output in the batch's shape. It declines if the layers have changed."""
        capture, x = self.capture, inputs.x
        generator = torch.cuda.default_generators[x.device.index] if x.is_cuda else torch.default_generator
        random_state = generator.get_state()
        capture.table.fill(on_host, [draw_key(x.device) for _ in capture.drawers])
        with torch.no_grad():
            for (source, axis), out in zip(inputs.sources, capture.sources, strict=True):
                capture.table.gather(source, axis, on_host.shape, out)
        if capture.casts:
            capture.casts.refresh()
        capture.forward()
        if not self.snapshot.holds():  # The replay has written to nothing but the graphs' own memory.
            generator.set_state(random_state)
            raise Declined("the layers have changed")
        for group in capture.groups:
            sources = (inputs.sources[place][0] for place in group.sources)
            x = _Node.apply_with((self, group, x, *sources), group.weights)
        return x

    def padded(self, rows: Tensor) -> Tensor:
        rows, (count, length) = rows[0, : self.tokens], self.layout.shape
        own = (
            rows.clone() if self.layout.index is None else place_rows(rows, self.layout.index, count * length)
        )
        return reshaped_apart(own, (count, length, rows.shape[-1]))

    def output(self) -> Tensor:
        """Returns the last layer's output in the batch's shape, with shared tokens in each row."""
        y = self.capture.y
        return self.padded(y) if self.layout.examples is None else self.layout.restore(y[:, : self.tokens])

    def _begin_backward(self, dy: Tensor) -> None:
        capture = self.capture
        if self.snapshot.has_moved():
            raise RuntimeError(
                "A layer's weights were moved between a forward pass and its backward pass, which a CUDA "
                "graph cannot follow. Use graphs=False."
            )
        if self.is_spent:  # An earlier backward pass has overwritten the activations.
            capture.forward()
        self.is_spent = True
        if (examples := self.layout.examples) is None:
            capture.table.gather(dy, 1, self.layout.shape, capture.dy)
        else:
            rows, real = dy.flatten(0, 1), self.layout.real_index
            capture.dy[0, : self.tokens] = examples.copies.sum(rows if real is None else rows[real])
        capture.dy[0, self.tokens :].zero_()

    def backward(
        self, group: LayerGroup, dy: Tensor, wants_input: bool, weights: Sequence[Tensor], into: InPlace
    ) -> Gradients:
        capture = self.capture
        if group is capture.groups[-1]:
            self._begin_backward(dy)
        assert group.backward is not None
        group.backward()
        with without_autocast(dy):
            grads = gradients(weights, group.grads, group.large, group.products, into)
        is_first = group is capture.groups[0]
        dx = dy.new_empty(0) if wants_input else None
        if wants_input and is_first:
            assert capture.dx is not None
            dx = self.padded(capture.dx)
        of_sources = [None if x is None else self.padded(x) for x in group.source_grads]
        if (is_first or not wants_input) and not backward_keeps_its_graph():
            self._held = None
        return dx, *of_sources, *grads


class _Node(FusedFunction):
    """It is a group of layers in autograd's graph.

    Between two groups, an empty tensor stands for the hidden states, which stay in the pool.
    """

    @staticmethod
    def forward(ctx: Context, replay: Replay, group: LayerGroup, x: Tensor, *trained: Tensor) -> Tensor:
        """`trained` are the group's per-layer inputs that need a gradient, and then its weights."""
        groups = replay.capture.groups
        ctx.replay, ctx.number = replay, next(n for n, other in enumerate(groups) if other is group)
        ctx.save_for_backward(x.new_empty(0))  # A second pass without retain_graph is then the usual error.
        ctx.trained = Unchanged(trained[len(group.sources) :])  # Saving hundreds of them would be slow.
        ctx.frozen = Unchanged(replay.snapshot.frozen_matrices() if group is groups[-1] else ())
        return replay.output() if group is groups[-1] else x.new_empty(0)

    @staticmethod
    def backward(ctx: Context, dy: Tensor) -> Gradients:
        _, weights = ctx.saved_tensors, ctx.trained.weights
        ctx.trained.check()
        ctx.frozen.check()
        if not backward_keeps_its_graph():
            ctx.trained = ctx.frozen = None
        group = ctx.replay.capture.groups[ctx.number]
        return None, None, *ctx.replay.backward(group, dy, ctx.needs_input_grad[2], weights, InPlace(ctx))
