"""Reads Nsight Systems' reports, their SQLite exports, and the CSV of `nsys stats`."""

import bisect
import contextlib
import csv
import re
import sqlite3
import tempfile
from collections import defaultdict
from pathlib import Path

from lab.errors import UsageError
from lab.nsight.metrics import Launched
from lab.nsight.numbers import Numbers
from lab.nsight.tools import export

HOST_RANGE = "(host range)"
_PUSH_POP, _DOMAIN_NAME = 59, 75
_RANGES = """
    SELECT n.eventType, n.start, n.end, COALESCE(n.text, s.value, ''), n.domainId, n.globalTid
    FROM NVTX_EVENTS n LEFT JOIN StringIds s ON s.id = n.textId ORDER BY n.start, n.end DESC"""
# The call that launched a kernel decides which ranges it is in, and not the kernel's own time.
_KERNELS = """
    SELECT s.value, k.end - k.start, r.start, r.globalTid
    FROM CUPTI_ACTIVITY_KIND_KERNEL k JOIN StringIds s ON s.id = k.shortName LEFT JOIN CUPTI_ACTIVITY_KIND_RUNTIME r
    ON r.correlationId = k.correlationId AND k.globalPid = r.globalTid & 0xFFFFFFFFFF000000
    GROUP BY k.rowid ORDER BY k.start"""
_KERNELS_ALONE = """
    SELECT s.value, k.end - k.start, NULL, NULL
    FROM CUPTI_ACTIVITY_KIND_KERNEL k JOIN StringIds s ON s.id = k.shortName ORDER BY k.start"""

Range = tuple[int, int, list[tuple[str, str]]]


def read_report(path: Path) -> list[Launched]:
    """The export holds the process's environment variables, so it is not kept."""
    with tempfile.TemporaryDirectory() as folder:
        export("nsys", path, "export", "--type", "sqlite", "--output", Path(folder, "out.sqlite"), path.resolve())
        return read_sqlite(Path(folder, "out.sqlite"))


def read_sqlite(path: Path) -> list[Launched]:
    """The kernels or, in a capture without any, the NVTX ranges with their host times."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            ranges = _nested(database.execute(_RANGES).fetchall() if "NVTX_EVENTS" in tables else [])
            query = _KERNELS if "CUPTI_ACTIVITY_KIND_RUNTIME" in tables else _KERNELS_ALONE
            kernels = database.execute(query).fetchall() if "CUPTI_ACTIVITY_KIND_KERNEL" in tables else []
    except sqlite3.Error as error:
        raise UsageError(f"{path} is not an export of Nsight Systems: {error}.") from error
    if not kernels:
        each = (found for thread in ranges.values() for found in thread)
        return [Launched(HOST_RANGE, {"duration_us": (end - start) / 1e3}, stack) for start, end, stack in each]
    return [Launched(name, {"duration_us": ns / 1e3}, _around(ranges[thread], at)) for name, ns, at, thread in kernels]


def _nested(events: list[tuple]) -> dict[int, list[Range]]:
    """For each thread, its ranges in order of their start, each with all that enclose it."""
    domains = {(thread >> 24, domain): text for kind, _, _, text, domain, thread in events if kind == _DOMAIN_NAME}
    ranges: dict[int, list[Range]] = defaultdict(list)
    open_ranges: dict[int, list[Range]] = defaultdict(list)
    for kind, start, end, text, domain, thread in events:
        if kind == _PUSH_POP and end is not None:
            stack = open_ranges[thread]
            while stack and stack[-1][1] < end:
                stack.pop()
            stack.append(
                (start, end, [*(stack[-1][2] if stack else []), (domains.get((thread >> 24, domain), ""), text)])
            )
            ranges[thread].append(stack[-1])
    return ranges


def _around(ranges: list[Range], moment: int) -> list[tuple[str, str]]:
    begun = bisect.bisect_right(ranges, moment, key=lambda found: found[0])
    for at in range(begun - 1, -1, -1):
        if ranges[at][1] >= moment or len(ranges[at][2]) == 1:
            return ranges[at][2] if ranges[at][1] >= moment else []
    return []


def read_csv(source: str, text: str) -> list[Launched]:
    """The summaries `cuda_gpu_kern_sum`, `nvtx_kern_sum` and `nvtx_sum`."""
    lines = [line for line in text.splitlines() if line.strip(", \t")]
    start = next((n for n, line in enumerate(lines) if re.search(r',"?total time \(', line, re.IGNORECASE)), len(lines))
    header, *table = [*csv.reader(lines[start:])] or [[]]
    titles = [title.strip().lower() for title in header]
    rows = [dict(zip(titles, row, strict=True)) for row in table if len(row) == len(titles)]
    numbers = Numbers(source, (cell for row in rows for title, cell in row.items() if "(" in title))
    launches = []
    for row in rows:
        title = next(title for title in row if title.startswith("total time"))
        elapsed = numbers.read(row[title], title.partition("(")[2].rstrip(")"))
        calls = numbers.read(row.get("instances") or row.get("kern inst") or row.get("num calls") or "1")
        domain, _, name = (row.get("nvtx range") or row.get("range") or "").partition(":")
        kernel = row.get("kernel name") or row.get("name") or HOST_RANGE
        if elapsed is not None:
            launches.append(
                Launched(kernel, {"duration_us": elapsed}, [(domain, name)] if name else [], int(calls or 1))
            )
    return launches
