"""Keeps sequence parallelism on, through a trainer that may rewrite the model more than once."""

from torch import nn

from ...distributed.mesh import sequence_mesh
from ...rewrite.core.report import Report
from ...rewrite.sequence_parallel import share_rows
from ..ranks import Ranks


class RowSharing:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._group = model, sequence_mesh(ranks.device, ranks.per_row).get_group("sequence")
        self._report: Report | None = None

    def turn_on(self, report: Report) -> None:
        """Turns it on for the rewrite that wrote `report`, unless that is done."""
        if report is not self._report:
            share_rows(self._model, self._group)
            self._report = report
