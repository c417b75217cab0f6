"""A model's GPU time for a plan, with the terms that explain it."""

from typing import Literal, get_args

from msgspec import Struct

Bound = Literal[
    "dram", "l2", "l1", "shared", "fp32", "fp64", "int", "sfu", "tensor", "issue", "atomics", "latency", "launch"
]
BOUNDS: tuple[Bound, ...] = get_args(Bound)


class StepPrediction(Struct, omit_defaults=True):
    """All the launches of one step. `demands` are the µs that each unit alone would need.

    `line` asks the most of the unit that bounds it, and `facts` are figures that say why. docs/predicting.md has them.
    """

    name: str
    launches: int
    us: float
    bound: Bound
    demands: dict[Bound, float]
    occupancy: float | None = None
    limited_by: str = ""
    line: str = ""
    facts: dict[str, float] = {}


class Prediction(Struct, omit_defaults=True):
    """`lines` has the µs that fall to each `file:line`. `source` has the text of those and their neighbours."""

    us: float
    steps: list[StepPrediction]
    lines: dict[str, float] = {}
    flops: float = 0.0
    dram_bytes: float = 0.0
    source: dict[str, str] = {}

    @property
    def bound(self) -> Bound:
        """The unit that bounds the most of the time."""
        return max(
            BOUNDS, key=lambda unit: (sum(step.us for step in self.steps if step.bound == unit), unit == "launch")
        )

    @property
    def main(self) -> StepPrediction | None:
        """The costliest step among those with that bound."""
        return max((step for step in self.steps if step.bound == self.bound), key=lambda step: step.us, default=None)

    @property
    def occupancy(self) -> float | None:
        """That of the costliest kernel."""
        kernels = [step for step in self.steps if step.occupancy is not None]
        return max(kernels, key=lambda step: step.us).occupancy if kernels else None

    def demand(self, unit: Bound) -> float:
        """The µs that one unit alone would need for the whole plan."""
        return sum(step.demands.get(unit, 0.0) for step in self.steps)
