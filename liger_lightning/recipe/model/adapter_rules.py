"""Refuses the kinds of LoRA that peft accepts, but that a recipe cannot train as they ask."""

import copy
from typing import Any

from ..config.parse import Notices
from ..errors import RecipeError
from . import quantisation
from .adapters import adapts_experts
from .models import LanguageModel
from .placement import Placement
from .spec import ModelSpec

_STARTS_FROM_DATA = ("eva", "lora_ga")  # peft itself refuses the others of this kind.


def check_adapters(
    skeleton: LanguageModel, settings: dict[str, Any], is_fused: bool, placement: Placement, notices: Notices
) -> None:
    if not any(weight.requires_grad for weight in skeleton.parameters()):
        raise RecipeError("`model.peft_config` leaves no weight to train. Remove its `inference_mode`.")
    if placement.is_sharded and (fsdp := placement.fsdp) and fsdp.version == 1 and adapts_experts(skeleton):
        if not fsdp.may_change_version:
            raise RecipeError(
                "peft cannot adapt experts (`target_parameters`) under FSDP1. Set `fsdp_config.version: 2`."
            )
        fsdp.version = 2
    if is_fused and settings.get("alora_invocation_tokens"):
        raise RecipeError(
            "`model.peft_config.alora_invocation_tokens` needs each batch as it was padded. "
            "Set algorithms.liger=false."
        )
    if settings.get("ensure_weight_tying"):
        try:
            copy.deepcopy(skeleton)
        except RuntimeError:
            raise RecipeError(
                "`model.peft_config.ensure_weight_tying` makes two adapters views of one tensor, which "
                "cannot be copied or sharded. Remove it, or put the embedding in `modules_to_save`."
            ) from None
    if (start := settings.get("init_lora_weights")) in _STARTS_FROM_DATA:
        notices.add(
            "model.peft_config.init_lora_weights",
            f"no effect: a recipe does not make the pass over the data that `{start}` starts from",
        )
    if settings.get("monteclora_config") is not None:
        if placement.is_sharded:
            raise RecipeError(
                "`model.peft_config.monteclora_config` cannot be sharded. Remove `fsdp_config`."
            )
        notices.add("model.peft_config.monteclora_config", "its variational term is not added to the loss")


def check_four_bit(
    model: ModelSpec, frozen: ModelSpec | None, placement: Placement, notices: Notices
) -> None:
    """Refuses what does not go with 4-bit weights. `frozen` is the objective's reference or teacher."""
    held = next((x for x in (model, frozen) if x and x.packed), None)
    if held and placement.is_sharded and (fsdp := placement.fsdp):
        if fsdp.version == 1 and not fsdp.may_change_version:
            raise RecipeError(
                f"{quantisation.cause(held.settings, held.config)} does not go with FSDP1. "
                "Set `fsdp_config.version: 2`."
            )
        fsdp.version = 2
        if model.packed and fsdp.mixed_precision == "PURE":
            notices.add("fsdp_config.mixed_precision", "no effect: a 4-bit model is gathered as it is stored")
    if not (asker := quantisation.cause(model.settings, model.config)):
        return
    if model.settings.peft_config is None:
        raise RecipeError(
            f"{asker} needs a `model.peft_config`: 4-bit weights cannot be trained. "
            "Add one, such as {r: 16, target_modules: all-linear}."
        )
    if model.adapters_change_base:
        raise RecipeError(
            f"{asker} does not go with adapters that start by changing the model's weights. "
            "Remove `model.peft_config.init_lora_weights` or `kasa_config`."
        )
    weights = list(model.skeleton.parameters())
    share = sum(x.numel() for x in weights if x.ndim == 3) / sum(x.numel() for x in weights)
    if share >= 0.01:
        notices.add(
            "model.load_in_4bit",
            f"bitsandbytes packs linear layers only, so the experts ({share:.0%} of the weights) stay in "
            f"{model.settings.master_weights_dtype}",
        )
