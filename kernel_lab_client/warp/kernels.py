"""Reads the properties of a `@wp.kernel`, and copies it into a module of its own, where it is compiled."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import linecache
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import warp as wp

from kernel_lab_client.kernel_code import (
    CompileError,
    GeneratedSource,
    GpuSource,
    HostSource,
    PythonFunction,
    WarpKernel,
)
from kernel_lab_client.warp.argument_fields import argument_fields, hidden_fields
from kernel_lab_client.warp.constants import compiled_in_constants
from kernel_lab_client.warp.identity import copy_into_own_module, kernel_name
from kernel_lab_client.warp.internals import codegen, context
from kernel_lab_client.warp.modules import ModuleBuild, attribute_set, redirect_native_stderr

# Warp identifies a loaded host module by its name and a counter, and would unload another module with the same pair.
# So each copy counts from a different start.
_FIRST_LOAD_IDS = itertools.count(step=1024)


def kernel_location(kernel: Any) -> str:
    """Return the `file:line` of the kernel's `def`."""
    # Warp's own `fun_def_lineno` is unset for a kernel that it loaded from its cache.
    return f"{Path(kernel.adj.filename).name}:{_first_line(kernel.adj) + kernel.adj.tree.body[0].lineno - 1}"


def _first_line(adjoint: Any) -> int:
    """Return the line at which a kernel's or a function's source starts, or 0 if it is not in a file.

    Warp does not keep that line in the overloads of a generic one.
    """
    code = getattr(inspect.unwrap(adjoint.func), "__code__", None)
    if adjoint.fun_lineno or not code:
        return adjoint.fun_lineno
    is_in_file = linecache.getline(adjoint.filename, code.co_firstlineno).strip() == adjoint.source_lines[0].strip()
    return code.co_firstlineno if is_in_file else 0


@contextlib.contextmanager
def _lines_for_overloads() -> Iterator[None]:
    """Make Warp generate `#line` directives for generic kernels and functions too."""
    original = codegen.Adjoint.get_line_directive

    def get_line_directive(adjoint: Any, *arguments: Any, **keywords: Any) -> str | None:
        adjoint.fun_lineno = _first_line(adjoint)
        return original(adjoint, *arguments, **keywords)

    with attribute_set(codegen.Adjoint, "get_line_directive", get_line_directive):
        yield


def tid_dimensions(kernel: Any) -> int:
    """Return how many indices `wp.tid()` gives in this kernel. Warp knows that once it has hashed the module."""
    return kernel.adj.kernel_dim


def required_runtime_feature(kernel: Any) -> str:
    """Return the name of a feature of the kernel that only Warp's own launcher supports, or "" if it uses none."""
    options = kernel.module.options | kernel.options
    return "thread block clusters" if options.get("cluster_dim", 1) != 1 else ""


def is_in_deterministic_mode(kernel: Any) -> bool:
    """Return whether Warp would replace the atomics of the kernel, if it has any."""
    return (kernel.module.options | kernel.options)["deterministic"] != wp.DeterministicMode.NOT_GUARANTEED


