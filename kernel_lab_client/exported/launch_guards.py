"""Describes the launches of Warp's kernels that a plan was verified to replace, and compares a launch with them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from kernel_lab_client.exported.guards import BufferGuard, describe_difference
from kernel_lab_client.exported.plans import Plan

# Warp's `array_t` has the address, that of the gradient, four lengths, four strides and the number of axes.
_ARRAY_STRUCT = struct.Struct("<Q8x4i4iH")
_FLOAT_FORMATS = {"<f2": "e", "<f4": "f", "<f8": "d"}


@dataclass(frozen=True)
class ArrayGuard:
    """An array among the arguments of a launch."""

    name: str  # In a chain it starts with the kernel's name, and in a struct with the struct's.
    at: tuple[int, int]  # The number of its argument, and its offset in the bytes of that.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    buffer: str = ""  # It is empty for a null array.
    offset: int = 0  # From the start of the buffer.


@dataclass(frozen=True)
class ScalarGuard:
    """A number, a vector or a matrix among the arguments of a launch."""

    name: str
    at: tuple[int, int]
    dtype: str
    value: bytes
    may_vary: bool = False  # The plan passes on whatever value it has.


@dataclass(frozen=True)
class LaunchGuard:
    """One launch of an original kernel. Its fingerprint also covers the types of its arguments."""

    kernel: str
    fingerprint: str
    dim: tuple[int, ...]
    block_dim: int
    max_blocks: int
    arrays: tuple[ArrayGuard, ...]
    scalars: tuple[ScalarGuard, ...]


@dataclass(frozen=True)
class ReplacementCase:
    """A plan, and the launch or the chain of launches that it was verified to stand for."""

    name: str
    warp_version: str
    launches: tuple[LaunchGuard, ...]
    buffers: tuple[BufferGuard, ...]
    plan: Plan


def array_at(arguments: Sequence[bytes], at: tuple[int, int]) -> tuple[int | None, tuple[int, ...], tuple[int, ...]]:
    """Return the address, shape and strides of an array among a launch's arguments. A null one has no address."""
    address, *numbers, ndim = _ARRAY_STRUCT.unpack_from(arguments[at[0]], at[1])
    shape, strides = tuple(numbers[:ndim]), tuple(numbers[4 : 4 + ndim])
    return address if ndim and (address or 0 in shape) else None, shape, strides


def scalar_value(arguments: Sequence[bytes], scalar: ScalarGuard) -> bytes:
    """Return the bytes that a scalar has among a launch's arguments."""
    argument, offset = scalar.at
    return arguments[argument][offset : offset + len(scalar.value)]


def arguments_difference(guard: LaunchGuard, arguments: Sequence[bytes]) -> str:
    """Return the first way in which the arguments of a launch differ from those that were verified."""
    for array in guard.arrays:
        address, shape, strides = array_at(arguments, array.at)
        if (address is None) == bool(array.buffer):
            kinds = ("null", "an array") if address is None else ("an array", "null")
            return describe_difference(f"'{array.name}'", *kinds)
        if shape != array.shape:
            return describe_difference(f"the shape of '{array.name}'", shape, array.shape)
        if strides != array.strides:
            return describe_difference(f"the tuple of strides of '{array.name}'", strides, array.strides)
    for scalar in guard.scalars:
        if not scalar.may_vary and (value := scalar_value(arguments, scalar)) != scalar.value:
            found, verified = (_format_scalar(data, scalar.dtype) for data in (value, scalar.value))
            return f"'{scalar.name}' is {found}, and was {verified} when it was verified"
    return ""


def _format_scalar(data: bytes, dtype: str) -> str:
    if dtype in _FLOAT_FORMATS:
        return ", ".join(f"{number:.9g}" for (number,) in struct.iter_unpack(_FLOAT_FORMATS[dtype], data))
    if dtype[1] not in "iub":
        return f"0x{data.hex()}"
    size = int(dtype[2:])
    items = (data[start : start + size] for start in range(0, len(data), size))
    return ", ".join(str(int.from_bytes(item, "little", signed=dtype[1] == "i")) for item in items)


def buffer_addresses(case: ReplacementCase, arguments: Sequence[Sequence[bytes]]) -> tuple[dict[str, int], str]:
    """Return where each buffer starts, given the arguments of each launch, and any difference in their aliasing."""
    addresses: dict[str, int] = {}
    for guard, own_arguments in zip(case.launches, arguments, strict=True):
        for array in guard.arrays:
            address, _, _ = array_at(own_arguments, array.at)
            if (
                address is not None
                and addresses.setdefault(array.buffer, address - array.offset) != address - array.offset
            ):
                first = next(each for launch in case.launches for each in launch.arrays if each.buffer == array.buffer)
                return addresses, f"'{array.name}' does not share memory with '{first.name}' as when it was verified"
    return addresses, ""
