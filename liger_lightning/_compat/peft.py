"""This module asks peft which layers it will not adapt."""

from torch import nn


def refuses_lora(model: nn.Module, name: str) -> bool:
    """Returns whether peft refuses LoRA on this model's layers of that name, as it does in Mamba's."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name)
    except ValueError:
        return True
    return False
