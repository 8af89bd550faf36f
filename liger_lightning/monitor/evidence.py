"""Keeps enough of a step for the guard to say afterwards where a NaN or an infinity came from."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .gradients import GradientNorms
from .learning import listing
from .models import local_values
from .tokens import named_tensors


class FaultEvidence:
    """It holds only scalars, on the device. `causes` reads them, and runs only after a fault."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.norms: list[GradientNorms] = []
        self._terms: list[tuple[str, Tensor]] = []
        self._inputs: list[tuple[str, Tensor]] = []

    def add_terms(self, terms: object) -> None:
        # Only plain tensors: a step may return lazy logits, which a touch would build.
        scalars = [(name, t) for name, t in named_tensors(terms) if type(t) is Tensor and t.numel() == 1]
        self._terms += [(name, term.detach()) for name, term in scalars]

    def add_inputs(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if (
                tensor.is_floating_point()
                and tensor.element_size() > 1
                and (values := local_values(tensor)).numel()
            ):
                self._inputs += [(name, extreme) for extreme in torch.aminmax(values.detach())]

    def causes(self, names: dict[Tensor, str], logged: Mapping[str, Tensor]) -> list[str]:
        causes = []
        named = [(name, term) for name, term in self._terms if name not in ("", "loss", "total")]
        if term := _first_not_finite(named):
            causes.append(f"the loss term '{term[0]}' is {term[1]}")
        elif loss := _first_not_finite([("", loss) for loss in self.losses]):
            causes.append(f"the loss is {loss[1]}")
            if spoilt := [f"'{name}'" for name, value in logged.items() if not value.isfinite().all()]:
                causes.append(f"of the logged values, these are not finite: {listing(spoilt)}")
        if value := _first_not_finite(self._inputs):
            causes.append(f"the batch's '{value[0]}' holds {value[1]}")

        at_fault = {
            parameter
            for norms in self.norms
            for parameter, finite in zip(norms.parameters, norms.values.isfinite().tolist(), strict=True)
            if not finite
        }
        if at_fault:
            known = [name for parameter, name in names.items() if parameter in at_fault]
            causes.append(
                f"the gradient is not finite in {listing(known or ['a parameter outside the model'])}"
            )
        weights = [
            name for p, name in names.items() if p.element_size() > 1 and not local_values(p).isfinite().all()
        ]
        if weights:
            causes.append(f"the weights were already not finite in {listing(weights)}")
        return causes


def _first_not_finite(values: list[tuple[str, Tensor]]) -> tuple[str, float] | None:
    return next(((name, value.item()) for name, value in values if not value.isfinite()), None)
