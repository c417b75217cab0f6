"""What a run stores. Reports, comparisons and `--resume` read this and nothing else."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from lab.cache import digest
from lab.errors import UsageError
from lab.experiment import Experiment, Point
from lab.program import Figures
from lab.ptx.counts import Counts

FORMAT = 1

Status = Literal["ok", "wrong", "failed", "skipped"]
Verdict = Literal["baseline", "faster", "slower", "equivalent", "inconclusive"]


class Spread(Struct):
    """A diagnostic, over the batch."""

    mean: float
    p95: float
    most: float


class Timing(Struct, omit_defaults=True):
    """Times of one run of the plan, a sample per round. `against_us` are the baseline's in the same rounds."""

    median_us: float
    samples_us: list[float]
    method: str
    steps_us: dict[str, float] = {}
    against_us: list[float] = []
    clocks_mhz: list[int] = []
    throttled_rounds: int = 0


class Speedup(Struct):
    value: float
    low: float
    high: float


class Profiled(Struct, omit_defaults=True):
    """A step under Nsight. Its times never enter a verdict."""

    tool: str
    step: str
    kernel: str
    calls: int
    metrics: dict[str, float]


class Case(Struct, omit_defaults=True):
    """One variant on one device at one point.

    Of the hashes, `code` covers the kernels, `plan` also their launches and inputs, and `key` all that matters.
    """

    experiment: str
    family: str
    variant: str
    device: str
    axes: Point
    status: Status
    reason: str = ""
    error: float | None = None
    deterministic: bool | None = None
    key: str = ""
    plan: str = ""
    code: str = ""
    calls_python: bool = False
    ignores: str = ""
    carried_over: bool = False
    timing: Timing | None = None
    speedup: Speedup | None = None
    verdict: Verdict | None = None
    kernels: list[Figures] = []
    counts: dict[str, Counts] = {}
    diagnostics: dict[str, Spread] = {}
    profile: list[Profiled] = []
    items: int | None = None
    floor_bytes: int = 0
    notes: list[str] = []
    sources: dict[str, int] = {}

    @property
    def identity(self) -> tuple[str, str, str, str]:
        return self.experiment, self.variant, self.device, repr(sorted(self.axes.items()))

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def label(self) -> str:
        """Also the name of the case's NVTX range."""
        return ".".join([self.variant, self.kind, *(f"{axis}={value}" for axis, value in self.axes.items())])

    @property
    def total(self) -> Counts | None:
        return sum(self.counts.values(), Counts()) if self.counts else None


class Hardware(Struct, omit_defaults=True):
    """A device as it was found. Times are comparable only where `name` is equal."""

    name: str
    details: dict[str, str] = {}
    multiprocessors: int | None = None
    copy_gb_per_s: float | None = None
    empty_launch_us: float | None = None
    folder: str = ""

    @property
    def key(self) -> str:
        return digest(self.name, self.details)


class Results(Struct):
    format: int = FORMAT
    created: str = ""
    command: str = ""
    complete: bool = False
    environment: dict[str, str] = {}
    devices: dict[str, Hardware] = {}
    experiments: dict[str, Experiment] = {}
    cases: list[Case] = []


class _Versioned(Struct):
    format: int


def read_results(folder: Path) -> Results:
    path = folder if folder.is_file() else folder / "results.json"
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise UsageError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade the lab.")
        return msgspec.json.decode(text, type=Results)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a folder that `run` wrote.") from error
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} is damaged, or is not a result file: {error}") from error
