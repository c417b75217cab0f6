"""Numbers and points as the report writes them."""

import math
from collections import Counter
from collections.abc import Iterable

from lab.model.results import Case, Speedup

TONES = dict.fromkeys(("ok", "faster", "met", "replace the baseline"), "good")
TONES |= dict.fromkeys(("wrong", "failed", "slower", "missed"), "bad")


def number(value: float | None) -> str:
    """Whole numbers in full, and others to three figures."""
    if value is None:
        return ""
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"


def times(ratio: float | None) -> str:
    return "" if ratio is None else "∞" if math.isinf(ratio) else f"{number(ratio)}×"


def span(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return " to ".join(dict.fromkeys(times(ratio) for ratio in ordered[:1] + ordered[-1:]))


def interval(speedup: Speedup | None) -> str:
    return f"{number(speedup.low)} to {number(speedup.high)}" if speedup and speedup.low != speedup.high else ""


def tally(cases: Iterable[Case]) -> str:
    counts = Counter(case.verdict for case in cases if case.verdict)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def percent(share: float) -> str:
    return f"{share:.1%}"


def yes_no(flag: bool | None) -> str:
    return {True: "yes", False: "no", None: ""}[flag]


def listed(names: Iterable[str], most: int = 8) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")
