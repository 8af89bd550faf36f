"""Counts the FLOPs that training a model needs, whatever the implementation recomputes or saves.

A matrix costs 2 FLOPs an element and token forward, 2 more to pass the gradient on, and 2 more if it is
trained. Attention costs 2 FLOPs for each pair of tokens and element of a query and of a value, and twice
that backward. A delta rule costs 6 FLOPs for each token and element of its state forward, to read it with
the key, write it and read it with the query, and twice that backward.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from .._compat.distributed import flattened_weights
from .._compat.modules import FLAT_PARAMETER
from .models import config_of, first_setting, layer_configs

_OTHER_MODALITY = re.compile(r"vision|visual|audio|multi_?modal")
_STATE = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")


@dataclass(frozen=True)
class FlopCosts:
    """These are a training step's FLOPs for each token, and for each pair of tokens that attend."""

    per_token: float
    per_pair: float
    per_window_pair: float
    window: int | None

    def total(self, tokens: float, pairs: float, window_pairs: float) -> float:
        return self.per_token * tokens + self.per_pair * pairs + self.per_window_pair * window_pairs

    def in_tokens(self, lengths: np.ndarray) -> np.ndarray:
        """Returns each causal sequence's FLOPs, in units of what one token costs without attention."""
        pairs = lengths * (lengths + 1) // 2
        beyond = np.maximum(lengths - self.window, 0) if self.window else 0
        attention = self.per_pair * pairs.astype(float)
        attention += self.per_window_pair * (pairs - beyond * (beyond + 1) // 2).astype(float)
        return lengths + (attention / self.per_token).astype(np.int64)


def flop_costs(model: nn.Module | None) -> FlopCosts | None:
    """Returns the model's costs, or None where it is not one stack of transformer layers."""
    if model is None or getattr(config_of(model), "is_encoder_decoder", False):
        return None
    layers = layer_configs(config_of(model))
    if not layers:
        return None
    kinds = first_setting(layers[0], "layer_types") or [None] * len(layers)
    per_token, per_pair, per_window_pair, windows = _matrix_flops(model, layers[-1]), 0, 0, []
    for config, kind in zip(layers, kinds, strict=False):
        heads = first_setting(config, "num_attention_heads", "n_heads", "n_head")
        width = first_setting(config, "hidden_size", "d_model", "n_embd")
        if not (isinstance(heads, int) and isinstance(width, int)):
            return None
        query_size = first_setting(config, "qk_head_dim", "head_dim") or width // heads
        cost = 3 * 2 * heads * (query_size + (first_setting(config, "v_head_dim") or query_size))
        window = (
            first_setting(config, "sliding_window") if getattr(config, "use_sliding_window", True) else None
        )
        windows += [window] if isinstance(window, int) else []
        kind = kind or ("sliding_attention" if window else "full_attention")
        if kind in ("full_attention", "attention"):
            per_pair += cost
        elif kind == "sliding_attention":
            per_window_pair += cost
        elif kind == "linear_attention":
            per_token += 3 * 6 * math.prod(first_setting(config, name) or 0 for name in _STATE)
    return FlopCosts(per_token, per_pair, per_window_pair, max(windows, default=None))


def _matrix_flops(model: nn.Module, config: object) -> float:
    config = getattr(config, "ffn_config", config)
    experts = first_setting(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    active = first_setting(config, "num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
    routed_share = active / experts if isinstance(active, int) and isinstance(experts, int) else 1.0

    flops, passes_gradient = 0.0, False
    for path, module, shape, trainable in _weights(model):
        if _OTHER_MODALITY.search(path):
            continue
        is_lookup = isinstance(module, nn.Embedding) or "lora_embedding" in path
        if len(shape) >= 2 and not is_lookup and not path.endswith("bias"):
            is_routed = "experts" in path.split(".") or (len(shape) == 3 and shape[0] == experts)
            products = 1 + (1 if passes_gradient else 0) + (1 if trainable else 0)
            flops += 2 * products * math.prod(shape) * (routed_share if is_routed else 1)
        # No gradient flows below the first trainable weight.
        passes_gradient |= trainable
    return flops


def _weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, Sequence[int], bool]]:
    """Yields each use of a weight, with its whole shape even where it is tied, quantised or sharded."""
    flattened: dict[nn.Module, dict[str, tuple[Sequence[int], bool]]] = {}
    for module, name, whole_shape, trainable in flattened_weights(model):
        flattened.setdefault(module, {})[name] = (whole_shape, trainable)
    for path, module in model.named_modules():
        own = {name: (p.shape, p.requires_grad) for name, p in module.named_parameters(recurse=False)}
        own.pop(FLAT_PARAMETER, None)
        for name, (shape, trainable) in {**own, **flattened.get(module, {})}.items():
            if name == "weight" and isinstance(module, nn.Linear):
                shape = (module.out_features, module.in_features)
            yield f"{path}.{name}", module, shape, trainable
