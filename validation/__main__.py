"""Redraws the tables and the plot of docs/validation.md."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from lab.formats.gpus import read_gpu
from lab.predict.plans import RATIO_ERROR
from lab.report.document import Table
from lab.report.plots import STYLE, plain_log
from validation import studies
from validation.findings import finding_rows
from validation.page import PAGE, redraw
from validation.scores import APART, Pair, score

_LEAST_US = 10  # Shorter times are mostly those of the timer.
Studies = dict[str, list[Pair]]


def pairs_by_study(cases: list[studies.Published]) -> Studies:
    """Without the kernels that cannot launch."""
    found: Studies = {}
    with ProcessPoolExecutor() as pool:
        for case, predicted in zip(cases, pool.map(studies.predicted, cases, chunksize=4), strict=True):
            if predicted:
                found.setdefault(f"{case.study}, {read_gpu(case.gpu).name}", []).append(Pair(case, predicted[0]))
    return found


def score_table(found: Studies) -> Table:
    """A row for each study."""
    rows = []
    for name, pairs in found.items():
        each, is_search = score(pairs), pairs[0].case.study == "convolution"
        times = str(each.count), f"{each.median_error:.0%}", f"{each.bias:.2f}×"
        order = (
            f"{each.in_order:.0%} of {each.apart}",
            str(each.reversed),
            f"{np.mean(each.ratio_errors <= RATIO_ERROR):.0%}",
        )
        search = (f"{each.spearman:.2f}", f"{each.best:.2f}×") if is_search else ("", "")
        rows.append([name, *times, *order, *search])
    header = ["study", "times", "median error", "median of predicted / measured", f"pairs {APART}× apart, in order"]
    header += ["confidently reversed", f"ratios within {RATIO_ERROR}×", "Spearman", "predicted best / best"]
    return Table(header, rows)


def plot(found: Studies) -> Figure:
    """A panel for each study."""
    figure = Figure((10, 6.8), layout="constrained")
    for n, (name, pairs) in enumerate(found.items()):
        axes, kinds = figure.add_subplot(2, 3, n + 1), dict[str, list[Pair]]()
        for pair in pairs:
            kinds.setdefault(_kind(pair.case), []).append(pair)
        for kind, some in kinds.items():
            axes.loglog([p.case.us for p in some], [p.us for p in some], "o", markersize=3, alpha=0.7, label=kind)
        times = [us for pair in pairs for us in (pair.case.us, pair.us)]
        ends = np.array([min(times) / 1.3, max(times) * 1.3])
        axes.plot(ends, ends, color="#57606a", linewidth=0.8)
        axes.fill_between(ends, ends / 1.2, ends * 1.2, color="#d0d7de", alpha=0.5, linewidth=0, zorder=0)
        axes.set(title=name, xlabel="µs, as its authors measured", ylabel="µs, predicted", xlim=ends, ylim=ends)
        for axis in (axes.xaxis, axes.yaxis):
            plain_log(axis, *ends)
        axes.tick_params(labelsize=7)
        axes.legend(fontsize=7)
    return figure


def _kind(case: studies.Published) -> str:
    if isinstance(case.kernel, str):
        return case.kernel
    return "shared" if case.kernel.staged else "global, __ldg" if case.kernel.read_only else "global"


def main() -> None:
    """All but the whole steps, which `validation.steps` draws."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="It has the others' files, in timings/ and models/.")
    parser.add_argument("--settings", type=int, default=studies.SETTINGS, help="Of the convolution, on each GPU.")
    given = parser.parse_args()
    cases = studies.published(given.folder / "timings", given.settings)
    found = pairs_by_study([case for case in cases if case.us > _LEAST_US])
    header = ["experiment", "predicted for", "ratio of", "at", "theirs", "ours", "error"]
    tables = {"scores": score_table(found), "findings": Table(header, list(finding_rows(given.folder / "models")))}
    redraw(tables)
    with matplotlib.rc_context(STYLE):
        plot(found).savefig(PAGE.with_suffix(".png"), dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    main()
