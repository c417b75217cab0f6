"""Compares each replaced kernel, or chain of kernels, of a captured program with its replacement."""

from lab.analysis.kernels import KernelCost, kernel_costs, prediction_of, total_cost
from lab.model.predictions import Prediction
from lab.model.results import CapturedRun
from lab.report import formatting as fmt
from lab.report.capture_verdicts import order_cell
from lab.report.document import Table

_SLOWER = 1.1  # A replacement that costs this many times as much as its original always gets a row.


def _replaced_kernels(swapped: CapturedRun) -> dict[str, list[str]]:
    """Return the names of all the kernels that each replacement is compared by, in either run.

    A chain's kernels may also be launched by themselves. Those launches then count on both sides.
    """
    return {name: [name, *swapped.capture.chains.get(name, ())] for name in swapped.capture.swapped}


def replaced_steps(original: CapturedRun, swapped: CapturedRun) -> dict[str, tuple[Prediction, Prediction]]:
    """Return the predictions for each replaced kernel or chain, before and after, with the costliest first."""
    pairs = {}
    for name, kernels in _replaced_kernels(swapped).items():
        if (old := prediction_of(original, kernels)) and (new := prediction_of(swapped, kernels)):
            pairs[name] = old, new
    return dict(sorted(pairs.items(), key=lambda item: -item[1][0].us))


def swap_table(original: CapturedRun, swapped: CapturedRun, max_rows: int) -> Table:
    """List the costliest replaced kernels, any slower ones, the rest and the whole program, before and after."""

    def row(name: str, old_cost: float, new_cost: float) -> dict[str, str]:
        """Return the cells of one row's name and costs."""
        return {
            "kernel": name,
            f"{fmt.COST_UNITS[swapped.grade]} before": fmt.number(old_cost),
            "after": fmt.number(new_cost),
            "change": fmt.speedup_text(old_cost / new_cost) if new_cost and swapped.time_us else "",
        }

    before, after = map(kernel_costs, (original, swapped))
    parts = [
        (
            name,
            [each for key, each in before.items() if key in kernels],
            [each for key, each in after.items() if key in kernels],
        )
        for name, kernels in _replaced_kernels(swapped).items()
        if name in after
    ]
    parts = sorted((part for part in parts if part[1]), key=lambda part: -_cost(part[1]))
    more = [(name, old, new) for name, old, new in parts[max_rows:] if _cost(new) <= _SLOWER * _cost(old)]
    rows = [
        row(name, _cost(old), _cost(new))
        | {
            "bound by": _arrow(old[0].bound, new[0].bound),
            "order-dependent": _arrow(_order(old, original), _order(new, swapped)),
        }
        for name, old, new in parts
        if (name, old, new) not in more
    ]
    if more:
        old_more = sum(_cost(old) for _, old, _ in more)
        rows.append(row(f"{len(more)} more replaced", old_more, sum(_cost(new) for _, _, new in more)))
    old_rest = total_cost(original) - sum(_cost(old) for _, old, _ in parts)
    new_rest = total_cost(swapped) - sum(_cost(new) for _, _, new in parts)
    totals = [row("other kernels", old_rest, new_rest), row("whole program", total_cost(original), total_cost(swapped))]
    return Table.from_dicts(rows + totals)


def _cost(kernels: list[KernelCost]) -> float:
    return sum(each.cost or 0 for each in kernels)


def _order(kernels: list[KernelCost], run: CapturedRun) -> str:
    """Say whether the results of any of these kernels depend on the order of atomics."""
    decisive = max(kernels, key=lambda each: (bool(each.kernel.atomics), each.kernel.sampled))
    return order_cell(decisive.kernel, run)


def _arrow(old: str, new: str) -> str:
    return new if old == new else f"{old} → {new}"
