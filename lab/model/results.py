"""What a run stores. Reports, comparisons and `--resume` read this and nothing else."""

from typing import Literal

from msgspec import Struct

from lab.model.captures import Capture
from lab.model.counts import Counts, LineCounts
from lab.model.experiment import Experiment, Point
from lab.model.hazards import Hazard
from lab.model.predictions import Prediction
from lab.model.program import Figures
from lab.model.space import Setting, setting_key
from lab.support.cache import digest

FORMAT = 1
TUNED_FORMAT = 2  # Has searches, whose rows a reader of format 1 would take for one case. Only `tune` writes it.

Status = Literal["ok", "wrong", "failed", "skipped"]
Sampling = Literal["", "hazards", "outputs"]
Stage = Literal["", "search", "check", "final"]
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
    """The baseline's time over a case's, with its 95% interval."""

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
    `doubt` says why passing the check proves little here, and `remarks` what was waived and why the bits vary.
    Both are also part of `reason`. `sampled` says what was checked only in some blocks: hazards, or outputs too.
    A row of `tune` has a `stage`, and in a search its number, `trial`. One from a cluster names its `hardware`.
    """

    experiment: str
    family: str
    variant: str
    device: str
    axes: Point
    status: Status
    reason: str = ""
    doubt: str = ""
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
    prediction: Prediction | None = None
    predicted_speedup: Speedup | None = None
    predicted_verdict: Verdict | None = None
    sampled: Sampling = ""
    kernels: list[Figures] = []
    counts: dict[str, Counts] = {}
    lines: dict[str, LineCounts] = {}
    hazards: list[Hazard] = []
    diagnostics: dict[str, Spread] = {}
    profile: list[Profiled] = []
    items: int | None = None
    floor_bytes: int = 0
    notes: list[str] = []
    remarks: list[str] = []
    sources: dict[str, int] = {}
    capture: Capture | None = None
    parameters: Setting = {}
    stage: Stage = ""
    trial: int | None = None
    hardware: str = ""

    def remark(self, text: str) -> None:
        """Add a sentence to the reason."""
        self.reason = f"{self.reason} {text}".strip()

    @property
    def is_faulty(self) -> bool:
        return self.status in ("wrong", "failed")

    @property
    def identity(self) -> tuple[str, str, str, str]:
        """Outside `tune`, a variant with new defaults is still the same case."""
        setting = f" {self.stage} {setting_key(self.parameters)}" if self.stage else ""
        return self.experiment, self.variant, self.device, repr(sorted(self.axes.items())) + setting

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def label(self) -> str:
        """Also the name of the case's NVTX range."""
        return ".".join([self.variant, self.kind, *(f"{axis}={value}" for axis, value in self.axes.items())])

    @property
    def time_us(self) -> float | None:
        """Measured or predicted. One device gives only one of the two, as with `gain` and `ruling`."""
        return self.timing.median_us if self.timing else self.prediction.us if self.prediction else None

    @property
    def gain(self) -> Speedup | None:
        return self.speedup or self.predicted_speedup

    @property
    def ruling(self) -> Verdict | None:
        return self.verdict or self.predicted_verdict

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
    peak_gflops: float | None = None

    @property
    def key(self) -> str:
        return digest(self.name, self.details)


class Search(Struct, omit_defaults=True):
    """One variant's space, searched at one point on one device. Its trials are among the cases.

    `size` is how many of the `combinations` are allowed, if they were counted. A search that `is_guide` only gives
    predictions to those that are `guided_by` its device. It has no `winner`, nor has one that did not finish.
    """

    experiment: str
    variant: str
    device: str
    axes: Point
    default: Setting
    combinations: int
    size: int | None
    seed: int
    is_guide: bool = False
    guided_by: str = ""
    winner: Setting | None = None

    @property
    def identity(self) -> tuple[str, str, str, str]:
        return self.experiment, self.variant, self.device, repr(sorted(self.axes.items()))


class Results(Struct):
    """All of `results.json`. A run that was stopped is not `complete`."""

    format: int = FORMAT
    created: str = ""
    command: str = ""
    complete: bool = False
    environment: dict[str, str] = {}
    devices: dict[str, Hardware] = {}
    experiments: dict[str, Experiment] = {}
    cases: list[Case] = []
    searches: list[Search] = []


CODE_FIGURES = ("ptx_instructions", "sass_instructions", "registers", "spill_bytes")


def figure(case: Case, metric: str) -> float | None:
    """A time, a count or a figure of the compiled code. Over several kernels, registers are the most of any."""
    if metric == "time":
        return case.time_us
    if metric in CODE_FIGURES:
        values = [getattr(kernel, metric) for kernel in case.kernels]
        return None if not values or None in values else max(values) if metric == "registers" else sum(values)
    return getattr(case.total, metric, None)
