"""Warp kernels, compiled for the host or for a GPU that need not be there."""

import contextlib
import copy
import functools
import itertools
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import warp as wp
from warp._src import context

from lab.errors import Fault, Unsupported
from lab.frontends.toolchain import toolkit
from lab.frontends.toolchain.binary import assemble
from lab.frontends.toolchain.sources import count_lines, included_files, python_lines, unit_name
from lab.model.buffers import Buffer
from lab.model.program import Binary, HostCode
from lab.support.cache import cached, digest, folder
from lab.support.watch import WATCH

_LOAD_NUMBERS = itertools.count(step=1024)
_COOPERATION = re.compile(r"\b(tile|untile|tile_\w+|block_dim)\s*\(|WP_TILE_|__syncthreads")


@functools.cache
def start() -> None:
    wp.config.log_level = wp.LOG_WARNING
    wp.config.kernel_cache_dir = wp.config.kernel_cache_dir or str(folder("warp"))
    with _native_messages():  # Without a driver it warns, which `list` and --device cuda say better.
        wp.init()
    load = context.Module.load

    def load_off_the_clock(*args: Any, **keywords: Any) -> Any:
        with WATCH.paused():
            return load(*args, **keywords)

    context.Module.load = load_off_the_clock  # A Call compiles its kernels when it first launches them.


@dataclass(frozen=True, eq=False)
class WarpKernel:
    """A kernel in a module of its own, so that its neighbours' errors, edits and compile time are not its own."""

    kernel: Any
    name: str
    cooperates: bool
    lines: dict[str, int]
    failures: dict[str, str] = field(default_factory=dict)


def isolate(kernel: Any, arguments: Sequence[Any]) -> WarpKernel:
    start()
    if kernel.is_generic:
        examples = [
            wp.empty((0,) * v.ndim, dtype=wp.dtype_from_numpy(v.dtype), device="cpu") if isinstance(v, Buffer) else v
            for v in arguments
        ]
        kernel = kernel._add_normalized_overload(kernel.infer_argument_types(examples))
    return _isolate(kernel)


@functools.cache
def _isolate(original: Any) -> WarpKernel:
    name = kernel_name(original)
    options = original.module.options | original.options
    if options["deterministic"] != wp.DeterministicMode.NOT_GUARANTEED:
        raise Unsupported(
            f"Kernel '{name}' uses a deterministic mode, which needs Warp's runtime. Launch it in a Call."
        )
    if options.get("cluster_dim", 1) != 1:
        raise Unsupported(f"Kernel '{name}' uses thread block clusters. Launch it in a Call.")
    kernel = copy.copy(original)
    kernel.module = context.Module(f"lab_{name}")
    kernel.module.options = original.module.options | {"enable_backward": False, "strip_hash": False}
    kernel.options = original.options | {"enable_backward": False}
    kernel.generic_parent, kernel.sig = None, ""
    kernel.module.cpu_exec_id = next(_LOAD_NUMBERS)  # Warp would unload another module of the same name.
    kernel.module.defer_reference_scan = True
    kernel.module.register_kernel(kernel)

    lines, texts = python_lines(kernel.func), [kernel.adj.source]
    for function in _called(kernel.adj, {}):
        lines |= python_lines(function.func)
        texts += [function.adj.source, function.native_snippet or ""]
    if build := options["extra_build_options"]:
        # Warp hashes the preamble but not what it includes, so name those files as dependencies.
        folders = [Path(path) for path in (*build.extra_cuda_include_dirs, *build.extra_cpu_include_dirs, "/")]
        headers = included_files(f"{build.extra_cuda_preamble}\n{build.extra_cpu_preamble}", folders)
        kernel.module.options["extra_build_options"] = build = copy.copy(build)
        build.extra_build_dependencies = [*build.extra_build_dependencies, *headers]
        lines |= {unit_name(path): count_lines(text) for path, text in headers.items()}
        texts += [build.extra_cpu_preamble, *headers.values()]
    return WarpKernel(kernel, name, any(_COOPERATION.search(text) for text in texts), lines)


def kernel_name(kernel: Any) -> str:
    """The function's name, or for the common closure called `kernel`, that of the factory around it."""
    parts = [part for part in kernel.func.__qualname__.split(".") if part != "<locals>"]
    return (parts[-2] if parts[-1] == "kernel" and len(parts) > 1 else parts[-1]).strip("_") or "kernel"


def _called(adjoint: Any, found: dict[Any, None]) -> dict[Any, None]:
    for function in adjoint.get_references()[2]:
        if function not in found and not function.is_builtin() and function.func is not None:
            found[function] = None
            _called(function.adj, found)
    return found


@functools.cache
def for_host(own: WarpKernel, block_dim: int) -> HostCode:
    with _compiler_messages(own, "cpu"):
        loaded = own.kernel.module.load("cpu", block_dim)
    hooks = loaded.get_kernel_hooks(own.kernel)
    return HostCode(digest(loaded.module_hash, block_dim), hooks.forward, loaded)


@functools.cache
def for_gpu(own: WarpKernel, block_dim: int, arch: int) -> tuple[Binary, int]:
    """The binary, and the dynamic shared memory that its tiles need."""
    module = own.kernel.module

    def build() -> tuple[Binary, int]:
        with tempfile.TemporaryDirectory() as directory, _compiler_messages(own, "gpu"):
            module.options["block_dim"] = block_dim
            module.mark_modified()
            (path,) = wp.compile_aot_module(module, arch=arch, module_dir=Path(directory, "out"), use_ptx=True)
            ptx, meta = path.read_text(), json.loads(next(path.parent.glob("*.meta")).read_text())
        ((label, shared_bytes),) = meta.items()
        options = () if module.options["fuse_fp"] else ("--fmad=false",)
        return assemble(own.name, label.removesuffix("_smem_bytes"), ptx, arch, options), shared_bytes

    key = digest(module.get_module_hash(block_dim), own.name, block_dim, arch, wp.config.version, toolkit.version())
    return cached("binaries", key, tuple[Binary, int], build)


@contextlib.contextmanager
def _native_messages() -> Iterator[IO[str]]:
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+") as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def _compiler_messages(own: WarpKernel, side: str) -> Iterator[None]:
    """Warp's native compilers print their errors and raise only a code. Put the errors into the exception."""
    if side in own.failures:
        raise Fault(own.failures[side])
    with _native_messages() as log:
        try:
            yield
        except Exception as error:
            log.seek(0)
            errors = " ".join(re.findall(r"error: .*", log.read())[:3]) or " ".join(str(error).split())
            own.failures[side] = f"Kernel '{own.name}' does not compile: {errors}"
            raise Fault(own.failures[side]) from error
