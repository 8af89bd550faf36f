"""Works out the figures of each run, and how the others compare with the first."""

import math
import statistics

from . import settings
from .runs import RunRecord, Series, finite

ABSENT = "-"
_WIDEST_SETTING = 40  # In a terminal. The page has all of it.
FigureTable = list[list[str]]


def figures(runs: list[RunRecord]) -> FigureTable:
    """Returns rows of a label and a cell for each run, leaving out what no run has."""
    names = terms(runs)
    columns = [_figures(run, names) | ({} if run is runs[0] else _comparison(runs[0], run)) for run in runs]
    labels = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(column.get(name) or ABSENT for column in columns)] for name in labels]
    return [row for row in rows if set(row[1:]) != {ABSENT}]


def terms(runs: list[RunRecord]) -> list[str]:
    return list(dict.fromkeys(term for run in runs for term in run.terms()))


def label(term: str) -> str:
    return term.replace("_", " ").replace("/", ": ").capitalize()


def differences(runs: list[RunRecord]) -> FigureTable:
    """Returns the settings in which the runs differ, as rows like those of `figures`."""
    return settings.differences([run.settings for run in runs])


def notes(runs: list[RunRecord]) -> list[str]:
    """Returns what a reader must know before trusting the figures."""
    found = [f"{run.name}: {damage}." for run in runs for damage in run.damage]
    found += [f"{run.name}: no step was logged." for run in runs if not run.rows]
    base = finite(runs[0].tokens_seen())
    for run in runs[1:]:
        if any(base.get(step, seen) != seen for step, seen in finite(run.tokens_seen()).items()):
            found.append(
                f"{run.name} and {runs[0].name} saw different batches, so their losses need not agree."
            )
    return found


def rewrite_line(run: RunRecord) -> str:
    if run.rewrite is None:
        return "No rewrite report."
    if run.rewrite.get("backend") is None:
        return "Liger was off."
    fused = ", ".join(f"{name} {count}" for name, count in run.rewrite["fused"].items()) or "nothing"
    return f"Fused on the {run.rewrite['backend']} back end: {fused}. Skipped: {len(run.rewrite['skipped'])}."


def terminal_summary(runs: list[RunRecord]) -> str:
    rows = [["", *(run.name for run in runs)], *differences(runs), *figures(runs)]
    table = [list(map(_printable, row)) for row in rows]
    for row in table[1 : 1 + len(differences(runs))]:
        row[1:] = [x if len(x) <= _WIDEST_SETTING else "..." + x[3 - _WIDEST_SETTING :] for x in row[1:]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += ["", *notes(runs)]
    for run in runs:
        lines.append(f"{run.name}: {rewrite_line(run)}")
        lines += [f"  step {f['step']}, {f.get('kind')}: {f.get('message')}" for f in run.findings]
    return "\n".join(map(_printable, lines))


def _printable(text: str) -> str:
    """Returns the text with control characters spelt out, since a terminal would act on them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _figures(run: RunRecord, terms: list[str]) -> dict[str, str | None]:
    losses, (kind, peak) = run.series("loss"), _peak_memory(run)
    utilisation = _after_warm_up(run.series("throughput/device/mfu")).values()
    peaks = run.series("throughput/device/peak_flops_per_sec").values()
    of_peak = f" of {max(peaks) / 1e12:,.4g} TFLOP/s" if peaks else ""
    seconds = _step_seconds(run)
    imbalance = _after_warm_up(run.series("throughput/imbalance")).values()
    return {
        "Steps": str(max(run.rows, default=0)),
        "First loss": _loss(losses, 0),
        "Last loss": _loss(losses, -1),
        "Evaluation loss before training": _loss(run.series("initial_eval_loss"), 0),
        "Last evaluation loss": _loss(run.series("eval_loss"), -1),
        **{
            f"Last {kind}{label(term).lower()}": _loss(series, -1)
            for term in terms
            for kind, series in (("", run.series(term)), ("evaluation ", run.series(f"eval_{term}")))
        },
        "Steps with no finite loss": str(lost) if (lost := len(losses) - len(finite(losses))) else None,
        "Tokens/s": f"{rate:,.0f}" if (rate := _tokens_per_second(run)) else None,
        "Step time": f"{seconds * 1000:,.1f} ms" if seconds else None,
        "Model FLOPs utilisation": f"{statistics.median(utilisation):.1%}{of_peak}" if utilisation else None,
        "Slowest rank's work over the mean": f"{statistics.fmean(imbalance):.2f}" if imbalance else None,
        "Peak memory": f"{peak:.2f} GB {kind}" if peak else None,
        "Guard findings": str(len(run.findings)),
    }


def _comparison(base: RunRecord, run: RunRecord) -> dict[str, str | None]:
    compared: dict[str, str | None] = {}
    if (before := _tokens_per_second(base)) and (after := _tokens_per_second(run)):
        compared["Speed-up"] = f"{after / before:.2f}x"
    elif (before := _step_seconds(base)) and (after := _step_seconds(run)):
        compared["Speed-up"] = f"{before / after:.2f}x by step time"

    (base_kind, before), (kind, after) = _peak_memory(base), _peak_memory(run)
    if before and after and kind == base_kind:
        saved = round(before - after, 2) + 0  # Adding zero turns -0.0 into 0.0.
        compared["Memory saved"] = f"{saved:.2f} GB ({round(100 * (1 - after / before))}%)"

    if gaps := loss_gaps(base, run):
        if len(sizes := {step: abs(gap) for step, gap in finite(gaps).items()}) < len(gaps):
            compared["Largest loss gap"] = f"not finite at step {min(gaps.keys() - sizes.keys())}"
        else:
            step = max(sizes, key=sizes.__getitem__)
            compared["Largest loss gap"] = f"{sizes[step]:.2g} at step {step}"
        if sizes:
            steps = f"{len(sizes)} steps" if len(sizes) > 1 else "1 step"
            compared["Mean loss gap"] = f"{statistics.fmean(sizes.values()):.2g} over {steps}"
    return compared


def loss_gaps(base: RunRecord, run: RunRecord) -> Series:
    losses = base.series("loss")
    return {step: loss - losses[step] for step, loss in run.series("loss").items() if step in losses}


def _loss(series: Series, index: int) -> str | None:
    if not series:
        return None
    value = list(series.values())[index]
    return "not finite" if math.isnan(value) else f"{value:.4f}"


def _after_warm_up(series: Series) -> Series:
    values = list(finite(series).items())
    return dict(values[1:] or values)


def _step_seconds(run: RunRecord) -> float | None:
    seconds = _after_warm_up(run.step_seconds()).values()
    return statistics.fmean(seconds) if seconds else None


def _tokens_per_second(run: RunRecord) -> float | None:
    """Returns all tokens over all time, which a mean of rates is not."""
    seen = {0: 0.0} | finite(run.tokens_seen())
    seconds = {n: s for n, s in _after_warm_up(run.step_seconds()).items() if n in seen and n - 1 in seen}
    if sum(seconds.values()) > 0:
        return sum(seen[step] - seen[step - 1] for step in seconds) / sum(seconds.values())
    rates = _after_warm_up(run.tokens_per_second()).values()
    return statistics.median(rates) if rates else None


def _peak_memory(run: RunRecord) -> tuple[str, float | None]:
    kind, peaks = run.memory(whole_run=True)
    return kind, max(finite(peaks).values(), default=None)
