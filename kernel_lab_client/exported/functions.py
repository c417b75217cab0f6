"""Runs a plan as a plain function of arrays that have `__cuda_array_interface__`."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernel_lab_client.exported.driver import device_holding, primary_gpu
from kernel_lab_client.exported.guards import (
    BufferGuard,
    ConstantArrays,
    Mismatch,
    describe_difference,
    gpu_difference,
    narrow_cases,
    placement_difference,
)
from kernel_lab_client.exported.plans import Plan, load_plan

_constant_inputs = ConstantArrays()


@dataclass(frozen=True)
class ArrayParameter:
    """An array that a function takes. It is contiguous, and is the whole of one buffer of the plan."""

    typestr: str  # As in `__cuda_array_interface__`.
    shape: tuple[int, ...]
    buffer: BufferGuard


@dataclass(frozen=True)
class FunctionCase:
    """A plan, and the arguments with which it was verified."""

    arrays: dict[str, ArrayParameter]
    plan: Plan
    scalars: dict[str, Any] = field(default_factory=dict)  # The plan has their values built in.


def call_function(name: str, cases: Sequence[FunctionCase], arguments: Mapping[str, Any], stream: Any) -> None:
    """Queue the plan that was verified for these arguments. Raise `ValueError` if none was."""
    given = {key: value for key, value in arguments.items() if value is not None}
    array_names = {key for case in cases for key in case.arrays}
    interfaces = {key: _interface_of(key, given[key]) for key in given if key in array_names}
    try:
        _run_matching_case(cases, given, interfaces, _stream_handle(stream, interfaces))
    except Mismatch as mismatch:
        advice = f"`help({name})` lists what it takes. For anything else, export it again."
        raise ValueError(f"{name} cannot run: {mismatch}. {advice}") from None


def _run_matching_case(
    cases: Sequence[FunctionCase], given: Mapping[str, Any], interfaces: Mapping[str, Any], stream: int
) -> None:
    """Narrow the cases by the arguments, the GPU and the memory, and queue the first that is left."""
    cases = narrow_cases(cases, lambda case: _arrays_difference(case, interfaces))
    cases = narrow_cases(cases, lambda case: _scalars_difference(case, given))
    for key, value in cases[0].scalars.items():
        if key not in given and any(case.scalars.get(key) != value for case in cases):
            raise Mismatch(f"'{key}' is missing, and was verified with several values")
    devices = {device_holding(each["data"][0]) for each in interfaces.values() if 0 not in each["shape"]}
    if len(devices) > 1:
        raise Mismatch("the arrays are on different GPUs")
    gpu = primary_gpu(next(iter(devices), 0))
    cases = narrow_cases(cases, lambda case: gpu_difference(case.plan, gpu))

    def addresses_for(case: FunctionCase) -> dict[str, int]:
        return {array.buffer.name: interfaces[key]["data"][0] or 0 for key, array in case.arrays.items()}

    def memory_difference(case: FunctionCase) -> str:
        buffers = [array.buffer for array in case.arrays.values()]
        owners = {array.buffer.name: given[key] for key, array in case.arrays.items()}
        addresses = addresses_for(case)
        placement = placement_difference(buffers, addresses, gpu.arch)
        return placement or _constant_inputs.difference(buffers, addresses, owners.get, gpu, stream)

    _release_warps_launches()
    with gpu.current():
        case = narrow_cases(cases, memory_difference)[0]
        load_plan(case.plan, gpu, stream).enqueue(stream, addresses_for(case), {})


def _interface_of(name: str, array: Any) -> dict[str, Any]:
    if (interface := getattr(array, "__cuda_array_interface__", None)) is None:
        raise TypeError(f"'{name}' must be an array on the GPU, with __cuda_array_interface__, not {type(array)}.")
    return interface


def _stream_handle(stream: Any, interfaces: Mapping[str, Any]) -> int:
    """Return the handle of the caller's stream. Without one, it is the arrays' stream, or else the default stream."""
    if stream is not None:
        return stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream.__index__()
    handles = {interface.get("stream") for interface in interfaces.values()} - {None}
    if len(handles) > 1:
        raise ValueError("The arrays name different streams. Make one stream wait for the others, and pass `stream`.")
    return next(iter(handles), 0)


def _arrays_difference(case: FunctionCase, interfaces: Mapping[str, Any]) -> str:
    """Return the first way in which the caller's arrays differ from those of a case."""
    for name, array in case.arrays.items():
        if (interface := interfaces.get(name)) is None:
            return f"'{name}' is missing"
        shape = tuple(interface["shape"])
        if shape != array.shape:
            return describe_difference(f"the shape of '{name}'", shape, array.shape)
        if interface["typestr"].replace("|", "<") != array.typestr.replace("|", "<"):
            return describe_difference(f"the type of '{name}'", interface["typestr"], array.typestr)
        if interface.get("mask") is not None or not _is_contiguous(interface):
            return f"'{name}' is not contiguous"
        if interface["data"][1] and not array.buffer.may_overlap:
            return f"'{name}' is read-only, and is an output"
    return ""


def _is_contiguous(interface: Mapping[str, Any]) -> bool:
    shape = interface["shape"]
    item_size = int(interface["typestr"][2:])
    strides = enumerate(interface.get("strides") or ())
    return 0 in shape or all(shape[axis] == 1 or at == item_size * math.prod(shape[axis + 1 :]) for axis, at in strides)


def _scalars_difference(case: FunctionCase, given: Mapping[str, Any]) -> str:
    """Return the first of the scalars that the caller has given whose value is not that of a case."""
    for name, verified in case.scalars.items():
        value = given.get(name, verified)
        if text := describe_difference(f"'{name}'", tuple(value) if isinstance(verified, tuple) else value, verified):
            return text
    return ""


def _release_warps_launches() -> None:
    """Have the launches queued that `replacing` is holding back, in this module or in another exported one."""
    runtime = getattr(sys.modules.get("warp._src.context"), "runtime", None)
    if runtime and hasattr(runtime.core, "release_held_launches"):
        runtime.core.release_held_launches()
