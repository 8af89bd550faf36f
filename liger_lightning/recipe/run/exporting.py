"""Decides when and where a run exports, with its weights safe on the disk meanwhile."""

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from ..config.schedule import Interval
from ..errors import RecipeError
from ..export.exporter import Exporter
from ..ranks import Ranks
from ..storage.ownership import is_export
from ..storage.run_folder import RunFolder
from .saving import CheckpointSaver
from .stopping import StopSignals


class ExportScheduler:
    """Starts a run's exports. Every rank makes every call, and `facts` gives a step's model card."""

    def __init__(
        self,
        exporter: Exporter,
        interval: Interval,
        folder: RunFolder,
        saving: CheckpointSaver,
        signals: StopSignals,
        ranks: Ranks,
        facts: Callable[[int], Mapping[str, object]],
    ) -> None:
        self._exporter, self._interval, self._folder, self._facts = exporter, interval, folder, facts
        self._saving, self._signals, self._ranks = saving, signals, ranks

    def after_step(self, step: int, unless_there: bool) -> str | None:
        """Exports if that is due. The last step's export waits until the optimizer has left the GPU."""
        if not self._interval.is_due(step):
            return None
        place = self._folder.export_of(step)
        if unless_there and self._ranks.on_main(lambda: is_export(place)):
            return None
        return self._export(step, place, is_last=False)

    def at_end(self, step: int) -> str:
        folder = self._folder
        return self._export(
            step, folder.export_of(step) if folder.exports else folder.final_export, is_last=True
        )

    def _export(self, step: int, place: Path, is_last: bool) -> str:
        with self._saving.safeguard(step, is_last) as checkpoint:
            kept = (
                f"The trained weights are kept in {checkpoint}. To export them, run: "
                f"liger-lightning export {shlex.quote(str(self._folder.path))}"
            )

            def between() -> None:
                if self._ranks.any(self._signals.asked):
                    raise self._signals.ending(f"during the export. {kept}")

            self._signals.kept = f"the trained weights are kept in {checkpoint}."
            try:
                line = self._exporter.export(place, self._facts(step), self._folder.run_id, between)
            except RecipeError as error:
                raise RecipeError(f"{error} {kept}") from error
            finally:
                self._signals.kept = None
            if is_last and place != self._folder.final_export:
                self._ranks.on_main(lambda: self._folder.link_final_export(place))
        return line
