"""A command's progress in the terminal."""

import time
from collections import Counter
from typing import Self

import rich.progress

from lab.model.results import Case
from lab.report.terminal import case_line, make_console, plain, status_text
from lab.runner.session import Listener, Tested

_MOST_FAULTS = 3
_QUIET_SECONDS = 60


class Progress(Listener):
    """A bar on a terminal, and elsewhere a line now and then. The first few faults are told as they come."""

    def __init__(self) -> None:
        self.console = make_console()
        self.statuses: Counter[str] = Counter()
        self.cases: int | None = 0
        self.told_at = time.monotonic()
        self.bar = rich.progress.Progress(
            rich.progress.TextColumn("cases"),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=1,
            disable=not self.console.is_terminal,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.stop()

    def expect(self, cases: int | None) -> None:
        self.cases = cases
        self.bar.start()
        self.task = self.bar.add_task("", total=cases)

    def row(self, case: Case) -> None:
        self.statuses[case.status] += 1
        self.bar.advance(self.task)
        if case.is_faulty and self.statuses["wrong"] + self.statuses["failed"] <= _MOST_FAULTS:
            self.console.print(case_line(case), soft_wrap=True)
        if not self.console.is_terminal and time.monotonic() > self.told_at + _QUIET_SECONDS:
            self.told_at = time.monotonic()
            total = f" of {self.cases}" if self.cases else ""
            self.remark(f"{self.statuses.total()}{total} cases.")

    def tested(self, tested: Tested) -> None:
        self.statuses[tested.status] += 1
        line = plain(f" {tested.family} {tested.variant} on {tested.device}: {tested.text}")
        self.console.print(status_text(tested.status).append(line), soft_wrap=True)

    def remark(self, text: str) -> None:
        self.console.print(plain(text), soft_wrap=True)