class IsolatedKernel:
    """A copy of a kernel that is not generic, in a module of its own. Warp must be initialised.

    Warp compiles whole modules. The copy is free of the errors, edits and compile time of the kernels beside it.
    """

    def __init__(self, original: Any, is_backward: bool) -> None:
        self.name = kernel_name(original)
        self.is_backward = is_backward  # This stands for the backward pass.
        self._failures: dict[str, CompileError] = {}  # By stage, so that a failed compilation is not repeated.
        self._metadata: dict[int, Any] = {}  # See `deterministic_metadata`.

        # In deterministic mode, Warp gives both passes the hidden parameters that either one needs.
        needs_both = (
            is_in_deterministic_mode(original) and (original.module.options | original.options)["enable_backward"]
        )
        kernel = self.kernel = copy_into_own_module(original, has_backward=is_backward or needs_both)
        kernel.module.cpu_exec_id = next(_FIRST_LOAD_IDS)

        build = (original.module.options | original.options)["extra_build_options"]
        folders = (*build.extra_cuda_include_dirs, *build.extra_cpu_include_dirs) if build else ()
        functions = [kernel, *_called_functions(kernel, [])]
        self.description = WarpKernel(
            name=kernel_name(original, is_backward),
            location=kernel_location(original),
            text=textwrap.dedent(original.adj.source),
            functions=tuple(map(_describe_function, functions)),
            constants=compiled_in_constants([function.func for function in functions]),
            is_backward=is_backward,
            unsupported_feature=required_runtime_feature(original),
            gpu_preamble=build.extra_cuda_preamble if build else "",
            host_preamble=build.extra_cpu_preamble if build else "",
            include_folders=tuple(str(Path(folder).absolute()) for folder in folders),
            statements=self._statements,
            for_gpu=self._for_gpu,
            for_host=self._for_host,
        )

    def deterministic_metadata(self, block_dim: int) -> Any:
        """Return what Warp's deterministic launcher needs to know of the kernel, or None if a plain launch will do."""
        if is_in_deterministic_mode(self.kernel) and block_dim not in self._metadata:
            self._generate(block_dim)
            metadata = self.kernel.adj.det_meta
            self._metadata[block_dim] = metadata if metadata and metadata.needs_deterministic else None
        return self._metadata.get(block_dim)

    def _generate(self, block_dim: int) -> Any:
        """Run Warp's code generator without a target, and return its `ModuleBuilder`."""
        module = self.kernel.module
        with self._compiling("codegen"):
            return context.ModuleBuilder(module, module.resolve_options(wp.config, block_dim) | {"output_arch": None})

    def _statements(self, block_dim: int) -> str:
        """Return the generated C++ without comments. Only Warp's code generator knows all that a kernel calls."""
        functions = self._generate(block_dim).functions
        lines = [function.native_snippet or "" for function in functions]
        for function in (self.kernel, *functions):
            lines += [line for line in function.adj.blocks[0].body_forward if not line.lstrip().startswith("//")]
        return "\n".join(lines)

    def _for_gpu(self, block_dim: int, arch: int) -> GpuSource:
        """Generate the C++ for a GPU, with the lines of the Python source."""
        metadata = self.deterministic_metadata(block_dim)
        with self._compiling("gpu"), _lines_for_overloads():
            build = ModuleBuild(self.kernel.module, block_dim, arch, "kernel.ptx", line_info=True)
        label, shared_bytes = list(build.code.shared_bytes.items())[-1 if self.is_backward else 0]
        return GpuSource(
            source=self._source(build, "gpu"),
            warp_folder=str(Path(wp.__file__).parent),
            symbol=label.removesuffix("_smem_bytes"),
            fuses_multiply_add=bool(build.options["fuse_fp"]),
            optimization_level=build.options["optimization_level"],
            shared_bytes=shared_bytes,
            fields=argument_fields(self.kernel, self.is_backward) + (hidden_fields(metadata) if metadata else ()),
            axes=tid_dimensions(self.kernel),
            grid_stride=self.kernel.grid_stride,
        )

    def _for_host(self, block_dim: int) -> HostSource:
        """Generate the C++ for this machine's processor."""
        host = wp.get_device("cpu")
        with self._compiling("host"):
            build = ModuleBuild.for_device(self.kernel.module, block_dim, host)

        def load(image: bytes) -> Callable[..., object]:
            with self._compiling("host"):
                hooks = build.load(image, host).get_kernel_hooks(self.kernel)
            return hooks.backward if self.is_backward else hooks.forward

        return HostSource(self._source(build, "host"), load)

    def _source(self, build: ModuleBuild, stage: str) -> GeneratedSource:
        return dataclasses.replace(build.source(), compile=self._compiling(stage)(build.compile))

    @contextlib.contextmanager
    def _compiling(self, stage: str) -> Iterator[None]:
        """Keep Warp quiet, and raise `CompileError` if this stage of compilation fails, or has failed before.

        Warp's native compilers print their errors to standard error, and Warp's exception holds only a code.
        """
        if stage in self._failures:
            raise self._failures[stage].with_traceback(None)
        with redirect_native_stderr() as log, attribute_set(wp.config, "log_level", wp.LOG_WARNING):
            try:
                yield
            except Exception as error:
                log.seek(0)
                errors = " ".join(re.findall(r"error: .*", log.read())[:3]) or " ".join(str(error).split())
                self._failures[stage] = CompileError(f"Kernel '{self.name}' does not compile: {errors}")
                raise self._failures[stage] from error


@functools.cache
def isolated_copy(original: Any, is_backward: bool, version: bytes = b"") -> IsolatedKernel:
    """Return the one copy of a kernel. `version` is a key of the cache, so that changed constants get a new copy."""
    return IsolatedKernel(original, is_backward)


def _called_functions(caller: Any, found: list[Any]) -> list[Any]:
    """Add the user's `@wp.func`s that a kernel or function reaches to `found`, and return that list."""
    statics = caller.adj.resolved_static_expressions.values()
    _constants, _types, functions = caller.adj.get_references()
    for function in [*functions, *(value for value in statics if isinstance(value, context.Function))]:
        if function not in found and not function.is_builtin() and function.func is not None:
            found.append(function)
            _called_functions(function, found)
    return found


def _describe_function(function: Any) -> PythonFunction:
    try:
        text = inspect.getsource(function.func)
    except (OSError, TypeError):
        text = ""
    snippet = getattr(function, "native_snippet", None) or ""  # A kernel has no such attribute.
    return PythonFunction(function.adj.filename, function.func.__qualname__, text, snippet)
