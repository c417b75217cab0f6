"""Tests one variant on inputs that Hypothesis generates, and shrinks an input on which it fails."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable

from lab.build.lower import build
from lab.checking.baseline_reference import is_own_reference, with_reference
from lab.checking.stale_output import OtherInputs
from lab.checking.verify import verify
from lab.devices import device_kind, open_device
from lab.devices.base import Device
from lab.errors import CaseError, Failure, UsageError, as_case_error
from lab.model.experiment import Point
from lab.model.family import Arrays, Batch, Family, axes_of, variants_of
from lab.model.grades import Grade
from lab.model.platform import Gpu
from lab.model.problem import make_inputs, problem_from
from lab.model.results import Status
from lab.model.space import Setting, Space, setting_text
from lab.runner.evaluate import validate_thread_count

Example = tuple[Point, Arrays | Batch, Setting]
"""The axis values, the inputs, and the setting of the variant's parameters. An empty setting means the defaults."""

AroundExample = Callable[[Example], contextlib.AbstractContextManager[Any]]
"""Returns a context manager that encloses the run of one example."""

_MAX_SHRINK_ATTEMPTS = 300
_MAX_SETTINGS = 500  # Hypothesis chooses among a sample of the variant's space of this size.


@dataclass
class PropertyOutcome:
    """The outcome of the property test of one variant."""

    status: Status = "ok"
    reason: str = ""
    warning: str = ""  # Why passing proves little, if it does.
    examples: int = 0  # The number of examples that passed before any failed.
    example: Example | None = None  # The smallest example that failed.
    own_reference: bool = False  # The variant gave the expected values itself, so its results are not checked.
    incomplete_check: bool = False  # The search for hazards was cut short in some example.
    was_built: bool = False  # The plan of some example could be built for the device.
    needs_new_process: bool = False  # An example may have corrupted this process's memory or its CUDA context.


class _Counterexample(Exception):
    """Tells Hypothesis that an example failed, so that it starts to shrink it."""


def check_variant(
    family: Family,
    variant: str,
    device: str,
    examples: int,
    fixed_axes: Point | None = None,
    gpu: Gpu | None = None,
    around: AroundExample = contextlib.nullcontext,
    max_threads: int | None = None,
) -> PropertyOutcome:
    """Test a variant on generated examples. They are the same on every run, so a failure can be reproduced.

    `max_threads` is for a variant that another device has passed, and that runs again only to find its hazards.
    Examples with a larger launch are then skipped, and skipping most examples is a warning and not a failure.
    """
    fixed_axes = fixed_axes or {}
    test = _PropertyTest(
        family,
        variant,
        open_device(device, gpu or Gpu()),
        is_on_gpu=device_kind(device).grade is Grade.MEASURED,
        block_dim=int(fixed_axes.get("block_dim", 0)) or None,
        around=around,
        max_threads=max_threads,
    )

    # Generated sizes rarely reach their limits, where some faults first appear. So the last example is the largest.
    ends_with_largest = examples > 1 and not _uses_own_strategy(family, fixed_axes)

    @settings(
        max_examples=examples - 1 if ends_with_largest else examples,
        derandomize=True,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )
    @given(_example_strategy(family, variants_of(family)[variant].space, fixed_axes))
    def is_right(example: Example) -> None:
        test.try_example(example)

    try:
        with contextlib.suppress(_Counterexample, Flaky):  # The test has recorded the failure.
            is_right()
            if ends_with_largest:
                defaults = {axis: fixed_axes.get(axis, default) for axis, default in axes_of(family).items()}
                test.try_example((*_make_example(family, defaults, seed=0), {}))
    except Unsatisfiable as error:
        raise UsageError(f"The strategy of family '{family.name}' gives no examples.") from error
    if test.outcome.status == "ok":
        test.conclude_without_failure()
    return test.outcome


