"""The simplest rule for choosing a contender, and what it loses on points that it was not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lab.analysis.sheet import Sheet, everywhere
from lab.analysis.worth import determinism, is_sound
from lab.model.experiment import Value

_MOST_FOLDS = 10
LEAST_GAIN = 0.01  # What a rule must gain on a single contender to be worth stating.


@dataclass(frozen=True)
class Rule:
    """`first` where the axis is at most `value`, or for an axis that is no number, equal to it. Else `second`."""

    value: Value
    first: int
    second: int

    def choose(self, column: np.ndarray) -> np.ndarray:
        """The contender at each value of the axis."""
        return np.where(_side(column, self.value), self.first, self.second)


def _side(column: np.ndarray, value: Value) -> np.ndarray:
    return column <= value if column.dtype.kind in "if" else column == value


def fit(column: np.ndarray, losses: np.ndarray) -> Rule:
    """`losses` are points by contenders: the logarithm of each time over the point's best."""
    cuts = values = np.unique(column).tolist()
    if column.dtype.kind in "if" and len(values) > 1:
        middles = [math.sqrt(a * b) if a > 0 else (a + b) / 2 for a, b in zip(values, values[1:], strict=False)]
        rounded = [
            float(f"{m:.3g}") if a <= float(f"{m:.3g}") < b else a
            for a, m, b in zip(values, middles, values[1:], strict=False)
        ]
        cuts = [int(cut) if column.dtype.kind == "i" else cut for cut in rounded]

    def split(cut: Value) -> tuple[float, Rule]:
        side = _side(column, cut)
        first, second = (losses[part if part.any() else ~part].sum(axis=0) for part in (side, ~side))
        return first.min() + second.min(), Rule(cut, int(first.argmin()), int(second.argmin()))

    return min(map(split, cuts), key=lambda pair: pair[0])[1]


def held_out(column: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Each point's loss under a rule fitted without it, and on a numeric sweep, without its value of the axis."""
    values, rank = np.unique(column, return_inverse=True)
    folds = (rank if column.dtype.kind in "if" and len(values) > 2 else np.arange(len(column))) % _MOST_FOLDS
    chosen = np.zeros(len(column), int)
    for fold in np.unique(folds):
        out = folds == fold
        chosen[out] = fit(column[~out], losses[~out]).choose(column[out])
    return losses[np.arange(len(column)), chosen]


@dataclass(frozen=True)
class Loss:
    """Time lost against the best choice for each point, as a share of it."""

    mean: float
    worst: float

    @classmethod
    def of(cls, logs: np.ndarray) -> "Loss":
        """From the logarithms of ratios."""
        return cls(math.expm1(logs.mean()), math.expm1(logs.max()))


@dataclass(frozen=True)
class Split:
    """Use `first` if the `axis` stands in this `relation` to `value`, and else `second`."""

    axis: str
    relation: str
    value: Value
    first: str
    second: str
    held_out: Loss


@dataclass(frozen=True)
class Dispatch:
    """The best `single` contender and its `loss`. Unless that is `enough`, a `split` if one gains on it."""

    single: str
    loss: Loss
    enough: bool
    split: Split | None = None


def dispatch(sheet: Sheet, sheets: Sequence[Sheet]) -> Dispatch | None:
    """None where there is no choice to make."""
    policy, points = sheet.experiment.policy, sheet.timed
    names = [
        name
        for name in sheet.contenders
        if all(name in row for _, row in points)
        and is_sound(cases := everywhere(sheets, name))
        and (determinism(cases) or not policy.deterministic)
    ]
    if len(points) < 2 or len(names) < 2:
        return None
    logs = np.log([[paired[name] for name in names] for paired in (sheet.paired_us(row) for _, row in points)])
    losses = logs - logs.min(axis=1, keepdims=True)
    single = int(losses.mean(axis=0).argmin())
    loss = Loss.of(losses[:, single])
    if loss.worst <= max(policy.largest_loss, sheet.experiment.margin):
        return Dispatch(names[single], loss, enough=True)
    axes = [axis for axis in sheet.varying if all(axis in point for point, _ in points)]
    columns = {axis: np.array([point[axis] for point, _ in points]) for axis in axes}
    rules = {axis: fit(columns[axis], losses) for axis in axes}
    fitted = {axis: losses[np.arange(len(points)), rules[axis].choose(columns[axis])].mean() for axis in axes}
    axis = min(fitted, key=lambda name: fitted[name], default="")
    if not axis or rules[axis].first == rules[axis].second or losses[:, single].mean() - fitted[axis] < LEAST_GAIN:
        return Dispatch(names[single], loss, enough=False)
    rule, column = rules[axis], columns[axis]
    relation = "<=" if column.dtype.kind in "if" else "=="
    split = Split(axis, relation, rule.value, names[rule.first], names[rule.second], Loss.of(held_out(column, losses)))
    return Dispatch(names[single], loss, enough=False, split=split)
