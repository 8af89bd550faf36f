"""The loss that a recipe's `objective` names."""

from ..plan import Plan
from .base import Loss
from .distillation import Distillation
from .medusa import Medusa
from .preference import Preference


def build_objective(plan: Plan, steps_done: int) -> Loss | None:
    """Call it before the trained model is built: a precomputed reference then never shares the card."""
    objective = plan.recipe.objective
    if objective is None:
        return None
    if objective.name == "distill":
        return Distillation(plan)
    return Medusa(plan) if objective.name == "medusa" else Preference(plan, steps_done)
