"""Reads any export of either tool."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TypeVar

from lab.errors import UsageError
from lab.nsight import ncu, nsys
from lab.nsight.metrics import Launched, combined

K = TypeVar("K", bound=Hashable)
_READERS = {
    ".ncu-rep": ncu.read_report,
    ".ncu-repz": ncu.read_report,
    ".nsys-rep": nsys.read_report,
    ".sqlite": nsys.read_sqlite,
}


def read_export(path: Path) -> list[Launched]:
    """The launches in a report, an SQLite export or a CSV."""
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
    """Launches with equal keys, added up."""
    groups: dict[K, list[Launched]] = {}
    for launch in launches:
        groups.setdefault(key(launch), []).append(launch)
    return {
        name: Launched(
            same[0].kernel, combined([each.metrics for each in same]), same[0].ranges, sum(each.calls for each in same)
        )
        for name, same in groups.items()
    }
