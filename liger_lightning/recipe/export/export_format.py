"""Chooses an export's format, and rehearses it on the meta device before the first step."""

import copy
import dataclasses
import warnings

import torch
from transformers import PreTrainedModel

from ..config.parse import Notices
from ..config.schema import HfCheckpointer
from ..errors import RecipeError, first_line
from ..model import models
from ..model.spec import ModelSpec
from .merging import without_adapters

KEPT_ADAPTERS = "adapters"  # A merged export has the adapters too, in a folder of this name.


@dataclasses.dataclass(frozen=True)
class ExportFormat:
    dtype: torch.dtype | None  # With None, weights keep the dtype that they were trained in.
    apart: bool = False
    own_base: bool = False  # The adapters fit only a base that is exported with them.


def plain_skeleton(spec: ModelSpec) -> PreTrainedModel:
    """Returns the model that transformers builds from the export's config."""
    config = copy.deepcopy(spec.base_skeleton.config)
    return models.build_model(spec.settings, config, torch.device("meta"))


def choose_format(settings: HfCheckpointer, spec: ModelSpec, notices: Notices) -> ExportFormat:
    dtype = getattr(torch, settings.precision) if settings.precision else None
    if spec.settings.peft_config is None:
        if settings.adapters:
            raise RecipeError("`callbacks.hf_checkpointer.adapters` needs a `model.peft_config`. Remove it.")
        return ExportFormat(dtype)
    if settings.adapters != "apart":
        if not (obstacle := _obstacle(spec, merge=True)):
            return ExportFormat(dtype)
        if settings.adapters == "merged":
            raise RecipeError(
                f"this `model.peft_config` cannot be merged ({obstacle}). "
                "Set `callbacks.hf_checkpointer.adapters: apart`."
            )
        notices.add(
            "model.peft_config", f"it cannot be merged ({obstacle}), so the adapters are exported apart"
        )
    if not (reason := spec.why_base_differs):
        return ExportFormat(dtype, apart=True)
    if obstacle := _obstacle(spec, merge=False):
        raise RecipeError(
            f"the model under this `model.peft_config` cannot be exported ({obstacle}). "
            "Change it, or set `callbacks.hf_checkpointer: false`."
        )
    notices.add("callbacks.hf_checkpointer", f"the adapters' base is exported with them, since {reason}")
    return ExportFormat(dtype, apart=True, own_base=True)


def _obstacle(spec: ModelSpec, merge: bool) -> str | None:
    """Says why taking the adapters off would not give the tensors of a model that transformers can build."""
    base = spec.base_skeleton
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = {name: x.shape for name, x in without_adapters(base, base.state_dict(), merge)}
            wanted = {name: x.shape for name, x in plain_skeleton(spec).state_dict().items()}
    except Exception as error:  # peft declines with errors of many types.
        return first_line(error).rstrip(".")
    misfit = min((name for name, _ in found.items() ^ wanted.items()), default=None)
    return misfit and f"{misfit} would not fit the model's config"
