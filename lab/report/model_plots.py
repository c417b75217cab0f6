"""Plots of a model's terms: what each plan asks of each unit, and a roofline."""

import numpy as np
from matplotlib.figure import Figure

from lab.analysis.sheet import Sheet
from lab.model.predictions import BOUNDS, Prediction
from lab.report.document import Picture
from lab.report.plots import COLOURS, MARKERS, figure_of_rows, picture, plain_log
from lab.report.words import at, number

_LEAST_SHARE = 0.05


def demands(sheet: Sheet, plans: dict[str, Prediction], place: str) -> Picture:
    """A cell for each plan and unit, darker as the unit comes nearer to setting the time."""
    units = [unit for unit in BOUNDS if any(each.demand(unit) >= _LEAST_SHARE * each.us for each in plans.values())]
    shares = np.array([[each.demand(unit) / each.us for unit in units] for each in plans.values()])
    figure, (axes,) = figure_of_rows(list(plans), 0.32)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for y, each in enumerate(plans.values()):
        for x, unit in enumerate(units):
            style = {"color": "white" if shares[y, x] > 0.6 else "black", "weight": 700 if unit == each.bound else 400}
            axes.text(x, y, number(each.demand(unit)), ha="center", va="center", fontsize=8, **style)
        axes.text(len(units), y, number(each.us), ha="center", va="center", weight=700, fontsize=8)
    axes.set_xticks(range(len(units) + 1), [*units, "time"])
    axes.set(xlim=(-0.5, len(units) + 0.5), xlabel="µs that each unit alone would need; the bound is in bold")
    return picture(figure, sheet, "demands", f"each unit's demand{at(place)}")


def roofline(sheet: Sheet, plans: dict[str, Prediction], place: str) -> Picture | None:
    """Plans that stay in L2 have no intensity against DRAM, and stand at the right edge."""
    peak, bandwidth = sheet.hardware.peak_gflops, sheet.hardware.copy_gb_per_s
    working = {name: each for name, each in plans.items() if each.flops}
    if not (peak and bandwidth and working):
        return None
    known = [each.flops / each.dram_bytes for each in working.values() if each.dram_bytes]
    ridge = peak / bandwidth
    left, right = min([ridge / 10, *known]) / 2, max([ridge * 10, *known]) * 2
    figure = Figure((10, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([left, ridge, right], [left * bandwidth, peak, peak], color="#57606a", label="DRAM and float32 limits")
    for n, (name, each) in enumerate(working.items()):
        x, label = (each.flops / each.dram_bytes, name) if each.dram_bytes else (right, f"{name} (no DRAM traffic)")
        style = {"color": COLOURS[n % len(COLOURS)], "marker": MARKERS[n % len(MARKERS)], "linestyle": ""}
        axes.plot(x, each.flops / each.us / 1e3, label=f" {label}", **style)
    axes.set(xscale="log", yscale="log", xlabel="operations per byte of DRAM traffic", ylabel="GFLOP/s")
    plain_log(axes.xaxis, *axes.get_xlim())
    plain_log(axes.yaxis, *axes.get_ylim())
    axes.grid()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return picture(figure, sheet, "roofline", f"roofline{at(place)}")
