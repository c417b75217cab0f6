"""A result folder's `results.json`, and the journal of the rows that have arrived since it was last written."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from lab.errors import UsageError
from lab.formats.versions import refuse_newer
from lab.model.results import FORMAT, Case, Results
from lab.support.cache import write_atomically

_RESULTS = "results.json"
_JOURNAL = "journal.jsonl"


class _Entry(msgspec.Struct):
    """A line of the journal."""

    format: int
    case: Case


def read_results(folder: Path) -> Results:
    """All that a folder holds, also if its run was killed."""
    path = folder if folder.is_file() else folder / _RESULTS
    try:
        text = path.read_text(encoding="utf-8-sig")
        refuse_newer(path, text, FORMAT)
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
        journal.writelines(msgspec.json.encode(_Entry(FORMAT, case)) + b"\n" for case in cases)


def write_results(folder: Path, results: Results) -> None:
    """Write everything, which makes the journal needless."""
    write_atomically(folder / _RESULTS, msgspec.json.encode(results))
    (folder / _JOURNAL).unlink(missing_ok=True)
