"""A problem, which is a family at one point of its axes: the inputs and the expected outputs, as plain data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lab.errors import InvalidReference, UsageError, describe_error, unknown
from lab.model.buffers import Data, Index, StoredPointers
from lab.model.dtypes import dtype_name, widen_bfloat16
from lab.model.family import Arrays, Batch, Family, axes_of, call_by_name
from lab.model.sizes import Sizes, extrapolate_sizes, total_bytes, validate_sizes
from lab.model.tolerances import default_allowance, tolerance_for, uses_half_precision_default
from lab.support.cache import digest


@dataclass(frozen=True, eq=False)
class Output:
    """The values that an output must hold, and how far it may be from them. See `lab.model.tolerances`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    tolerance: float
    expected: Data | None = None  # None until the baseline has run, if the family has no reference.
    allowance: np.ndarray | None = None  # The family's own, which broadcasts against `expected.array`.
    by_element: bool = False  # Without an `allowance`, hold small elements to a tighter one than large elements.

    def element_allowances(self) -> np.ndarray:
        """Return the allowance of each element of `expected.array`."""
        assert self.expected is not None
        allowance = self.allowance
        if allowance is None:
            allowance = default_allowance(self.expected.array, self.dtype, self.tolerance, self.by_element)
        return np.broadcast_to(allowance, self.expected.array.shape)

    def batch_allowances(self) -> np.ndarray:
        """Return the allowance of each element of the output, for the whole batch."""
        assert self.expected is not None
        return Data(self.element_allowances(), self.expected.index).expand()

    @property
    def key(self) -> str:
        """A hash of everything that decides whether the output passes."""
        expected = self.expected and self.expected.key
        return digest(self.shape, dtype_name(self.dtype), (self.tolerance, self.by_element), expected, self.allowance)


@dataclass(eq=False)
class Problem:
    """The inputs that every variant gets, and the outputs that it must produce."""

    outputs: dict[str, Output]
    inputs: dict[str, Data] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    items: int | None = None  # The size of the batch.
    floor_bytes: int = 0  # The memory traffic that any solution needs.
    notes: list[str] = field(default_factory=list)
    # Each group of outputs whose rows may come in any order, with the axis of those rows.
    unordered: list[tuple[tuple[str, ...], int]] = field(default_factory=list)

    @property
    def pointers(self) -> StoredPointers:
        """The pointers that lie in its inputs."""
        return next((value for value in self.scalars.values() if isinstance(value, StoredPointers)), StoredPointers())

    @property
    def baseline_is_reference(self) -> bool:
        """Whether some expected values are still missing, and must come from the baseline."""
        return any(output.expected is None for output in self.outputs.values())

    @property
    def key(self) -> str:
        """A hash of everything that decides whether the outputs pass."""
        return digest({name: output.key for name, output in self.outputs.items()}, *self.unordered)


def make_inputs(family: Family, axes: dict[str, Any], seed: int = 0) -> Arrays | Batch:
    """Call the family's `make` at a point, and return its result."""
    try:
        made = family.make(np.random.default_rng(seed), **axes)
    except UsageError:
        raise
    except Exception as error:
        point = ", ".join(f"{name}={value}" for name, value in axes.items())
        raise UsageError(f"Family '{family.name}' cannot make its inputs ({point}): {describe_error(error)}") from error
    if not isinstance(made, Batch | dict):
        raise UsageError(f"`make` of family '{family.name}' must return a dict of arrays, or a Batch.")
    return made


def problem_at(family: Family, axes: dict[str, Any], seed: int = 0) -> Problem:
    """Return a family's problem at a point. A size that cannot fit is refused before `make` allocates it."""
    validate_sizes(extrapolate_sizes(lambda small: _sizes_at(family, small), axes, axes_of(family)))
    return problem_from(family, make_inputs(family, axes, seed))


def problem_from(family: Family, made: Arrays | Batch) -> Problem:
    """Return the problem that has these inputs, and the family's expected outputs for them."""
    batch = made if isinstance(made, Batch) else Batch({}, 0, shared=made)
    index = _index_of(batch) if batch.states else None
    problem = Problem({}, items=index.size if index else None, notes=list(batch.notes))
    for name, value in batch.states.items():
        problem.inputs[name] = Data(_read_only(value), index)
    for name, value in batch.shared.items():
        if isinstance(value, np.ndarray | list):
            problem.inputs[name] = Data(_read_only(value))
        else:
            problem.scalars[name] = value
    try:
        _add_outputs(problem, family, batch, index)
    except UsageError:
        raise
    except Exception as error:
        raise InvalidReference(f"Family '{family.name}' cannot compute its answer: {describe_error(error)}") from error
    problem.unordered = _unordered_groups(problem, family)
    sizes = _sizes_of(problem)
    validate_sizes(sizes)
    if family.floor is None:
        problem.floor_bytes = total_bytes(sizes)
    return problem


def _read_only(value: Any) -> np.ndarray:
    array = np.ascontiguousarray(value).view()
    array.flags.writeable = False
    return array


