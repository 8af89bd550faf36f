"""Describes how to build a model as it is before a run's first step."""

import copy
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PretrainedConfig, PreTrainedModel

from ...distributed.footprint import Packed
from ..config.schema import Model
from ..errors import RecipeError
from ..storage.pieces import StoredWeights
from ..storage.reading import load_weights, read_checkpoint, stored_weights
from . import four_bit, models, quantisation
from .adapter_start import OWN_BASE
from .adapters import add_adapters
from .models import LanguageModel
from .towers import freeze_tower
from .vocabulary import grow

_TOKEN_ROWS = "trainable_tokens_delta"
_STARTS_AT_ZERO = (True, "gaussian", "eva", "orthogonal", "mica", "nora")


def holds_adapters(weights: StoredWeights) -> bool:
    return any("lora_" in name for name in weights)


@dataclass
class ModelSpec:
    settings: Model
    config: PretrainedConfig
    skeleton: LanguageModel  # The model with its adapters, on the meta device.
    seed: int = 0
    weights_from: Path | None = None  # A checkpoint whose weights replace the model's own.
    trusted: bool = False
    grown_to: int = 0  # The number of embeddings, if new tokens add to the model's own.
    packed: tuple[str, ...] = ()  # The layers that are held in 4 bits. The skeleton has them dense.
    end_tokens: list[int] = field(default_factory=list)  # Those whose rows are trained beside the adapters.
    adapters: StoredWeights = field(default_factory=dict)  # An export's, if the adapters start from one.
    disable_grad: tuple[str, ...] = ()  # Patterns for the weights that `build_trainee` freezes.

    @property
    def classes(self) -> int:
        return len(self.skeleton.get_output_embeddings().weight)

    @property
    def base_skeleton(self) -> PreTrainedModel:
        """Returns the transformers model inside peft's, with the adapters' layers in it."""
        return self.skeleton if self.settings.peft_config is None else self.skeleton.get_base_model()

    @property
    def adapters_change_base(self) -> bool:
        """Returns whether the adapters start by taking a part of each weight, as PiSSA and OLoRA do."""
        adapters = self.settings.peft_config or {}
        start = adapters.get("init_lora_weights", True)
        return start not in (False, *_STARTS_AT_ZERO) or bool(adapters.get("kasa_config"))

    @property
    def packed_weights(self) -> set[torch.Tensor]:
        """Returns the skeleton's weights that the run holds in 4 bits."""
        return {self.base_skeleton.get_submodule(name).weight for name in self.packed}

    def packed_in(self, root: torch.nn.Module) -> Packed:
        """Returns the weights that the run holds in 4 bits, in what holds the skeleton or a copy."""
        base = next(x for x in root.modules() if type(x) is type(self.base_skeleton))
        nested = self.is_quantised_here or quantisation.stored_settings(self.config).get(
            "bnb_4bit_use_double_quant", False
        )
        weights = (base.get_submodule(name).weight for name in self.packed)
        return {x: four_bit.packed_bytes(x.numel(), nested) for x in weights}  # type: ignore[misc,operator]

    @property
    def is_quantised_here(self) -> bool:
        return bool(self.packed) and not quantisation.is_stored_packed(self.config)

    @property
    def starts_as_its_base(self) -> bool:
        """Returns whether turning the adapters off gives the model as it was before the first step."""
        starts_at_zero = (self.settings.peft_config or {}).get("init_lora_weights", True) in _STARTS_AT_ZERO
        is_trained = self.adapters or holds_adapters(self.starting_weights())
        return starts_at_zero and not (self.adapters_change_base or is_trained)

    @property
    def adapters_replace_weights(self) -> bool:
        """Returns whether the export that the adapters start from holds frozen weights too, as peft's may."""
        weights = self.skeleton.named_parameters(remove_duplicate=False)
        frozen = (name for name, weight in weights if not (weight.requires_grad or ".default" in name))
        return any(name in self.adapters for name in frozen)

    @property
    def base_came_with_adapters(self) -> bool:
        """Returns whether the base is the changed one inside the export that the adapters start from."""
        adapters, base = self.settings.pretrained_lora_id_or_path, self.settings.pretrained_model_name_or_path
        return bool(adapters and base and Path(base) == Path(adapters, OWN_BASE))

    @property
    def why_base_differs(self) -> str | None:
        """Returns why what is under the adapters is not what the model's name loads."""
        reasons = {
            "its weights are random": not self.settings.pretrained,
            "its weights come from `load_path`": self.base_weights_from,
            "`config_overrides` change it": self.settings.config_overrides,
            "its embeddings have grown": self.grown_to,
            "they start by changing its weights": self.adapters_change_base,
            "the adapters came with weights of their own for it": self.adapters_replace_weights,
            "it came with the earlier adapters": self.base_came_with_adapters,
            "`load_in_4bit` rounds its weights": self.is_quantised_here,
            "its layers are repeated": (self.settings.peft_config or {}).get("layer_replication"),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    @property
    def base_weights_from(self) -> Path | None:
        """Returns the checkpoint with the base's weights, if any.

        A checkpoint of adapters names their base's.
        """
        if self.weights_from is None:
            return None
        state = read_checkpoint(self.weights_from, self.trusted)
        if not holds_adapters(stored_weights(state)):
            return self.weights_from
        earlier = state.get("base_weights_from")
        return Path(earlier) if earlier and Path(earlier).exists() else None

    def starting_weights(self) -> StoredWeights:
        return stored_weights(read_checkpoint(self.weights_from, self.trusted)) if self.weights_from else {}

    def on_meta(self) -> LanguageModel:
        return copy.deepcopy(self.skeleton)

    def build(self, device: torch.device, loaded: StoredWeights | None = None) -> LanguageModel:
        loaded = self.starting_weights() if loaded is None else loaded
        has_adapters, base_weights = holds_adapters(loaded), loaded
        if has_adapters:
            path = self.base_weights_from
            base_weights = stored_weights(read_checkpoint(path, self.trusted)) if path else {}
        torch.manual_seed(self.seed)
        build_base = self._packed_base if self.packed else self._dense_base
        model = self.adapt(build_base(device, base_weights))
        if has_adapters:
            load_weights(model, self._with_end_rows(loaded, model), self.weights_from)
        return model

    def _with_end_rows(self, loaded: StoredWeights, model: torch.nn.Module) -> StoredWeights:
        """Adapters that were trained with no rows for the end tokens go on with the base's rows."""
        if not self.end_tokens or any(_TOKEN_ROWS in name for name in loaded):
            return loaded
        wrapper = next(name for name in loaded if "lora_" in name).partition("base_model.")[0]
        return loaded | {wrapper + name: x for name, x in model.state_dict().items() if _TOKEN_ROWS in name}

    def _dense_base(self, device: torch.device, loaded: StoredWeights) -> PreTrainedModel:
        base = models.build_model(self.settings, copy.deepcopy(self.config), device)
        if loaded:
            if any(values.shape[:1] == (self.grown_to,) for values in loaded.values()):
                grow(base, self.grown_to)
            freeze_tower(base, self.settings)  # A checkpoint holds no frozen weights.
            load_weights(base, loaded, self.weights_from)
        return base

    def _packed_base(self, device: torch.device, loaded: StoredWeights) -> PreTrainedModel:
        settings, dtype = self.settings, self.base_skeleton.dtype
        if loaded and not self.is_quantised_here:
            raise RecipeError(
                f"`load_path` holds whole weights, and {settings.pretrained_model_name_or_path} is a 4-bit "
                "checkpoint. Name its unquantised original, and set `model.load_in_4bit: true`."
            )
        if loaded or not settings.pretrained or quantisation.is_dequantised(self.config):
            base = self._dense_base(torch.device("cpu") if settings.pretrained else device, loaded)
            four_bit.pack(base, self.packed, device)
        else:
            dense = models.build_model(settings, copy.deepcopy(self.config), torch.device("meta"))
            packing = four_bit.settings(dense, self.packed, dtype) if self.is_quantised_here else None
            base = models.build_model(settings, copy.deepcopy(self.config), device, packing)
        four_bit.settle(base, dtype)
        return base.to(device)

    def adapt(self, base: PreTrainedModel) -> LanguageModel:
        if self.settings.pretrained:  # So that adapters start the same however the weights were read.
            torch.manual_seed(self.seed)
        grow(base, self.grown_to)
        model = add_adapters(base, self.settings)
        if self.adapters:
            load_weights(model, self.adapters, Path(str(self.settings.pretrained_lora_id_or_path)))
        return model
