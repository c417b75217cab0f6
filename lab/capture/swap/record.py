"""What has become of a program's replacements, and how that goes into its row of the results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from lab.capture.task import Replacement
from lab.checking.verification import Verification
from lab.errors import Failure
from lab.model.program import Program
from lab.model.results import CapturedRun


@dataclass
class SwapRecord:
    """The outcome of one replacement so far."""

    replacement: Replacement
    stop_reason: str = ""  # Set once it has been wrong or has failed.
    failure: Failure | None = None  # Set if it has failed.
    declined: Counter[str] = field(default_factory=Counter)  # The number of launches, by the reason that it gave.

    # The number of launches that passed, and how many of those proved less than they might.
    launches: int = 0
    unprofiled_launches: int = 0  # These were not checked for hazards.
    idle_launches: int = 0  # The original kernel wrote nothing in these.
    warned_launches: int = 0

    warning: str = ""  # The latest one.
    error: float = 0.0  # The largest one.
    host_work: str = ""  # A sentence on what it prepares on the host, if anything.
    waivers: dict[str, None] = field(default_factory=dict)  # A sentence on each.
    sources: dict[str, int] = field(default_factory=dict)
    # These are keyed by the name under which it is timed, which is a kernel's or a chain's.
    codes: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, dict[str, None]] = field(default_factory=dict)  # Those that it has stood for.

    def add_pass(self, program: Program, verification: Verification, is_profiled: bool, is_idle: bool) -> None:
        """Count a launch in which the replacement was right."""
        self.launches += 1
        self.unprofiled_launches += not is_profiled
        self.idle_launches += is_idle
        self.warned_launches += bool(verification.warning)
        self.warning = verification.warning or self.warning
        self.error = max(self.error, verification.error or 0.0)
        self.waivers |= {f"Waived: {waiver.reason}": None for waiver in program.waivers}
        self.sources |= program.sources

    def add_kernels(self, name: str, kernels: Sequence[str], program: Program) -> None:
        """Note that `program` has run in place of `kernels`, and is timed under `name`."""
        self.kernels.setdefault(name, {}).update(dict.fromkeys(kernels))
        self.codes[name] = "+".join(binary.stats.hash for binary in program.binaries.values())

    def report(self, row: CapturedRun) -> None:
        """Add the outcome to the program's row."""
        variant = self.replacement.variant
        kernel = self.replacement.subject
        if self.stop_reason:
            row.status = "failed" if self.failure else "wrong"
            row.failure = self.failure
            row.remark(self.stop_reason)
            return
        for reason, count in self.declined.items():
            row.remarks.append(f"'{variant}' declined {count:,} of the launches of '{kernel}': {reason}")
        if not self.launches:
            return
        row.error = max(row.error or 0.0, self.error)
        launches = f"all {self.launches:,} launches" if self.launches > 1 else "one launch"
        difference = f"They differ by at most {self.error:.1e} of the largest value."
        agreement = f"'{variant}' agrees with '{kernel}' in {launches}. {difference}"
        if not self.replacement.set_name:  # A set gets one sentence for all of its members.
            row.remarks += filter(None, [agreement, self.host_work])
        row.remarks += self.waivers
        if self.idle_launches == self.launches:
            untested = f"'{variant}' is untested, since '{kernel}' wrote nothing in any launch that was swapped."
            row.warning = f"{row.warning} {untested}".strip()
        elif self.warned_launches > self.launches / 2:
            row.warning = f"{row.warning} {self.warning}".strip()
        row.sources |= self.sources
        row.capture.kernels = [
            structs.replace(entry, code=self.codes[entry.name], reason=entry.reason or agreement)
            if entry.name in self.codes
            else entry
            for entry in row.capture.kernels
        ]
        if self.replacement.is_chain:
            row.capture.chains = row.capture.chains | {name: [*kernels] for name, kernels in self.kernels.items()}


def report_swaps(records: Sequence[SwapRecord], row: CapturedRun, complete: bool) -> None:
    """Add the outcome of every replacement to the program's row. It is `complete` if the program has ended.

    If none has run, that fails a replacement that the user has named, but not a set, whose members may all decline.
    """
    for record in records:
        record.report(row)
    row.remarks[:0] = _describe_set([each for each in records if each.replacement.set_name and each.launches])
    if unprofiled := sum(record.unprofiled_launches for record in records):
        row.remarks.append(
            f"{unprofiled:,} swapped launches were outside the profiled range, so hazards were not checked."
        )
    has_run = any(record.launches or record.stop_reason for record in records)
    if complete and not has_run and not all(record.replacement.set_name for record in records):
        row.status = "failed"
        row.failure = Failure.ERROR
        row.remark(" ".join(["No replacement ran in any launch.", *row.remarks]))
    if row.is_faulty:
        row.capture.swapped = [record.replacement.subject for record in records]
    else:
        row.capture.swapped = [name for record in records for name in record.kernels]


def _describe_set(records: Sequence[SwapRecord]) -> list[str]:
    """Return the remarks on those members of a set that have run, unless one was wrong."""
    if not records or any(record.stop_reason for record in records):
        return []
    launches = sum(record.launches for record in records)
    remarks = [
        f"The replacements agree with the original kernels in every launch, {launches:,} in all. "
        "kernels.csv has the largest difference of each."
    ]
    if any(record.host_work for record in records):
        remarks.append("They prepare constants and tables on the host, and that is not timed.")
    return remarks
