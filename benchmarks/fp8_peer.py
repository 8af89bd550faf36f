"""torchao's float8, on the same products as ours."""

import dataclasses
from typing import Any

import torch


def convert(model: Any, pads: bool = False, **settings: Any) -> None:
    """The head and adapters are left out. `pads` is for token counts that are no multiple of 16."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name("tensorwise")
    config = dataclasses.replace(
        config, emulate=not torch.cuda.is_available(), pad_inner_dim=pads, **settings
    )
    convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: not ("lm_head" in name or "lora_" in name)
    )
