"""Samples variants in shuffled, interleaved rounds, so that whatever disturbs the machine disturbs them alike."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lab.measure.statistics import LEAST_ROUNDS, is_tight, speedup

_ROUNDS_BEFORE_STOPPING = 20
_MOST_ROUNDS = 400
_SHORTEST_US = 1e-3


@dataclass
class Rounds:
    """Each member's time in each round, and the clock meanwhile."""

    samples: dict[int, list[float]]
    clocks_mhz: list[int] = field(default_factory=list)
    throttled: int = 0


def sample(
    takers: Mapping[int, Callable[[], float]],
    baseline: int,
    margin: float,
    seconds: float,
    clock: Callable[[], tuple[int, bool] | None],
) -> Rounds:
    """Go on until every interval is tight or the time is up. Throttled rounds are dropped while there is time."""
    rounds, order = Rounds({member: [] for member in takers}), list(takers)
    end, count = time.monotonic() + seconds, 0
    while count < _MOST_ROUNDS and (count < LEAST_ROUNDS or time.monotonic() < end):
        random.shuffle(order)
        taken = {member: max(takers[member](), _SHORTEST_US) for member in order}
        if reading := clock():
            rounds.throttled += reading[1]
            if reading[1] and time.monotonic() < end:
                time.sleep(0.05)
                continue
            rounds.clocks_mhz.append(reading[0])
        for member, elapsed in taken.items():
            rounds.samples[member].append(float(f"{elapsed:.6g}"))
        count += 1
        if count >= _ROUNDS_BEFORE_STOPPING and count % 10 == 0:
            against = rounds.samples.get(baseline)
            if not against or all(is_tight(speedup(against, times), margin) for times in rounds.samples.values()):
                break
    return rounds
