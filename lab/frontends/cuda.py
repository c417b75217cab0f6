"""CUDA C++ kernels: compiling them, and packing their arguments as the entry declares them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from lab.errors import Fault, Unsupported
from lab.formats.ptx import parse
from lab.frontends.base import Frontend, Lowered, block_of, dim_of
from lab.frontends.toolchain import toolkit
from lab.frontends.toolchain.binary import assemble, find_entry, inspect_cubin
from lab.frontends.toolchain.headers import headers_of, read_source
from lab.frontends.toolchain.lines import Place, lines_within, with_own_lines, with_users_lines
from lab.frontends.toolchain.signature import split_signature, with_signature
from lab.frontends.toolchain.sources import count_lines, unit_name
from lab.model.buffers import Buffer
from lab.model.plan import Plan
from lab.model.program import Binary, Parameter
from lab.model.steps import CudaKernel, Launch
from lab.support import witness
from lab.support.cache import cached, digest
from lab.support.witness import is_library

_PTXAS_OPTIONS = ("--maxrregcount", "-maxrregcount", "--fmad", "-fmad", "--Ofast-compile", "-Ofc")


def lower(step: Launch, plan: Plan) -> Lowered:
    """Compile the kernel, and work out its grid."""
    if plan.platform.on_host:
        raise Unsupported("CUDA C++ does not run on the host. Use --device ptx, or a GPU.")
    dim, block = dim_of(step), block_of(step, plan)
    if len(dim) > 3:
        raise Fault("A CUDA grid has at most three dimensions.")
    binary, lines = compile_kernel(step.kernel, plan.file, plan.platform.gpu.arch)
    x, y, z = (*dim, 1, 1)[:3]
    grid = (x if step.tiled else math.ceil(x / block), y, z)
    parameters = pack_arguments(binary, step.args)
    return Lowered(step.kernel.name, binary, grid, block, 0, parameters, lines, _mismatches(binary, step.args))


def compile_kernel(kernel: CudaKernel, home: Path, arch: int) -> tuple[Binary, dict[str, int]]:
    """The binary, and the lines of each source file that went into it. `home` is the file of the variant."""
    folder = home.parent
    is_file = isinstance(kernel.source, Path) or kernel.source.lower().endswith((".cu", ".ptx", ".cubin"))
    path = folder / kernel.source if is_file else folder / f"{kernel.name}.cu"
    if is_file and not path.is_file():
        raise Fault(f"The source of kernel '{kernel.name}' is missing: {path}")
    if path.suffix.lower() == ".cubin":
        witness.note(path)
        beside = path.with_suffix(".ptx")
        ptx = read_source(beside) if beside.is_file() else None
        key = digest(path.read_bytes(), ptx, kernel.name)
        return cached("binaries", key, Binary, lambda: inspect_cubin(kernel.name, path, ptx)), {}

    text = read_source(path) if is_file else str(kernel.source)
    folders = [path.parent, *(folder / directory for directory in kernel.include)]
    flagged = map(Path, _values(kernel.options, "-I", "--include-path"))
    forced = "".join(f'#include "{name}"\n' for name in _values(kernel.options, "-include", "--pre-include"))
    headers = headers_of(forced + text, [*folders, *flagged, Path.cwd()])
    held_at = lines_within(text, read_source(home)) if not is_file and home.is_file() else {}

    def locate(file: str, line: int) -> Place | None:
        if Path(file).name == path.name:
            return (home.name, held_at[line]) if line in held_at else (file, line)
        return (file, line) if Path(file).is_file() and not is_library(file) else None

    def build() -> Binary:
        if path.suffix.lower() == ".ptx":
            entries = [name for name, function in parse(text).functions.items() if function.is_entry]
            return assemble(kernel.name, find_entry(kernel.name, entries), with_own_lines(text, path.name), arch)
        paths = [f"-I{directory}" for directory in (*folders, *toolkit.headers())]
        options = [f"--gpu-architecture=compute_{arch}", "--generate-line-info", *paths, *kernel.options]
        ptx, symbol = toolkit.compile_cuda(with_signature(text, kernel.name), path.name, kernel.name, options)
        ptx, types = split_signature(with_users_lines(ptx, locate))
        for_ptxas = tuple(option for option in kernel.options if option.startswith(_PTXAS_OPTIONS))
        return msgspec.structs.replace(assemble(kernel.name, symbol, ptx, arch, for_ptxas), types=types)

    compilers = toolkit.version(), toolkit.nvrtc_version()
    key = digest(
        text,
        headers.key,
        kernel.name,
        tuple(kernel.options),
        arch,
        compilers,
        path.name,
        home.name if held_at else None,
        held_at,
    )
    lines = {unit_name(file): count_lines(source) for file, source in ({path: text} | headers.texts).items()}
    return cached("binaries", key if headers.complete else None, Binary, build), lines


def _values(options: Sequence[str], *flags: str) -> list[str]:
    """What follows each of these flags: at once, after `=` or a space, or as the next option."""
    values = []
    for option, following in zip(options, [*options[1:], ""], strict=False):
        for flag in flags:
            if option.startswith(flag):
                values.append(option.removeprefix(flag).lstrip("= ").strip('"') or following)
    return values


def _mismatches(binary: Binary, arguments: Sequence[Any]) -> list[str]:
    """Numbers that the kernel reads as another type. That can be meant, so it is said only if the case goes wrong."""
    found = []
    for position, (value, declared) in enumerate(zip(arguments, binary.types, strict=False), 1):
        wanted = declared.removesuffix("*")
        if wanted and isinstance(value, Buffer | np.generic) and value.dtype.name.lstrip("u") != wanted.lstrip("u"):
            given = f"the {value.dtype} buffer '{value.storage.name}'" if isinstance(value, Buffer) else repr(value)
            takes = f"a pointer to {wanted}" if wanted != declared else wanted
            found.append(f"Argument {position} of kernel '{binary.figures.name}' is {takes}, but got {given}.")
    return found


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
    """Which parameters are floats, if that is known. PTX for sm_100 and later declares them as untyped bits."""
    if binary.types:
        return [declared in ("float32", "float64") for declared in binary.types]
    header = re.search(rf"\.entry\s+{re.escape(binary.symbol)}\s*\((.*?)\)", binary.ptx or "", re.DOTALL)
    if header is None or binary.figures.arch >= 100:
        return None
    return [bool(re.search(r"\.f(32|64)\b", declaration)) for declaration in header[1].split(",")]


FRONTEND = Frontend("a CudaKernel", lambda kernel: isinstance(kernel, CudaKernel), lower)
