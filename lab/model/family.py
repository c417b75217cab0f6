"""A family: a way to make a problem's inputs, its reference answer, and the variants that solve it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Concatenate, TypeVar, overload

import numpy as np

from lab.errors import UsageError
from lab.model.space import Setting, Space, space_of
from lab.model.tolerances import DEFAULT_TOLERANCE

if TYPE_CHECKING:
    from lab.model.plan import Arguments
    from lab.model.steps import Step

Arrays = Mapping[str, Any]
Planner = Callable[Concatenate["Arguments", ...], Sequence["Step"]]
P = TypeVar("P", bound=Planner)

LAUNCH_AXES = {"block_dim": 256, "wave": 32}
"""The axes that every family has, with their defaults. `wave` is the wavefront size: 32 threads, or AMD's 64."""


@dataclass
class Batch:
    """What `make` returns to fill a large batch with copies of a few distinct states.

    Attributes:
        states: The inputs that vary over the batch, with the state as their first axis.
        index: The state of each item of the batch. An integer is the batch's size, and uses every state equally often.
        shared: The inputs that are the same for all items.
        answers: The expected outputs for each state, which replace those of the family's `reference`.
        sort: Keep items with the same state together, and do not shuffle them.
        notes: Remarks for the report.
    """

    states: Arrays
    index: np.ndarray | int
    _: KW_ONLY
    shared: Arrays = field(default_factory=dict)
    answers: Arrays = field(default_factory=dict)
    sort: bool = False
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Variant:
    """One way to solve a family's problem: a function that returns the steps of a plan."""

    name: str
    function: Planner
    deterministic: bool  # Whether it claims to give the same bits in every run.
    space: Space | None = None
    setting: Setting = field(default_factory=dict)  # The keywords for `function`. Empty means its defaults.

    def at(self, setting: Setting) -> "Variant":
        """Return the same variant with other parameters."""
        return replace(self, setting=setting)


def _no_inputs(rng: np.random.Generator) -> Arrays:
    raise UsageError("A family without `make` has no inputs of its own. Use its variants with `capture --swap`.")


@dataclass
class Family:
    """A problem and its variants. docs/families.md describes each argument."""

    name: str
    make: Callable[..., Arrays | Batch] = _no_inputs
    reference: Callable[..., Arrays] | None = None
    tolerance: float = DEFAULT_TOLERANCE
    _: KW_ONLY
    allowance: Callable[..., Arrays] | None = None
    outputs: Callable[..., Arrays] | None = None
    dtypes: Arrays = field(default_factory=dict)
    strategy: Any = None
    shapes: Mapping[str, str] | None = None
    admit: Callable[..., Arrays | None] | None = None
    floor: Callable[..., Any] | None = None
    unordered: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    replaces: str | Sequence[str] = ""
    _sweep: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _variants: dict[str, Variant] = field(default_factory=dict, init=False, repr=False)
    _baseline: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        is_for_swapping_only = self.make is _no_inputs and self.replaces
        if self.reference is None and self.outputs is None and not is_for_swapping_only:
            raise UsageError(f"Family '{self.name}' needs `reference`, or `outputs` if the baseline is its reference.")
        if not 0 <= self.tolerance < float("inf"):
            raise UsageError(f"The tolerance of family '{self.name}' must be finite and not negative.")

    @overload
    def variant(self, function: P, /) -> P: ...

    @overload
    def variant(
        self,
        /,
        *,
        name: str | None = None,
        baseline: bool = False,
        deterministic: bool = False,
        space: Mapping[str, Sequence[Any]] | None = None,
        where: Callable[..., Any] | None = None,
    ) -> Callable[[P], P]: ...

    def variant(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        baseline: bool = False,
        deterministic: bool = False,
        space: Mapping[str, Sequence[Any]] | None = None,
        where: Callable[..., Any] | None = None,
    ) -> Any:
        """Register a function that returns a plan. Use it as a decorator, with or without arguments.

        Args:
            name: The variant's name. The default is the function's.
            baseline: Compare the other variants with this one. The default is the first variant.
            deterministic: Claim that it gives the same bits in every run. The lab tests the claim.
            space: The values that `tune` and `check` try for each of the function's keyword parameters.
            where: A function of some of those parameters, which returns whether their combination is allowed.
        """

        def register(planner: P) -> P:
            label = name or planner.__name__
            if label in self._variants:
                raise UsageError(f"Family '{self.name}' already has a variant '{label}'. Give this one another name.")
            tunable = None if space is None and where is None else space_of(label, planner, space, where)
            self._variants[label] = Variant(label, planner, deterministic, tunable)
            if baseline:
                self._baseline = label
            return planner

        return register(function) if function else register


def variants_of(family: Family) -> dict[str, Variant]:
    """Return a family's variants by name, in the order in which they were registered."""
    return family._variants


def sweep_of(family: Family) -> dict[str, Any]:
    """Return the axis values at which a family runs when there is no experiment file. The dict may be changed."""
    return family._sweep


def baseline_of(family: Family) -> str:
    """Return the name of the variant that is marked as the baseline, or else of the first."""
    if not family._variants:
        raise UsageError(f"Family '{family.name}' has no variants. Decorate a function with @family.variant.")
    return family._baseline or next(iter(family._variants))


def axes_of(family: Family) -> dict[str, Any]:
    """Return a family's axes, which are the keyword parameters of `make`, with their defaults."""
    _rng, *parameters = inspect.signature(family.make).parameters.values()
    for parameter in parameters:
        if not isinstance(parameter.default, bool | int | float | str):
            raise UsageError(
                f"Axis '{parameter.name}' of family '{family.name}' needs a default in `make`: "
                "a number, a string or a bool."
            )
    return {parameter.name: parameter.default for parameter in parameters}


def call_by_name(function: Callable[..., Any], values: Arrays) -> Any:
    """Call a family's function with the values that its parameters name, or with all if it takes `**keywords`."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return function(**values)
    return function(**{name: value for name, value in values.items() if name in parameters})
