"""Reads Nsight Compute's reports and its CSV, on the raw page or the long one."""

import csv
import re
from pathlib import Path

from lab.errors import UsageError
from lab.nsight.metrics import ALTERNATIVES, QUANTITIES, Launched
from lab.nsight.numbers import Numbers
from lab.nsight.tools import export

Cells = dict[str, tuple[str, str]]


def read_report(path: Path) -> list[Launched]:
    """A report, through ncu's own exporter."""
    text = export("ncu", path, "--import", path.resolve(), "--csv", "--page", "raw", "--print-units", "base")
    return read_csv(str(path), text)


def header_line(lines: list[str]) -> int | None:
    """The profiled program's own output and the tool's log may come before the table."""
    return next((n for n, line in enumerate(lines) if re.match(r'"?ID"?,.*Kernel Name', line, re.IGNORECASE)), None)


def read_csv(source: str, text: str) -> list[Launched]:
    """The launches in the text of `source`. None at all if it is not ncu's."""
    lines = [line for line in text.splitlines() if line.strip(", \t") and not line.startswith("==")]
    if (start := header_line(lines)) is None:
        return []
    header, *table = csv.reader(lines[start:])
    rows = [dict(zip((title.strip().lower() for title in header), row, strict=False)) for row in table]
    launches: dict[str, tuple[dict[str, str], Cells]] = {}
    units = rows[0] if rows and not rows[0]["id"] else None
    if rows and units is None and "metric name" not in rows[0]:
        raise UsageError(f"{source} lacks the row of units under its header. Export it again, and leave that row in.")
    for row in (row for row in rows if row["id"].strip().isdigit()):
        cells = launches.setdefault(row["id"], (row, {}))[1]
        if units is None:
            cells[row.get("metric name", "").lower()] = row.get("metric value", ""), row.get("metric unit", "")
        elif len(row) < len(units):
            raise UsageError(f"{source} is cut short in launch {row['id']}. Export it again.")
        else:
            cells |= {name: (value, units[name]) for name, value in row.items() if "__" in name}
    # Attributes of the device are printed as they come, whatever the locale.
    numbers = Numbers(
        source, (v for _, c in launches.values() for name, (v, _) in c.items() if not name.startswith("device__"))
    )
    return [
        Launched(row.get("kernel name", ""), _quantities(cells, numbers), _ranges(row))
        for row, cells in launches.values()
    ]


def _quantities(cells: Cells, numbers: Numbers) -> dict[str, float]:
    found = {}
    for name, (_, metric) in QUANTITIES.items():
        for parts in ([metric], *ALTERNATIVES.get(name, [])):
            values = [numbers.read(*cells.get(part.lower(), ("", ""))) for part in parts]
            if None not in values:
                found[name] = sum(value or 0.0 for value in values)
                break
    return found


def _ranges(row: dict[str, str]) -> list[tuple[str, str]]:
    cell = next((value for title, value in row.items() if "push/pop_range" in title), "")
    return re.findall(r'"([^":]*):([^":]*):[^"]*"', cell)
