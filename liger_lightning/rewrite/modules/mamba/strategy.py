"""This module makes Mamba-2 a kind of mixer."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn

from ....block.mamba import MambaMemory
from ....block.memory import LayerWidths
from ...probing.trace import SHAPE
from ..leaf import LeafKind, probed_once
from ..recurrent.probes import in_plain_pytorch
from ..recurrent.strategy import RecurrentStrategy
from . import recognition
from .form import MambaForm

_CHUNK = "chunk_size"


@dataclass(frozen=True)
class FusedMamba(RecurrentStrategy[MambaForm]):
    """Our convolution, scan and gated norm run between the module's own projections."""

    leaf = LeafKind("mamba", recognition.is_candidate, probed_once(recognition.recognise), owns_children=True)

    @property
    def branch_form(self) -> MambaForm | None:
        return self.form if self.form.fits_a_block else None

    @staticmethod
    def saved_widths(module: nn.Module) -> LayerWidths | None:
        heads = recognition.heads_of(module)
        if heads is None:
            return None
        convolved, values = sum(heads.widths), heads.widths[0]
        memory = MambaMemory(convolved, heads.state_size)
        return LayerWidths(0, values + convolved + heads.heads, values, 0, 0, False, mixer=memory)

    @staticmethod
    def reference_bytes(module: nn.Module) -> int:
        heads, chunk = recognition.heads_of(module), vars(module).get(_CHUNK, 0)
        # Some releases of transformers keep three fp32 values for each pair in a chunk and each channel.
        return 0 if heads is None else 12 * chunk * heads.heads * max(heads.size, heads.state_size)

    @staticmethod
    def as_defined(model: nn.Module, in_a_probe: bool) -> AbstractContextManager[object]:
        mixers = list(filter(recognition.is_candidate, model.modules()))
        # A stand-in's chunks are tiny, and each has a whole state. A mixer's own probe is what tries several.
        for mixer in mixers if in_a_probe else ():
            vars(mixer).update(dict.fromkeys(vars(mixer).keys() & {_CHUNK}, SHAPE[1]))
        return in_plain_pytorch(mixers, in_a_probe)
