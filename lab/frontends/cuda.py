"""CUDA C++ kernels: compiling them, and packing their arguments as the entry declares them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import Fault
from lab.formats.ptx import parse
from lab.frontends.toolchain import toolkit
from lab.frontends.toolchain.binary import assemble, find_entry, inspect_cubin
from lab.frontends.toolchain.sources import count_lines, included_files, unit_name
from lab.model.buffers import Buffer
from lab.model.program import Binary, Parameter
from lab.model.steps import CudaKernel
from lab.support.cache import cached, digest

_PTXAS_OPTIONS = ("--maxrregcount", "-maxrregcount", "--fmad", "-fmad")


def compile_kernel(kernel: CudaKernel, folder: Path, arch: int) -> tuple[Binary, dict[str, int]]:
    """The binary, and the lines of each source file that went into it."""
    is_file = isinstance(kernel.source, Path) or kernel.source.lower().endswith((".cu", ".ptx", ".cubin"))
    path = folder / kernel.source if is_file else folder / f"{kernel.name}.cu"
    if is_file and not path.is_file():
        raise Fault(f"The source of kernel '{kernel.name}' is missing: {path}")
    if path.suffix.lower() == ".cubin":
        beside = path.with_suffix(".ptx")
        ptx = beside.read_text() if beside.is_file() else None
        key = digest(path.read_bytes(), ptx, kernel.name)
        return cached("binaries", key, Binary, lambda: inspect_cubin(kernel.name, path, ptx)), {}

    text = path.read_text(encoding="utf-8-sig") if is_file else str(kernel.source)
    folders = [path.parent, *(folder / directory for directory in kernel.include)]
    flagged = [Path(option.partition("=")[2] or option[2:]) for option in kernel.options if option.startswith("-I")]
    headers = included_files(text, folders + flagged)

    def build() -> Binary:
        if path.suffix.lower() == ".ptx":
            entries = [name for name, function in parse(text).functions.items() if function.is_entry]
            return assemble(kernel.name, find_entry(kernel.name, entries), text, arch)
        paths = [f"-I{directory}" for directory in (*folders, *toolkit.headers())]
        options = [f"--gpu-architecture=compute_{arch}", *paths, *kernel.options]
        ptx, symbol = toolkit.compile_cuda(text, path.name, kernel.name, options)
        return assemble(
            kernel.name, symbol, ptx, arch, tuple(o for o in kernel.options if o.startswith(_PTXAS_OPTIONS))
        )

    key = digest(text, list(headers.values()), kernel.name, tuple(kernel.options), arch, toolkit.version())
    lines = {unit_name(file): count_lines(source) for file, source in ({path: text} | headers).items()}
    return cached("binaries", key, Binary, build), lines


def pack_arguments(binary: Binary, arguments: Sequence[Any]) -> list[Parameter]:
    """Buffers become pointers. Python numbers take the declared width; NumPy scalars and records go as they are."""
    name = binary.figures.name
    if len(arguments) != len(binary.parameters):
        raise Fault(f"Kernel '{name}' takes {len(binary.parameters)} arguments, but got {len(arguments)}.")
    floats = _float_parameters(binary)
    parameters = []
    for position, (value, size) in enumerate(zip(arguments, binary.parameters, strict=True)):
        if isinstance(value, Buffer):
            parameters.append(Parameter(bytes(8), pointers=((0, value.storage.name, value.offset),)))
        elif value is None:
            parameters.append(Parameter(bytes(8)))
        elif isinstance(value, np.generic | np.ndarray):
            parameters.append(Parameter(value.tobytes()))
        elif isinstance(value, float) and floats and not floats[position]:
            raise Fault(f"Argument {position + 1} of kernel '{name}' is not a float, but got {value}.")
        elif isinstance(value, float) or (isinstance(value, int) and floats and floats[position]):
            parameters.append(Parameter(np.array(value, f"f{size}").tobytes()))
        elif isinstance(value, int) and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            parameters.append(Parameter(value.to_bytes(size, "little", signed=value < 0)))
        else:
            raise Fault(f"Argument {position + 1} of kernel '{name}' has {size} bytes, and cannot hold {value!r}.")
    return parameters


def _float_parameters(binary: Binary) -> list[bool] | None:
    """Which parameters are floats, if the PTX says: for sm_100 and later it declares them as untyped bits."""
    header = re.search(rf"\.entry\s+{re.escape(binary.symbol)}\s*\((.*?)\)", binary.ptx or "", re.DOTALL)
    if header is None or binary.figures.arch >= 100:
        return None
    return [bool(re.search(r"\.f(32|64)\b", declaration)) for declaration in header[1].split(",")]
