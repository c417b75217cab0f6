"""Turns the launches that a replacement stands for into the problem that it must solve."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from lab.capture.family import captured_allowances, expected_outputs
from lab.capture.snapshots import attribute_name, describe_launch, family_inputs
from lab.capture.task import kernel_stem
from lab.checking.unordered import UntracedProblem
from lab.checking.weak_checks import DerivedOutput
from lab.errors import UsageError, unknown
from lab.formats.launches import Field, Snapshot
from lab.model.dtypes import dtype_from_name
from lab.model.family import Family, call_by_name
from lab.model.problem import Problem, problem_from
from lab.model.program import View
from lab.warp_adapter.array_layout import array_arguments
from lab.warp_adapter.kernel_launch import KernelLaunch


def joined_launch(launches: Sequence[KernelLaunch]) -> KernelLaunch:
    """Return a stand-in for a chain of launches, with one struct argument for each, that is named after its kernel.

    It describes their memory, and cannot be run.
    """
    fields = []
    arrays = []
    for launch in launches:
        name = kernel_stem(launch.kernel.name)
        members = []
        size = 0
        for field, data in zip(launch.kernel.fields, launch.arguments, strict=True):
            members.append(msgspec.structs.replace(field, offset=size))
            size += len(data)
        fields.append(Field(name, size, fields=tuple(members)))
        arrays += [replace(array, path=f"{name}.{array.path}") for array in array_arguments(launch)]
    return replace(
        launches[0],
        kernel=msgspec.structs.replace(launches[0].kernel, fields=fields),
        arguments=[b"".join(launch.arguments) for launch in launches],
        arrays=arrays,
        views=(),
        variables={symbol: address for launch in launches for symbol, address in launch.variables.items()},
    )


def swap_inputs(launches: Sequence[KernelLaunch], fields: Sequence[Field], snapshot: Snapshot) -> dict[str, Any]:
    """Return what a replacement gets as `a`. `fields` and `snapshot` are those of the launch or of its whole chain."""
    described = [describe_launch(each.kernel, each.dim, array_arguments(each)) for each in launches]
    return family_inputs(fields, snapshot, described)


def unchecked_problem(family: Family, inputs: Mapping[str, Any]) -> Problem:
    """Return a problem with these inputs in which any outputs pass. It serves to ask whether a variant declines."""
    arrays = inputs["snapshot"].before
    anything = dict.fromkeys(arrays, np.inf)
    return problem_from(Family(family.name, reference=lambda: arrays, allowance=lambda: anything), dict(inputs))


def checked_problem(family: Family, inputs: Mapping[str, Any], is_traced: bool = True) -> Problem:
    """Return the problem whose expected outputs are in the snapshot among `inputs`, with the family's allowances.

    An array for which the family has an allowance is an output even if the original left it unchanged.
    So is one that forms an unordered list with an output. `is_traced` says whether the original's writes were seen.
    """
    snapshot: Snapshot = inputs["snapshot"]
    given = _given_allowances(family, inputs)
    outputs = snapshot.after = {name: snapshot.before[name] for name in given} | snapshot.after
    allowances = {name: _require_nan(outputs[name], allowance) for name, allowance in given.items()}
    unordered = {}
    for paths, axis in family.unordered.items():
        storages = (_storage_of(path, snapshot) for path in ((paths,) if isinstance(paths, str) else paths))
        names = tuple(name for name in storages if name in snapshot.before and snapshot.before[name].size)
        if outputs.keys() & names:
            for name in (name for name in names if name not in outputs):
                outputs[name] = snapshot.before[name]
                allowances[name] = np.zeros(outputs[name].shape)
            unordered[names] = axis

    allowances |= captured_allowances(snapshot, family.tolerance, unordered, names=outputs.keys() - allowances.keys())
    adapted = replace(family, reference=expected_outputs, allowance=lambda: allowances, unordered=unordered, floor=None)
    problem = problem_from(adapted, dict(inputs))
    problem.outputs.update({name: DerivedOutput(**vars(problem.outputs[name])) for name in given})
    return problem if is_traced else UntracedProblem(**vars(problem))


def _given_allowances(family: Family, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the family's allowances for those of the launch's arrays that it names, by storage."""
    if not family.allowance:
        return {}
    snapshot: Snapshot = inputs["snapshot"]
    after = snapshot.before | snapshot.after
    values = {name: _with_arrays(value, snapshot.before) for name, value in inputs.items()}
    values["original_outputs"] = {path: _with_arrays(view, after) for path, view in snapshot.views.items()}
    given = call_by_name(family.allowance, values)
    for path in given:
        _validate_named(path, family, inputs)
    by_storage = {_storage_of(path, snapshot): allowance for path, allowance in given.items()}
    return {name: allowance for name, allowance in by_storage.items() if name in snapshot.before}


def _validate_named(path: str, family: Family, inputs: Mapping[str, Any]) -> None:
    """Raise if an allowance is for no argument, since the default would silently apply in its place.

    It may be for a kernel that is missing from this chain.
    """
    snapshot: Snapshot = inputs["snapshot"]
    first = path.partition(".")[0]
    chain = () if isinstance(family.replaces, str) else family.replaces
    if path in snapshot.views or attribute_name(path) in snapshot.before:
        return
    if first in map(kernel_stem, chain) and first not in inputs["replaced_launches"]:
        return
    value: Any = inputs
    for key in (attribute_name(first), *path.split(".")[1:]):
        value = value.get(key, ...) if isinstance(value, Mapping) else ...
    if value is not None:  # A null array has no view.
        raise UsageError(f"`allowance` of family '{family.name}': {unknown('array', path, snapshot.views)}")


def _with_arrays(value: Any, storages: Mapping[str, np.ndarray]) -> Any:
    """Return an argument with each `View` in it turned into an array."""
    if isinstance(value, View):
        dtype = dtype_from_name(value.dtype)
        if 0 in value.shape:
            return np.empty(value.shape, dtype)
        return np.ndarray(value.shape, dtype, storages[value.storage], value.offset, value.strides)
    return {name: _with_arrays(each, storages) for name, each in value.items()} if type(value) is dict else value


def _storage_of(path: str, snapshot: Snapshot) -> str:
    """Return the name of the storage that an array argument covers. Arguments that are one array share a storage."""
    view = snapshot.views.get(path)
    is_whole = view and not view.offset and view.shape == snapshot.before[view.storage].shape
    return view.storage if view and is_whole else attribute_name(path)


def _require_nan(expected: np.ndarray, allowance: np.ndarray) -> np.ndarray:
    """Return allowances that require NaN wherever the original kernel left it, except in unchecked elements."""
    is_nan = np.isnan(expected)
    return np.where(is_nan & ~np.isinf(allowance), 0, allowance) if is_nan.any() else allowance
