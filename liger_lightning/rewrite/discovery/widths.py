"""This module measures layers for the memory model, which `recompute="auto"`, graphs and `check` share."""

from typing import Any

from torch import nn

from ..._compat.modules import flattened_shapes, whole_shape
from ..._compat.wrappers import unwrapped
from ...block import memory
from ..modules import experts, mlp
from ..modules.registry import MIXERS
from ..probing import stand_in


def widths_of(layer: nn.Module, hidden: int, config: object) -> memory.LayerWidths:
    """Returns the layer's widths from its structure alone, so the model need not be rewritten."""
    qkv = mixed = inner = norms = routed = 0
    of_the_mixer, gate = memory.LayerWidths(0, 0, 0, 0, 0, False), 0
    gated, renormed, shapes = False, False, flattened_shapes(layer)
    choices = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    third = _third_branch(unwrapped(layer), hidden)
    pending = [(child, 1) for name, child in unwrapped(layer).named_children() if name not in third]
    while pending:
        module, depth = pending.pop()
        module = unwrapped(module)
        if found := stand_in.widths(module):
            if found[1] == hidden and depth < 0:
                mixed += found[0]
            else:
                qkv += found[1]
        elif experts.is_candidate(module):
            base = stand_in.base_of(module)
            own = [
                shapes.get((id(base), x)) or whole_shape(getattr(base, x)) or ()
                for x in stand_in.own_weights(base)
            ]
            sizes = [shape[1] * shape[2] // hidden for shape in own if len(shape) == 3] or [0]
            inner, gated = inner + choices * min(sizes), gated or max(sizes) > min(sizes)
            routed = choices
        elif mlp.is_candidate(module):
            form = next(mlp.layouts(module))
            inner += max(x[0] for x in stand_in.linear_children(module).values() if x[1] == hidden)
            gated = gated or form.gated
        elif "norm" in type(module).__name__.lower():
            if depth == 1:
                norms += 1
            else:
                renormed = True
        elif isinstance(module, nn.ModuleList) and len(module) > choices:
            pending += [(expert, 2) for expert in module[:choices]]
        elif its := next(filter(None, (mixer.saved_widths(module) for mixer in MIXERS)), None):
            of_the_mixer, qkv, mixed = its, qkv + its.qkv, mixed + its.mixed
        else:
            linears = stand_in.linear_children(module)
            outputs = [name for name, found in linears.items() if found[1] == hidden][-1:]
            if (
                outputs
                and len(linears) == 4
                and next(iter(linears.values()))[1] == 2 * linears[outputs[0]][0]
            ):
                gate = linears[outputs[0]][0]  # The first projection makes q and the output's gate.
            pending += [(child, -1 if name in outputs else 2) for name, child in module.named_children()]
    q_and_k = (qkv - gate + mixed) // 2
    normed = (q_and_k if renormed else 0) + max(norms - 2, 0) * hidden
    narrow = min(map(min, third.values()), default=0)
    return of_the_mixer._replace(
        hidden=hidden,
        qkv=qkv,
        mixed=mixed,
        normed=normed,
        inner=inner,
        gated=gated,
        choices=routed,
        third=narrow,
    )


def _third_branch(layer: nn.Module, hidden: int) -> dict[str, tuple[int, int]]:
    """Returns the layer's own two linear layers, if they narrow and widen again, beside an MLP."""
    linears = stand_in.linear_children(layer)
    width = min(map(min, linears.values()), default=hidden)
    is_one = list(linears.values()) == [(hidden, width), (width, hidden)]
    return linears if is_one and any(map(mlp.is_candidate, map(unwrapped, layer.children()))) else {}


def main_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the language model's list of layers that has the most parameters."""
    config = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):  # A tower may be larger than the language model.
        text = type(config.get_text_config())  # type: ignore[union-attr]
        model = next((x for x in model.modules() if type(vars(x).get("config")) is text), model)
    lists = [list(module) for module in model.modules() if type(module) is nn.ModuleList]
    return max(lists, key=lambda x: sum(p.numel() for layer in x for p in layer.parameters()), default=[])


def layer_widths(model: Any) -> list[memory.LayerWidths]:
    config = model.config.get_text_config()
    hidden: int = getattr(config, "hidden_size", None) or model.get_input_embeddings().weight.shape[-1]
    return [widths_of(layer, hidden, config) for layer in main_layers(model)]
