"""`profile --import`: any export of either Nsight tool, as a table."""

from pathlib import Path

from lab.errors import UsageError
from lab.nsight.imports import grouped, read_export
from lab.nsight.metrics import LABELS, Launched
from lab.report.document import Block, Heading, Table
from lab.report.words import number


def describe_export(path: Path) -> list[Block]:
    """One table of times, or a table of counters for each kernel."""
    kernels = list(grouped(read_export(path), lambda launch: (launch.kernel, *launch.ranges)).values())
    if not kernels:
        raise UsageError(
            f"{path} holds no kernels. Export with `ncu --csv` or `nsys stats -f csv`, and check the NVTX filter."
        )
    if all(kernel.metrics.keys() <= {"duration_us"} for kernel in kernels):
        rows = [[_place(k), k.kernel[:100], number(k.calls), _precise(k.metrics.get("duration_us"))] for k in kernels]
        return [Heading(2, path.name), Table(["range", "kernel", "calls", "µs in all"], rows)]
    blocks: list[Block] = []
    for kernel in kernels:
        rows = [
            ["calls", number(kernel.calls)],
            *([LABELS[name], _precise(value)] for name, value in kernel.metrics.items()),
        ]
        if kernel.metrics.get("load_requests") and "load_sectors" in kernel.metrics:
            rows.append(
                ["load sectors per request", _precise(kernel.metrics["load_sectors"] / kernel.metrics["load_requests"])]
            )
        blocks += [
            Heading(2, " > ".join(filter(None, [_place(kernel), kernel.kernel]))),
            Table(["quantity", "value"], rows),
        ]
    return blocks


def _place(launch: Launched) -> str:
    return " > ".join(name for _, name in launch.ranges)


def _precise(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}".rstrip("0").rstrip(".")
