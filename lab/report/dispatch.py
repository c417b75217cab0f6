"""The simplest rule for choosing a contender, and what it loses on points that it was not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lab.analysis.sheet import Sheet
from lab.model.experiment import Value, value_text
from lab.report.words import percent
from lab.report.worth import determinism, everywhere, is_sound

_MOST_FOLDS = 10


@dataclass(frozen=True)
class Rule:
    """`first` where the axis is at most `value`, or for an axis that is no number, equal to it. Else `second`."""

    value: Value
    first: int
    second: int

    def choose(self, column: np.ndarray) -> np.ndarray:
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


def dispatch_sentence(sheet: Sheet, sheets: Sequence[Sheet]) -> str:
    policy, points = sheet.experiment.policy, sheet.timed
    names = [
        name
        for name in sheet.contenders
        if all(name in row for _, row in points)
        and is_sound(cases := everywhere(sheets, name))
        and (determinism(cases) or not policy.deterministic)
    ]
    if len(points) < 2 or len(names) < 2:
        return ""
    logs = np.log([[paired[name] for name in names] for paired in (sheet.paired_us(row) for _, row in points)])
    losses = logs - logs.min(axis=1, keepdims=True)
    single = int(losses.mean(axis=0).argmin())
    among = " among those that are deterministic," * policy.deterministic
    lead, what = f"On {sheet.device},{among}", "variant" if sheet.experiment.compare == "variant" else "value"
    alone = f"{names[single]} alone loses {_loss(losses[:, single])} against the best choice for each point"
    if losses[:, single].max() <= math.log1p(max(policy.largest_loss, sheet.experiment.margin)):
        return f"{lead} one {what} is enough: {alone}."
    columns = {
        axis: np.array([p[axis] for p, _ in points]) for axis in sheet.varying if all(axis in p for p, _ in points)
    }
    rules = {axis: fit(column, losses) for axis, column in columns.items()}
    fitted = {
        axis: losses[np.arange(len(points)), rules[axis].choose(column)].mean() for axis, column in columns.items()
    }
    axis = min(fitted, key=lambda name: fitted[name], default="")
    if not axis or rules[axis].first == rules[axis].second or losses[:, single].mean() - fitted[axis] < 0.01:
        return f"{lead} one {what} is enough, as no rule on one axis gains 1% on it: {alone}."
    rule, column = rules[axis], columns[axis]
    test = f"<= {value_text(rule.value)}" if column.dtype.kind in "if" else f"== {value_text(rule.value)}"
    unseen = held_out(column, losses)
    doubt = " That is no better, so the rule needs more points." * bool(unseen.mean() >= losses[:, single].mean())
    return (
        f"{lead} use {names[rule.first]} if {axis} {test} else {names[rule.second]}. Here {alone}; the rule loses "
        f"{_loss(unseen)} on held-out points, which it was not fitted to.{doubt}"
    )


def _loss(logs: np.ndarray) -> str:
    return f"{percent(math.expm1(logs.mean()))} on average and {percent(math.expm1(logs.max()))} at worst"
