"""Predictions set against each other, and against measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

from lab.analysis.searches import searched_in
from lab.analysis.sheet import Sheet, everywhere, sheets_of
from lab.model.results import Case, Results, Speedup
from lab.predict.plans import judged


def settle(results: Results) -> None:
    """Take predictions and wins from contenders that are wrong anywhere, and give the others their speedups."""
    for experiment in results.experiments.values():
        sheets = sheets_of(results, experiment)
        for sheet in (sheet for sheet in sheets if sheet.kind.predicts):
            for name in sheet.contenders:
                if fault := next((case for case in everywhere(sheets, name) if case.is_faulty), None):
                    for case in sheet.of(name):
                        _withhold(case, fault)
            for _, row in sheet.grid:
                for case in row.values():
                    _rate(case, row.get(sheet.baseline))
    searches = searched_in(results)
    for searched in (each for each in searches if each.best is None):
        searched.search.winner = None  # An earlier command's, which a later one found wrong.
    for searched in (each for each in searches if each.kind.predicts):
        for key in searched.trials.keys() & searched.faults.keys():
            _withhold(searched.trials[key], searched.faults[key])
        for case in searched.trials.values():
            _rate(case, searched.default)


def _withhold(case: Case, fault: Case) -> None:
    if case.prediction:
        case.prediction = None
        case.remark(f"No prediction, since another case is {fault.status} on {fault.device}.")


def _rate(case: Case, baseline: Case | None) -> None:
    case.predicted_speedup = case.predicted_verdict = None
    if case.prediction and case is baseline:
        case.predicted_speedup, case.predicted_verdict = Speedup(1.0, 1.0, 1.0), "baseline"
    elif case.prediction and baseline and baseline.prediction:
        times = baseline.prediction.us, case.prediction.us
        case.predicted_speedup, case.predicted_verdict = judged(*times, is_same_plan=case.plan == baseline.plan)


@dataclass
class Miss:
    """One case, `predicted` for one GPU and `measured` on one."""

    place: str
    name: str
    predicted: Case
    measured: Case

    @property
    def error(self) -> float:
        """As a share of the measured time."""
        return (self.predicted.time_us or 0) / (self.measured.time_us or 1) - 1


def misses(predicting: Sheet, measuring: Sheet) -> Sequence[Miss]:
    """Every case that both have a time for."""
    measured = {repr(sorted(point.items())): row for point, row in measuring.timed}
    return [
        Miss(predicting.label(point), name, case, twins[name])
        for point, row in predicting.timed
        for twins in [measured.get(repr(sorted(point.items())), {})]
        for name, case in row.items()
        if name in twins
    ]
