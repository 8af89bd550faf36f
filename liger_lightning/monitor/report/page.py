"""Renders the HTML page. The template escapes everything but the charts."""

from importlib import resources

import jinja2

from . import summary
from .charts import chart, colour
from .runs import RunRecord, Series


def render(runs: list[RunRecord]) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        runs=runs,
        colour=colour,
        figures=summary.figures(runs),
        differences=summary.differences(runs),
        notes=summary.notes(runs),
        rewrite_line=summary.rewrite_line,
        charts=_charts(runs),
    )


def _charts(runs: list[RunRecord]) -> list[tuple[str, str | None]]:
    """Returns each title with its SVG, or with None where no run logged the figure."""

    def titled(
        title: str, lines: list[Series], points: list[Series] | None = None, from_zero: bool = True
    ) -> tuple[str, str | None]:
        return title, chart(lines, points or (), from_zero) if any([*lines, *(points or ())]) else None

    def logged(name: str) -> list[Series]:
        return [run.series(name) for run in runs]

    def with_evaluations(term: str) -> tuple[str, str | None]:
        evaluations = [run.evaluations(term) for run in runs]
        title = summary.label(term) + (" (rings: evaluation)" if any(evaluations) else "")
        return titled(title, logged(term), evaluations, from_zero=False)

    memories = [run.memory() for run in runs]
    kinds = " or ".join(sorted({kind for kind, series in memories if series}))
    charts = [
        *map(with_evaluations, ["loss", *summary.terms(runs)]),
        titled("Learning rate", logged("learning_rate")),
        titled("Gradient norm", logged("grad_norm")),
        titled("Tokens/s", [run.tokens_per_second() for run in runs]),
        titled(f"Memory {kinds}, GB" if kinds else "Memory", [series for _, series in memories]),
    ]
    if len(runs) > 1:
        gaps = [summary.loss_gaps(runs[0], run) for run in runs[1:]]
        charts.append(titled("Loss minus the first run's", [{}, *gaps], from_zero=False))
    return charts
