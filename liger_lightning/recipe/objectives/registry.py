"""Lists every objective that a recipe can name."""

import dataclasses

from ..config.parse import Notices, parse
from ..errors import RecipeError, unknown_key
from .base import Objective
from .distillation import Distillation
from .grpo.objective import Grpo
from .medusa import Medusa
from .next_token import NextToken
from .preference import Cpo, Dpo, Kto, Orpo, Simpo

OBJECTIVES: dict[str, type[Objective]] = {
    "dpo": Dpo,
    "orpo": Orpo,
    "simpo": Simpo,
    "cpo": Cpo,
    "kto": Kto,
    "grpo": Grpo,
    "distill": Distillation,
    "medusa": Medusa,
}


def read_objective(section: dict[str, object] | None, notices: Notices) -> Objective:
    if section is None:
        return NextToken(NextToken.Keys(name="next_token"))
    given = {key: value for key, value in section.items() if value is not None}
    name = given["name"] = str(given.get("name", "")).lower()
    if name not in OBJECTIVES:
        found = f"`{section['name']}`" if name else "missing"
        raise RecipeError(f"`objective.name` is {found}. Set it to one of: {', '.join(OBJECTIVES)}.")
    takes = _key_names(OBJECTIVES[name])
    for key in given:
        if key in ("name", *takes):
            continue
        if any(key in _key_names(other) for other in OBJECTIVES.values()):
            raise RecipeError(f"`{name}` takes no `objective.{key}`. Its keys are: {', '.join(takes)}.")
        raise unknown_key(f"objective.{key}", takes)
    return OBJECTIVES[name](parse(OBJECTIVES[name].Keys, given, "objective", notices))


def _key_names(objective: type[Objective]) -> list[str]:
    return [field.name for field in dataclasses.fields(objective.Keys) if field.name != "name"]
