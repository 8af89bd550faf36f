"""This is the strategy of any mixer that has a `RecurrentForm`."""

from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from torch import Tensor, nn

from ...core.calls import Arguments
from ...core.declined import Declined
from ...core.layer_context import LayerContext
from ..mixer import MixerProbe, MixerSignature, MixerStrategy
from .form import RecurrentForm

_Form = TypeVar("_Form", bound=RecurrentForm)


@dataclass(frozen=True)
class RecurrentStrategy(MixerStrategy, Generic[_Form]):
    """A subclass gives a `leaf`, which recognises its modules and is named as its option is."""

    form: _Form
    takes_boundaries = takes_trees = True

    @classmethod
    def recognise(cls, probe: MixerProbe) -> MixerStrategy | None:
        assert cls.leaf is not None
        is_wanted = getattr(probe.context.options, cls.leaf.name) and cls.leaf.is_candidate(probe.real)
        if not is_wanted or probe.call.shares_state:
            return None
        try:
            return probe.first([cls(cast(_Form, cls.leaf.recognise(probe.real, {})))])
        except Declined:
            return None

    def run(
        self, signature: MixerSignature, context: LayerContext, module: nn.Module, arguments: Arguments
    ) -> Tensor:
        return self.form.run(module, arguments.x, context)

    def can_decode(self, module: nn.Module, signature: MixerSignature) -> bool:
        return self.form.can_run(module)
