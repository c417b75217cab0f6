"""The plot of a search's progress."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lab.analysis.searches import Searched
from lab.analysis.sheet import Sheet
from lab.model.space import setting_key
from lab.predict.plans import RATIO_ERROR
from lab.report.document import Picture
from lab.report.plots import COLOURS, picture, plain_log

_MOST_PANELS = 9


def progress(group: Sequence[Searched], sheet: Sheet, places: Sequence[str]) -> Picture | None:
    """Each trial's time and the best so far, in a panel for each point."""
    timed = [(each, place) for each, place in zip(group, places, strict=True) if each.times]
    if not timed:
        return None
    shown = timed[:: math.ceil(len(timed) / _MOST_PANELS)]
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    lines = math.ceil(len(shown) / columns)
    figure = Figure((10, 1.8 + 2.6 * lines), layout="constrained")
    handles: dict[str, Any] = {}
    for n, (searched, place) in enumerate(shown):
        axes = figure.add_subplot(lines, columns, n + 1)
        _draw(axes, searched)
        axes.set_title(textwrap.fill(place, 110 // columns), fontsize=9)
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=len(handles), fontsize=8)
    variant = group[0].search.variant
    partial = f" ({len(shown)} of {len(timed)} points)" if len(shown) < len(timed) else ""
    return picture(figure, sheet, f"{variant}-search", f"the search of {variant}{partial}")


def _draw(axes: Any, searched: Searched) -> None:
    times = np.array([searched.times.get(key, np.nan) for key in searched.trials])
    numbers, least = np.arange(1, len(times) + 1), np.nanmin(times)
    axes.plot(numbers, times, "o", color=COLOURS[0], alpha=0.6, markersize=4, label="a setting")
    axes.step(numbers, np.fmin.accumulate(times), where="post", color=COLOURS[1], label="the best so far")
    if default := searched.times.get(setting_key(searched.search.default)):
        axes.axhline(default, color="#57606a", linestyle=":", linewidth=1, label="the default")
    if searched.kind.predicts:
        axes.axhspan(least, least * RATIO_ERROR, color="#d0d7de", alpha=0.5, linewidth=0, label="the model's error")
    if len(fallen := numbers[np.isnan(times)]):
        top = np.full(len(fallen), 0.97)
        axes.plot(fallen, top, "x", color=COLOURS[3], transform=axes.get_xaxis_transform(), label="cannot win")
    low, high = least / 1.15, max(np.nanmax(times), least * RATIO_ERROR) * 1.25
    axes.set(yscale="log", ylim=(low, high), xlim=(0, len(times) + 1), xlabel="evaluation", ylabel="µs")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    plain_log(axes.yaxis, low, high)
    axes.grid()
