"""`profile --import`: any export of either tool, as a table."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TypeVar

from lab.errors import UsageError
from lab.nsight import ncu, nsys
from lab.nsight.metrics import LABELS, Launched, combined
from lab.report.document import Block, Heading, Table
from lab.report.words import number

K = TypeVar("K", bound=Hashable)
_READERS = {".ncu-rep": ncu.read_report, ".nsys-rep": nsys.read_report, ".sqlite": nsys.read_sqlite}


def read_export(path: Path) -> list[Launched]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if reader := _READERS.get(path.suffix.lower()):
        return reader(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, nor named {' or '.join(_READERS)}.") from error
    return ncu.read_csv(str(path), text) or nsys.read_csv(str(path), text)


def grouped(launches: Iterable[Launched], key: Callable[[Launched], K]) -> dict[K, Launched]:
    groups: dict[K, list[Launched]] = {}
    for launch in launches:
        groups.setdefault(key(launch), []).append(launch)
    return {
        name: Launched(
            same[0].kernel, combined([each.metrics for each in same]), same[0].ranges, sum(each.calls for each in same)
        )
        for name, same in groups.items()
    }


def describe_export(path: Path) -> list[Block]:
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
