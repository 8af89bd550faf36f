"""A model's recognised decoder layers: decide for each batch whether they take a layout, and which."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._wrappers import unwrapped
from ..ops._precision import matmul_dtype
from . import recompute, stand_in
from .attention import SegmentedAttention
from .layer import FusedLayer
from .layout import Layout, SteadyShapes, plan
from .older_masks import let_layouts_through
from .optimizer_steps import optimizer_steps
from .options import Options
from .patch import install, is_hooked, original, patch_of
from .stack_probe import LayerFindings, layers_of, window_settings
from .survey import Survey

_WATCHED_SETTINGS = ("_attn_implementation", "is_causal", "num_hidden_layers")


class Stack:
    def __init__(self, model: Any, findings: list[LayerFindings], options: Options) -> None:
        self.options, self.findings = options, findings
        self.list = layers_of(model)
        self.layers = [unwrapped(layer) for layer in self.list]
        self.setting_names = (*_WATCHED_SETTINGS, *window_settings(model.config), "sliding_window")
        self.settings = self._settings(model)
        self.steady = SteadyShapes()
        self.stepped = False

    def install(self, model: nn.Module) -> None:
        let_layouts_through(model, self.list)
        options = self.options
        for number, (layer, found) in enumerate(zip(self.layers, self.findings, strict=True)):
            attention = unwrapped(layer._modules[found.attention_name])
            patch, rope_backend = patch_of(attention), options.backend if options.rope else "torch"
            otherwise = original if patch is None else patch.rewrite
            install(
                attention,
                SegmentedAttention(
                    found.attention, found.attention_results, options.backend, rope_backend, otherwise
                ),
            )
            is_last = number == len(self.layers) - 1
            install(
                layer,
                FusedLayer(number, is_last, found.results, found.block, options.recompute, options.backend),
            )

    def on_step(self, updated: set[int]) -> None:
        self.stepped = self.stepped or any(id(parameter) in updated for parameter in self.list.parameters())

    def _settings(self, model: Any) -> list[Any]:
        return [getattr(model.config, name, None) for name in self.setting_names]

    def obstacle(self, model: Any) -> str | None:
        """Why the layers cannot take a layout at all just now, if they cannot."""
        if self._settings(model) != self.settings or [unwrapped(layer) for layer in self.list] != self.layers:
            return "the model's layers or attention settings have changed since the rewrite (apply it again)"
        if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
            return "something has replaced PyTorch's attention function"
        return None

    def is_watched(self, model: Any) -> bool:
        """Whether a hook would see the layers' activations, and so their shape and padding."""
        embedding = model.get_input_embeddings()
        pending = list(model._modules.values())
        while pending:
            module = pending.pop()
            if module is not None and module is not embedding:
                if is_hooked(module):
                    return True
                pending += module._modules.values()
        return False

    def layout(self, model: Any, batch: Survey, drop_padding: bool, device: torch.device) -> Layout:
        layout = plan(batch, drop_padding, device, self.steady)
        if self.options.recompute != "auto":
            return layout
        levels = ("cheap",) * len(self.layers)
        if device.type == "cuda" and torch.is_grad_enabled():
            levels = self._least_recomputation(model, sum(layout.segments.lengths), device)
        return replace(layout, recompute=levels)

    def _least_recomputation(self, model: Any, tokens: int, device: torch.device) -> tuple[str, ...]:
        stream = next(model.get_input_embeddings().parameters(), None)
        stream = torch.empty(0, device=device) if stream is None else stream
        sizes = stream.element_size(), matmul_dtype(stream).itemsize
        layers = [
            recompute.layer_bytes(layer, _widths(layer, found), tokens, *sizes, found.can_fuse(layer))
            for layer, found in zip(self.layers, self.findings, strict=True)
        ]
        optimizer_steps().listeners.add(self)
        room = recompute.room_on(device, model, self.stepped)
        return recompute.choose(layers, room, recompute.head_bytes(model.get_output_embeddings()))


def _widths(layer: nn.Module, found: LayerFindings) -> recompute.LayerWidths:
    pattern = found.attention
    attention = stand_in.linear_children(unwrapped(layer._modules[found.attention_name]))
    qkv = sum(attention[name][1] for name in pattern.inputs)
    mixed, hidden = attention[pattern.output]
    inner = max(found_widths[0] for module in layer.modules() if (found_widths := stand_in.widths(module)))
    kept_twice = pattern.qk_norms is not None or pattern.heads.clip is not None
    post_norms = sum(role.startswith("post") for role, _ in found.block.norms) if found.block else 0
    return recompute.LayerWidths(
        hidden,
        qkv * (1 + kept_twice) + mixed + post_norms * hidden,
        inner,
        found.block is None or found.block.mlp.gated,
    )
