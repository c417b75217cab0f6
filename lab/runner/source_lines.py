"""Looks up the source text at `file:line` locations, so that a report can show it without the files."""

import functools
from collections.abc import Iterable
from pathlib import Path

from lab.model.results import Case
from lab.support import source_tracker
from lab.support.grouping import group_by

_CONTEXT_LINES = 2  # On each side of a location.
_MAX_LINE_LENGTH = 160
_MIN_LINE_SHARE = 0.01  # The text of a line that issues a smaller share of the instructions is not stored.


def source_of_findings(case: Case) -> dict[str, str]:
    """Return the text around each line of a case that has a hazard, or that issues many of its instructions."""
    least = _MIN_LINE_SHARE * sum(counts.warp_instructions for counts in case.lines.values())
    costly = [line for line, counts in case.lines.items() if counts.warp_instructions >= least]
    return source_around([*costly, *(line for hazard in case.hazards for line in hazard.lines)])


def source_around(locations: Iterable[str]) -> dict[str, str]:
    """Return the text of each `file:line` and of the lines next to it, by location.

    A location has only the file's name. It is left out if no file of the run has that name, or if several do.
    """
    files = group_by(source_tracker.files(), lambda path: path.name)
    text: dict[str, str] = {}
    for location in locations:
        name, _, line = location.rpartition(":")
        paths = [path for path in files.get(name, ()) if path.is_file()]
        paths = [path for path in paths if not source_tracker.is_library(str(path))] or paths  # Prefer the user's.
        if len(paths) == 1:
            lines = _read_lines(paths[0], paths[0].stat().st_mtime_ns)
            numbers = range(max(int(line) - _CONTEXT_LINES, 1), min(int(line) + _CONTEXT_LINES, len(lines)) + 1)
            text |= {f"{name}:{number}": lines[number - 1].rstrip()[:_MAX_LINE_LENGTH] for number in numbers}
    return text


@functools.lru_cache(maxsize=64)
def _read_lines(path: Path, modified_ns: int) -> list[str]:
    """Return the lines of a file. `modified_ns` is only a part of the cache's key, so that an edit is seen."""
    return path.read_text("utf-8-sig", "replace").split("\n")