def _index_of(batch: Batch) -> Index:
    """Validate a batch, and return the mapping from its items to its states."""
    lengths = {len(value) for value in batch.states.values()}
    if len(lengths) != 1:
        raise UsageError("Every array in a Batch's `states` must have the same first axis.")
    states = lengths.pop()
    if isinstance(batch.index, int | np.integer):
        if batch.index < 1:
            raise UsageError(f"A batch needs at least one item, not {batch.index}.")
        return Index(int(batch.index), states, batch.sort)
    given = np.asarray(batch.index, np.int32)
    if given.ndim != 1 or not given.size or given.min() < 0 or given.max() >= states:
        raise UsageError(f"A Batch's `index` must be a list of state numbers from 0 to {states - 1}.")
    return Index(given.size, states, given=given)


def _add_outputs(problem: Problem, family: Family, batch: Batch, index: Index | None) -> None:
    """Call the family's `reference` or `outputs`, its `allowance` and its `floor`, and add their results."""
    values = {**problem.scalars, **{name: data.array for name, data in problem.inputs.items()}}
    declare = family.reference or family.outputs
    assert declare is not None
    answers = {name: np.atleast_1d(value) for name, value in {**call_by_name(declare, values), **batch.answers}.items()}
    if not answers:
        raise UsageError(f"Family '{family.name}' names no outputs, so there is nothing to check.")
    allowances = call_by_name(family.allowance, answers | values) if family.allowance else {}
    for name, answer in answers.items():
        if index and len(answer) != index.states:
            raise UsageError(f"Output '{name}' of family '{family.name}' needs one entry per state.")
        dtype = _output_dtype(name, answer, problem, family)
        data = Data(np.ascontiguousarray(widen_bfloat16(answer)), index)
        expected = data if family.reference or name in batch.answers else None
        allowance = np.asarray(allowances[name], np.float64) if name in allowances else None
        _validate_reference(family.name, name, expected, allowance, answer.shape)
        is_half = uses_half_precision_default(family.tolerance, dtype)
        tolerance = tolerance_for(dtype) if is_half else float(family.tolerance)
        problem.outputs[name] = Output(data.shape, dtype, tolerance, expected, allowance, by_element=is_half)
    if family.floor:
        traffic = np.asarray(call_by_name(family.floor, values))
        problem.floor_bytes = int(traffic.mean() * index.size if index else traffic.sum())


def _output_dtype(name: str, answer: np.ndarray, problem: Problem, family: Family) -> np.dtype:
    """Return the type of an output's buffer. A reference that computes in float64 still describes a float32 output."""
    if name in problem.inputs:
        return problem.inputs[name].array.dtype
    if name in family.dtypes:
        return np.dtype(family.dtypes[name])
    return np.dtype(np.float32) if answer.dtype.kind == "f" else answer.dtype


def _validate_reference(
    family: str, name: str, expected: Data | None, allowance: np.ndarray | None, shape: tuple[int, ...]
) -> None:
    """Raise `InvalidReference` if the expected values hold an unintended NaN, or the allowance is invalid."""
    may_be_nan = np.broadcast_to(False if allowance is None else np.isinf(allowance) | (allowance == 0), shape)
    if expected and len(unintended := np.argwhere(np.isnan(expected.array) & ~may_be_nan)):
        raise InvalidReference(
            f"Family '{family}' expects NaN at {name}{unintended[0].tolist()}. Give such elements an infinite "
            "allowance, or 0 if they must be NaN."
        )
    if allowance is not None and np.any(~(allowance >= 0)):
        raise InvalidReference(f"The allowance of family '{family}' for '{name}' holds NaN, or is negative.")


def _unordered_groups(problem: Problem, family: Family) -> list[tuple[tuple[str, ...], int]]:
    """Validate the family's `unordered`, and return it as groups of output names, each with its axis."""
    groups = [((names,) if isinstance(names, str) else tuple(names), axis) for names, axis in family.unordered.items()]
    all_names = [name for names, _ in groups for name in names]
    for name in all_names:
        if name not in problem.outputs:
            raise UsageError(f"`unordered` of family '{family.name}': {unknown('output', name, problem.outputs)}")
        if all_names.count(name) > 1:
            raise UsageError(f"`unordered` of family '{family.name}' has '{name}' in two lists.")
    for names, axis in groups:
        shapes = [problem.outputs[name].shape for name in names]
        if len({shape[:axis] for shape in shapes}) != 1 or not 0 <= axis < min(map(len, shapes)):
            raise UsageError(f"The outputs {names} have the shapes {shapes}, so they are no list along axis {axis}.")
    return groups


def _sizes_of(problem: Problem) -> Sizes:
    sizes = {name: (data.shape, data.array.itemsize) for name, data in problem.inputs.items()}
    return sizes | {name: (output.shape, output.dtype.itemsize) for name, output in problem.outputs.items()}


def _sizes_at(family: Family, axes: dict[str, Any]) -> Sizes:
    """Return the sizes of the inputs and outputs at a point, or nothing if the family refuses the point."""
    try:
        return _sizes_of(problem_from(family, make_inputs(family, axes)))
    except UsageError:
        return {}


def input_shapes(family: Family, axes: dict[str, Any]) -> Sizes:
    """Return the sizes of the input arrays at a point, or nothing if `make` refuses the point."""
    try:
        made = make_inputs(family, axes)
    except UsageError:
        return {}
    arrays = made.shared if isinstance(made, Batch) else made
    shapes = {name: (v.shape, v.itemsize) for name, v in arrays.items() if isinstance(v, np.ndarray)}
    if isinstance(made, Batch) and made.states:
        size = _index_of(made).size
        shapes |= {name: ((size, *v.shape[1:]), v.itemsize) for name, v in made.states.items()}
    return shapes