@dataclass
class _PropertyTest:
    """Runs the examples of one variant, and collects their outcome."""

    family: Family
    variant: str
    device: Device
    is_on_gpu: bool
    block_dim: int | None
    around: AroundExample
    max_threads: int | None
    outcome: PropertyOutcome = field(default_factory=PropertyOutcome)
    shrink_attempts: int = 0
    skip_reasons: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # One for each example that passed. It is empty if it had none.
    incomplete_checks: list[str] = field(default_factory=list)  # The warning of each example whose check was cut short.

    def try_example(self, example: Example) -> None:
        """Run an example and record what happened. Raise `_Counterexample` if the variant is wrong or fails."""
        outcome = self.outcome
        if outcome.example:
            self.shrink_attempts += 1
        if self.shrink_attempts > _MAX_SHRINK_ATTEMPTS or (outcome.needs_new_process and self.is_on_gpu):
            return  # Every further example seems to pass, which ends the shrinking.
        status, reason = self._run(example)
        if status == "skipped":
            self.skip_reasons.append(reason)
        elif status != "ok":
            outcome.status = status
            outcome.reason = reason
            outcome.example = example
            raise _Counterexample
        elif outcome.example is None:
            outcome.examples += 1

    def _run(self, example: Example) -> tuple[Status, str]:
        """Build and verify the variant for one example. Return its status, and the reason if that is not "ok"."""
        _, inputs, setting = example
        variant = variants_of(self.family)[self.variant].at(setting)
        platform = self.device.platform
        builder = OtherInputs(
            self.family,
            self.device,
            build=lambda problem: build(variant, problem, platform, self.block_dim),
            add_reference=lambda problem: with_reference(self.family, problem, self.variant, self.device, platform.gpu),
        )
        try:
            with as_case_error():
                problem = problem_from(self.family, inputs)
                with self.around(example):
                    program = builder.build(problem)
                    validate_thread_count(program, self.max_threads, platform.kind)
                    self.outcome.was_built = True
                    self.outcome.own_reference |= is_own_reference(self.family, problem, self.variant)
                    problem = builder.add_reference(problem)
                    loaded = self.device.load(program)
                    verification = verify(loaded, problem, builder, simulated_gpu=platform.simulated_gpu)
        except CaseError as error:
            if setting and error.failure is Failure.OUT_OF_RESOURCES:  # Only the default setting has to fit.
                return "skipped", f"{setting_text(setting)} does not fit. {error.reason}"
            self.outcome.needs_new_process |= self.is_on_gpu and error.status == "failed"
            return error.status, error.reason
        finally:
            self.device.release()
        self.outcome.needs_new_process |= verification.overran
        if verification.mismatch:
            return "wrong", verification.mismatch
        self.warnings.append(verification.warning)
        if verification.incomplete_check:
            self.incomplete_checks.append(verification.warning)
        return "ok", ""

    def conclude_without_failure(self) -> None:
        """Decide the outcome when no example failed. It is a pass only if enough of them ran."""
        outcome = self.outcome
        skipped = len(self.skip_reasons)
        if not outcome.examples:
            outcome.status = "skipped"
            outcome.reason = self.skip_reasons[0]
            if self.max_threads:
                outcome.reason = outcome.warning = f"Hazards were not checked. {outcome.reason}"
        elif skipped > outcome.examples and self.max_threads:
            outcome.warning = f"Hazards were not checked in {skipped} other examples. {self.skip_reasons[0]}"
            outcome.reason = outcome.warning
        elif skipped > outcome.examples:
            outcome.status = "failed"
            outcome.reason = (
                f"{skipped} of {skipped + outcome.examples} examples were skipped, so passing proves little. Narrow "
                f"them with `where`, `strategy` or --set. The first was skipped because: {self.skip_reasons[0]}"
            )
        else:
            warnings = list(filter(None, self.warnings))
            if self.incomplete_checks:
                outcome.warning = f"In {len(self.incomplete_checks)} of the examples: {self.incomplete_checks[0]}"
            elif len(warnings) > len(self.warnings) / 2:  # A few tiny examples with a warning are to be expected.
                outcome.warning = warnings[-1]
            skip_remark = f"{skipped} more were skipped: {self.skip_reasons[0]}" if skipped else ""
            outcome.reason = f"{skip_remark} {outcome.warning}".strip()
        outcome.incomplete_check = bool(self.incomplete_checks)


def _example_strategy(family: Family, space: Space | None, fixed_axes: Point) -> st.SearchStrategy[Example]:
    """Return the strategy for a variant's examples. Hypothesis starts with the default setting, and shrinks to it."""
    inputs = _input_strategy(family, fixed_axes)
    if space is None:
        return inputs.map(lambda axes_and_inputs: (*axes_and_inputs, {}))
    others = [setting for setting in space.sample(_MAX_SETTINGS, random.Random(0)) if setting != space.default]
    return st.builds(
        lambda setting, axes_and_inputs: (*axes_and_inputs, setting), st.sampled_from([{}, *others]), inputs
    )


def _input_strategy(family: Family, fixed_axes: Point) -> st.SearchStrategy[tuple[Point, Arrays | Batch]]:
    """Return the strategy for axis values and the inputs at those values.

    This is the family's own strategy, unless it has none or one of its axes is fixed.
    Then `make` is called with a generated seed, and with each integer axis between 1 and its default.
    """
    defaults = axes_of(family)
    if family.strategy is not None and _uses_own_strategy(family, fixed_axes):
        strategy = family.strategy if isinstance(family.strategy, st.SearchStrategy) else family.strategy()
        return strategy.map(lambda inputs: ({}, inputs))

    def axis_strategy(axis: str) -> st.SearchStrategy[Any]:
        default = defaults[axis]
        if axis not in fixed_axes and type(default) is int and default > 1:
            return st.integers(1, default)
        return st.just(fixed_axes.get(axis, default))

    axes = st.fixed_dictionaries({axis: axis_strategy(axis) for axis in defaults})
    return st.builds(_make_example, st.just(family), axes, st.integers(0, 2**32 - 1))


def _uses_own_strategy(family: Family, fixed_axes: Point) -> bool:
    return family.strategy is not None and not axes_of(family).keys() & fixed_axes.keys()


def _make_example(family: Family, axes: dict[str, Any], seed: int) -> tuple[Point, Arrays | Batch]:
    """Return axis values with their seed, and the inputs that the family's `make` gives for them."""
    return axes | {"seed": axes.get("seed", seed)}, make_inputs(family, axes, seed)
