"""Records what a run's model started as, and checks that loaded adapters meet the base they belong on."""

import json
import re
from pathlib import Path

from ..errors import RecipeError
from ..model.fingerprint import fingerprint, first_difference
from ..model.placed import PlacedModel
from ..model.spec import ModelSpec
from ..ranks import Ranks
from ..storage.checkpoints import read_header

# What an objective's holder and peft's wrappers add to a weight's name.
_WRAPPERS = re.compile(r"^(model\.|base_model\.)+|\.(base_layer|token_adapter|original_module)(?=\.)")
_IN_A_LAYER = re.compile(r"\.\d+\.")
# These change what an adapter's weights do, but not their shapes. The values are peft's defaults.
_MEANING = {"lora_alpha": 8, "alpha_pattern": {}, "use_rslora": False, "alora_invocation_tokens": None}
_BF16_TOLERANCE = 2e-2  # Rounding moves a weight by up to 2^-8 of its norm, and a fingerprint by some more.


def _frozen_form(model: ModelSpec) -> dict[str, bool]:
    """Returns how a run rounds its frozen weights."""
    return {"bf16": model.settings.in_bf16, "4bit": bool(model.packed)}


def describe_start(model: ModelSpec) -> dict[str, object]:
    """Returns what a checkpoint records, so that the model that its weights belong on can be built again."""
    base = model.base_weights_from
    return {
        "frozen_form": _frozen_form(model),
        "base_weights_from": base and str(base),
        "complete_peft_config": model.settings.complete_peft_config,
        "end_tokens": model.end_tokens,
    }


def exact_tolerance(model: ModelSpec) -> float:
    """Returns how far equal weights may differ.

    A decomposition or a quantiser depends a little on the device.
    """
    return 1e-3 if model.adapters_change_base or model.is_quantised_here else 1e-9


def refuse_other_scale(model: ModelSpec, path: Path, ranks: Ranks) -> None:
    """Refuses adapters that the recipe would apply otherwise than they were trained."""
    header = ranks.on_main(lambda: read_header(path))
    then, now = header["signature"]["model"][2] if header else None, model.settings.peft_config
    if then is None or now is None:
        return
    for key, usual in _MEANING.items():
        trained, asked = (usual if settings.get(key) is None else settings[key] for settings in (then, now))
        if trained != asked:
            raise RecipeError(
                f"the adapters in {path} were trained with `model.peft_config.{key}: {json.dumps(trained)}`, "
                "and another value would change the model. Put it back, or export that run and name its "
                "export as the model, with no `load_path`."
            )


def refuse_other_base(model: ModelSpec, trainee: PlacedModel) -> None:
    """Refuses `load_path` on other frozen weights, however they are rounded. Every rank calls this."""
    path = model.weights_from
    header = trainee.placement.ranks.on_main(lambda: read_header(path)) if path else None
    if not (header and (frozen := header.get("frozen", {}).get("model"))):
        return
    # Early releases did not store the form, so it may be any.
    then, now = header.get("frozen_form", {}), _frozen_form(model)
    is_repacked = then.get("4bit") != now["4bit"] or (now["4bit"] and then != now)
    own = {_WRAPPERS.sub("", name): name for name in trainee.first_names if name in trainee.weights}
    stored = {own[plain]: sums for name, sums in frozen.items() if (plain := _WRAPPERS.sub("", name)) in own}
    if is_repacked:
        stored = {x: stored[x] for x in stored if not (len(trainee.shapes[x]) == 2 and _IN_A_LAYER.search(x))}
    tolerance = exact_tolerance(model) if then.get("bf16") == now["bf16"] else _BF16_TOLERANCE
    if name := first_difference(stored, fingerprint(trainee, list(stored)), tolerance):
        signature = header["signature"]
        origin = header.get("base_weights_from") or signature["model"][0] or f"`seed: {signature['seed']}`"
        raise RecipeError(
            f"{path} was trained beside other frozen weights: {name} differs. They came from "
            f"{origin}. Put those back, or "
            "export that run and name its export as the model, with no `load_path`."
        )
