"""Equivalence under Hypothesis: one variant against its family's answer, on drawn inputs, shrunk if it fails."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable

from lab.build.lower import build
from lab.errors import Unsupported, UsageError, explain
from lab.measure.check import check
from lab.model.experiment import Point
from lab.model.family import Arrays, Batch, Family, axes_of, variants_of
from lab.model.problem import make_inputs, problem_from
from lab.model.results import Status
from lab.runner import supply
from lab.support.workers import Retire

Example = tuple[Point, Arrays | Batch]
_SHRINK_ATTEMPTS = 300


@dataclass
class Finding:
    """`example` is the smallest that failed: the axes that were drawn, if any, and the inputs."""

    status: Status = "ok"
    reason: str = ""
    examples: int = 0
    example: Example | None = None
    taints: bool = False


class _Counterexample(Exception):
    pass


def examples_of(family: Family, fixed: Point) -> st.SearchStrategy[Example]:
    """The family's own strategy, or else a seed and each integer axis from 1 to its default."""
    axes = axes_of(family)
    if family.strategy is not None and not axes.keys() & fixed.keys():
        strategy = family.strategy if isinstance(family.strategy, st.SearchStrategy) else family.strategy()
        return strategy.map(lambda made: ({}, made))
    drawn = {
        axis: st.integers(1, value)
        if type(value) is int and value > 1 and axis not in fixed
        else st.just(fixed.get(axis, value))
        for axis, value in axes.items()
    }

    def made(axes: dict[str, Any], seed: int) -> Example:
        return axes | {"seed": axes.get("seed", seed)}, make_inputs(family, axes, seed)

    return st.builds(made, st.fixed_dictionaries(drawn), st.integers(0, 2**32 - 1))


def check_variant(
    family: Family,
    variant: str,
    device: str,
    examples: int,
    fixed: Point | None = None,
    arch: int = 90,
    around: Callable[[Example], Any] = lambda example: contextlib.nullcontext(),
) -> Finding:
    """Seeded, so that a failure comes back. `around` gives a context for each example."""
    finding, fixed, runner = Finding(), fixed or {}, supply.device_named(device, arch)
    block_dim, attempts, skips = int(fixed.get("block_dim", 0)) or None, 0, []

    def attempt(example: Example) -> tuple[Status, str]:
        problem = problem_from(family, example[1])
        try:
            with around(example):
                program = build(variants_of(family)[variant], problem, runner.target, block_dim)
                checked = check(runner.load(program), supply.answered(family, problem, variant, device, arch))
        except Unsupported as error:
            return "skipped", str(error)
        except (UsageError, Retire):
            raise
        except (Exception, SystemExit) as error:
            finding.taints = runner.target.kind == "cuda"
            return "failed", explain(error)
        finally:
            runner.release()
        finding.taints |= checked.overran
        return "wrong" if checked.complaint else "ok", checked.complaint

    phases = Phase.generate, Phase.shrink

    @settings(
        max_examples=examples, derandomize=True, deadline=None, phases=phases, suppress_health_check=list(HealthCheck)
    )
    @given(examples_of(family, fixed))
    def holds(example: Example) -> None:
        nonlocal attempts
        attempts += finding.example is not None
        if attempts > _SHRINK_ATTEMPTS or (finding.taints and runner.target.kind == "cuda"):
            return
        status, reason = attempt(example)
        if status == "skipped":
            skips.append(reason)
        elif status != "ok":
            finding.status, finding.reason, finding.example = status, reason, example
            raise _Counterexample
        elif finding.example is None:
            finding.examples += 1

    try:
        with contextlib.suppress(_Counterexample, Flaky):
            holds()
    except Unsatisfiable as error:
        raise UsageError(f"The strategy of family '{family.name}' gives no examples.") from error
    if finding.status == "ok" and skips:
        finding.status = "ok" if finding.examples else "skipped"
        finding.reason = f"{len(skips)} more were skipped: " * bool(finding.examples) + skips[0]
    return finding
