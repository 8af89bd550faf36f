"""Draws charts as inline SVG. They hold no text of the user's: the page's legend names the runs."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .runs import Series, finite

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_STYLE: Any = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_MOST_MARKS = 200


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def chart(lines: Sequence[Series], points: Sequence[Series] = (), from_zero: bool = True) -> str:
    """Returns a chart with a line and points for each run. A non-finite value is a cross at the top."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.6, 2.5), layout="constrained")
        axes = figure.subplots()
        for index, series in enumerate(lines):
            # Later runs are thinner, so that curves that agree both show.
            width = 2.6 if index == 0 and len(lines) > 1 else 1.3
            marker = "." if len(series) < 30 else None
            axes.plot(
                list(series), list(series.values()), color=colour(index), linewidth=width, marker=marker
            )
            lost = [step for step, value in series.items() if math.isnan(value)]
            lost = lost[:: len(lost) // _MOST_MARKS + 1]
            on_top: Any = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            if lost:
                axes.plot(lost, [1] * len(lost), "x", color=colour(index), gid="not-finite", **on_top)
        for index, series in enumerate(points):
            axes.plot(list(series), list(series.values()), "o", color=colour(index), markerfacecolor="white")
        values = [value for series in lines for value in finite(series).values()]
        if from_zero and values and min(values) >= 0 and max(values) > 0:
            axes.set_ylim(0, 1.08 * max(values))
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6, min_n_ticks=1))
        axes.ticklabel_format(axis="y", scilimits=(-3, 6), useOffset=False)
        axes.grid(alpha=0.25)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
