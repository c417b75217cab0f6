"""The result folder, kept up to date as rows arrive."""

import contextlib
import itertools
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from lab.errors import UsageError
from lab.formats.results import read_results
from lab.formats.table import csv_text
from lab.model.results import Case, Results
from lab.support.cache import write_atomically


def claim_folder(out: Path | None) -> Path:
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            return out
        stamp = datetime.now().strftime("%Y-%m-%d_%H%M%S")
        for suffix in itertools.chain([""], (f"_{n}" for n in itertools.count(2))):
            with contextlib.suppress(FileExistsError):
                (folder := Path("reports", stamp + suffix)).mkdir(parents=True)
                break
        return folder
    except OSError as error:
        raise UsageError(f"Cannot make the folder {error.filename}: {error.strerror}. Choose another --out.") from error


def earlier_results(out: Path | None, resume: bool) -> Results:
    """What a folder holds already. A folder that has files in it is taken only to be resumed."""
    if resume and out is None:
        raise UsageError("--resume needs --out, the folder to go on with.")
    if out is None or not out.is_dir() or not any(out.iterdir()):
        return Results(created=datetime.now(UTC).isoformat(timespec="seconds"))
    if not resume:
        raise UsageError(f"{out} is not empty. Choose another --out, or go on with a run by --resume.")
    return read_results(out)


class Store:
    def __init__(self, folder: Path, results: Results) -> None:
        self.folder, self.results = folder, results
        self.rows = {case.identity: case for case in results.cases}
        self.order = {identity: place for place, identity in enumerate(self.rows)}
        self.expected: set[tuple[str, ...]] = set()

    def expect(self, cases: Iterable[Case]) -> None:
        """Fix the order of rows, whichever order they arrive in."""
        for case in cases:
            self.order.setdefault(case.identity, len(self.order))
            self.expected.add(case.identity)

    def mark_carried_over(self) -> None:
        """Until this run confirms or replaces a row, nothing says that it is of today's code."""
        for case in self.rows.values():
            case.carried_over = True

    def asked_for(self) -> list[Case]:
        """This run's rows. A resumed folder may also hold those of other commands."""
        return [case for identity, case in self.rows.items() if identity in self.expected]

    def add(self, cases: Iterable[Case]) -> None:
        cases = list(cases)
        self.expect(cases)
        self.rows |= {case.identity: case for case in cases}
        self.save()

    def save(self, with_json: bool = True) -> None:
        self.results.cases = sorted(self.rows.values(), key=lambda case: self.order[case.identity])
        if with_json:
            write_atomically(self.folder / "results.json", msgspec.json.encode(self.results))
        write_atomically(self.folder / "results.csv", csv_text(self.results.cases).encode())
