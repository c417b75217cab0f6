"""NVIDIA's compiler tools, from their wheels: NVRTC, ptxas and nvdisasm."""

import ctypes
import functools
import importlib.metadata
import subprocess
from collections.abc import Sequence
from pathlib import Path

from lab.errors import Fault, UsageError


@functools.cache
def _installed(distribution: str, pattern: str) -> Path:
    try:
        files = importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError as error:
        raise UsageError(f"Compiling GPU code needs the package {distribution}. Install the lab with pip.") from error
    return next(Path(file.locate()) for file in files if file.match(pattern))


@functools.cache
def version() -> str:
    return importlib.metadata.version("nvidia-cuda-nvcc")


def headers() -> list[Path]:
    """Where cuda_fp16.h, cooperative_groups.h, cuda/std/ and cub/ are."""
    return [
        _installed("nvidia-cuda-runtime", "cuda_fp16.h").parent,
        _installed("nvidia-cuda-cccl", "cub/cub.cuh").parents[1],
    ]


def run(tool: str, *arguments: object) -> str:
    """Everything that `ptxas` or `nvdisasm` prints."""
    program = _installed({"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}[tool], f"bin/{tool}")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Fault(f"{tool} failed: {done.stderr.strip()}")
    return done.stdout + done.stderr


def supported_architectures() -> list[int]:
    count = ctypes.c_int()
    _nvrtc().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    architectures = (ctypes.c_int * count.value)()
    _nvrtc().nvrtcGetSupportedArchs(architectures)
    return list(architectures)


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    ctypes.CDLL(str(_installed("nvidia-cuda-nvrtc", "libnvrtc-builtins.so.*")))  # NVRTC opens it by name.
    return ctypes.CDLL(str(_installed("nvidia-cuda-nvrtc", "libnvrtc.so.*")))


def compile_cuda(source: str, filename: str, entry: str, options: Sequence[str]) -> tuple[str, str]:
    """The PTX of a CUDA C++ source, and the mangled name of `entry`, which may be a template instance."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, result)
        return result.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), filename.encode(), 0, None, None)
    try:
        nvrtc.nvrtcAddNameExpression(program, entry.encode())
        flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if nvrtc.nvrtcCompileProgram(program, len(options), flags):
            log = text("ProgramLog").strip()
            remedy = " Add its folder to `include`. NVRTC has no host headers: use <cuda/std/cstdint> and the like."
            raise Fault(f"NVRTC cannot compile '{entry}': {log}" + remedy * ("open source file" in log))
        symbol = ctypes.c_char_p()
        nvrtc.nvrtcGetLoweredName(program, entry.encode(), ctypes.byref(symbol))
        return text("PTX"), (symbol.value or b"").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
