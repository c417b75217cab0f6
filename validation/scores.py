"""How near the predictions come: in time, in order, and in the ratios of rivals."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lab.predict.plans import RATIO_ERROR
from validation.studies import Published

APART = 1.2  # Rivals that differ by less are not asked to be in order.


@dataclass(frozen=True)
class Pair:
    """A measurement, and the model's `us` for it."""

    case: Published
    us: float


@dataclass
class Score:
    """`ratio_errors` are factors, for each two rivals. `in_order` and `reversed` are of those measured `APART`."""

    count: int
    median_error: float
    bias: float
    spearman: float
    best: float
    in_order: float
    apart: int
    reversed: int
    ratio_errors: np.ndarray


def _rival_ratios(pairs: Sequence[Pair]) -> Iterator[tuple[float, float]]:
    """Measured and predicted, the slower over the faster as measured."""
    for a, b in itertools.combinations(sorted(pairs, key=lambda pair: pair.case.us), 2):
        if (a.case.study, a.case.gpu, a.case.group) == (b.case.study, b.case.gpu, b.case.group):
            yield b.case.us / a.case.us, b.us / a.us


def score(pairs: Sequence[Pair]) -> Score:
    """Of one study on one card."""
    measured, predicted = np.array([(pair.case.us, pair.us) for pair in pairs]).T
    theirs, ours = np.array(list(_rival_ratios(pairs))).T
    apart = ours[theirs >= APART]
    return Score(
        len(pairs),
        float(np.median(np.abs(predicted / measured - 1))),
        float(np.median(predicted / measured)),
        float(np.corrcoef(measured.argsort().argsort(), predicted.argsort().argsort())[0, 1]),
        float(measured[predicted.argmin()] / measured.min()),
        float(np.mean(apart > 1)),
        len(apart),
        int(np.sum(apart < 1 / RATIO_ERROR)),
        np.maximum(ours / theirs, theirs / ours),
    )
