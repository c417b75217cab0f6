"""A result folder's `results.json`, the journal of the rows that have arrived since, and `best.json`."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from lab.errors import UsageError
from lab.formats.versions import refuse_newer
from lab.model.results import FORMAT, TUNED_FORMAT, Case, Results
from lab.support.cache import write_atomically

_RESULTS = "results.json"
_JOURNAL = "journal.jsonl"
_BEST_FORMAT = 1


class _Entry(msgspec.Struct):
    """A line of the journal."""

    format: int
    case: Case


def read_results(folder: Path) -> Results:
    """All that a folder holds, also if its run was killed."""
    path = folder if folder.is_file() else folder / _RESULTS
    try:
        text = path.read_text(encoding="utf-8-sig")
        refuse_newer(path, text, TUNED_FORMAT)
        results = msgspec.json.decode(text, type=Results)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a folder that `run` wrote.") from error
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} is damaged, or is not a result file: {error}") from error
    if path.name == _RESULTS and not results.complete:
        rows = {case.identity: case for case in [*results.cases, *_journal(path.parent)]}
        results.cases = list(rows.values())
    return results


def _journal(folder: Path) -> list[Case]:
    cases = []
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # A kill can cut the last line short.
        for line in (folder / _JOURNAL).read_bytes().splitlines():
            cases.append(msgspec.json.decode(line, type=_Entry).case)
    return cases


def append_rows(folder: Path, cases: Iterable[Case]) -> None:
    """Keep rows at a cost that does not grow with the folder."""
    with (folder / _JOURNAL).open("ab") as journal:
        entries = (_Entry(TUNED_FORMAT if case.stage else FORMAT, case) for case in cases)
        journal.writelines(msgspec.json.encode(entry) + b"\n" for entry in entries)


def write_results(folder: Path, results: Results) -> None:
    """Write everything, which makes the journal needless."""
    results.format = TUNED_FORMAT if results.searches else FORMAT
    write_atomically(folder / _RESULTS, msgspec.json.encode(results))
    (folder / _JOURNAL).unlink(missing_ok=True)


def write_best(folder: Path, results: Results) -> None:
    """The winner of each search. The file is a list, so each entry carries the format."""
    entries = [
        {
            "format": _BEST_FORMAT,
            "experiment": search.experiment,
            "variant": search.variant,
            "device": search.device,
            "point": search.axes,
            "parameters": search.winner,
        }
        for search in results.searches
        if search.winner is not None
    ]
    write_atomically(folder / "best.json", msgspec.json.format(msgspec.json.encode(entries)) + b"\n")
