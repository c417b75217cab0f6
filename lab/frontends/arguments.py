"""Arguments as the bytes that a C++ kernel's entry declares."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lab.errors import Fault
from lab.model.buffers import Buffer
from lab.model.program import Binary, Parameter


def pointer_to(buffer: Buffer | None) -> Parameter:
    """A buffer's address, or a null pointer."""
    return Parameter(bytes(8), pointers=() if buffer is None else ((0, buffer.storage.name, buffer.offset),))


def pack_arguments(binary: Binary, arguments: Sequence[Any]) -> list[Parameter]:
    """Buffers become pointers. Python numbers take the declared width; NumPy scalars and records go as they are."""
    name = binary.figures.name
    if len(arguments) != len(binary.parameters):
        raise Fault(f"Kernel '{name}' takes {len(binary.parameters)} arguments, but got {len(arguments)}.")
    floats = _float_parameters(binary)
    parameters = []
    for position, (value, size) in enumerate(zip(arguments, binary.parameters, strict=True)):
        where = f"Argument {position + 1} of kernel '{name}'"
        if isinstance(value, Buffer) or value is None:
            parameters.append(pointer_to(value))
        elif isinstance(value, np.generic | np.ndarray):
            parameters.append(_record(where, np.asarray(value), size))
        elif isinstance(value, float) and floats and not floats[position]:
            raise Fault(f"{where} is not a float, but got {value}.")
        elif isinstance(value, float) or (isinstance(value, int) and floats and floats[position]):
            parameters.append(Parameter(np.array(value, f"f{size}").tobytes()))
        elif isinstance(value, int) and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            parameters.append(Parameter(value.to_bytes(size, "little", signed=value < 0)))
        else:
            raise Fault(f"{where} has {size} bytes, and cannot hold {value!r}.")
    return parameters


def _record(where: str, value: np.ndarray, size: int) -> Parameter:
    """A struct's fields of the type `object` are pointers. Its padding is zeros, so that equal structs hash alike."""
    if value.dtype.names is None:
        return Parameter(value.tobytes())
    if value.nbytes != size:
        raise Fault(
            f"{where} has {size} bytes, but the struct has {value.nbytes}. Give it the same fields, and align=True."
        )
    data, pointers = bytearray(size), []
    for offset, field in _fields(value.reshape(-1), 0):
        if field.dtype != object:
            data[offset : offset + field.nbytes] = field.tobytes()
        elif isinstance(held := field.item(), Buffer):
            pointers.append((offset, held.storage.name, held.offset))
        elif held is not None:
            raise Fault(f"{where} has a pointer that is {held!r}. It must be a buffer or None.")
    return Parameter(bytes(data), pointers=tuple(pointers))


def _fields(values: np.ndarray, start: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each number or pointer in an array of structs, with its offset."""
    for n in range(len(values)):
        one, offset = values[n : n + 1], start + n * values.itemsize
        if values.dtype.fields is None:
            yield offset, one
        for name, (_, within, *_) in (values.dtype.fields or {}).items():
            yield from _fields(one[name].reshape(-1), offset + within)


def buffers_in(value: Any) -> Iterator[Buffer]:
    """The buffers that an argument points to."""
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, dict):
        for member in value.values():
            yield from buffers_in(member)
    elif isinstance(value, np.void | np.ndarray) and value.dtype.hasobject:
        for _, field in _fields(np.asarray(value).reshape(-1), 0):
            yield from buffers_in(field.item())


def _float_parameters(binary: Binary) -> list[bool] | None:
    """Which parameters are floats, if that is known. PTX for sm_100 and later declares them as untyped bits."""
    if binary.types:
        return [declared in ("float32", "float64") for declared in binary.types]
    header = re.search(rf"\.entry\s+{re.escape(binary.symbol)}\s*\((.*?)\)", binary.ptx or "", re.DOTALL)
    if header is None or binary.figures.arch >= 100:
        return None
    return [bool(re.search(r"\.f(32|64)\b", declaration)) for declaration in header[1].split(",")]


def mismatches(binary: Binary, arguments: Sequence[Any]) -> list[str]:
    """Numbers that the kernel reads as another type. That can be meant, so it is said only if the case goes wrong."""
    found = []
    for position, (value, declared) in enumerate(zip(arguments, binary.types, strict=False), 1):
        wanted = declared.removesuffix("*")
        if wanted and isinstance(value, Buffer | np.generic) and value.dtype.name.lstrip("u") != wanted.lstrip("u"):
            given = f"the {value.dtype} buffer '{value.storage.name}'" if isinstance(value, Buffer) else repr(value)
            takes = f"a pointer to {wanted}" if wanted != declared else wanted
            found.append(f"Argument {position} of kernel '{binary.figures.name}' is {takes}, but got {given}.")
    return found
