"""Names a `@wp.kernel`, and tells its code from any other. `export` copies this file into its modules."""

import copy
import hashlib
import re
from typing import Any

import warp as wp
from warp._src import codegen, context

_OPTIONS_THAT_CHANGE_RESULTS = ("fast_math", "fuse_fp", "deterministic")
_COMMENT_OR_LINE_DIRECTIVE = re.compile(r"^\s*(?://|#line\b).*\n", re.MULTILINE)


def kernel_name(kernel: Any, is_backward: bool = False) -> str:
    """Return the name under which a kernel's forward or backward pass is reported.

    That is the function's name. For a closure that is just called `kernel`, it is the name of its factory.
    """
    *outer, name = [part for part in kernel.func.__qualname__.split(".") if part != "<locals>"]
    if name == "kernel" and outer:
        name = outer[-1]
    return (name.strip("_") or "kernel") + ("_backward" if is_backward else "")


def copy_into_own_module(original: Any, has_backward: bool) -> Any:
    """Return a copy of a kernel that is not generic, in a module that holds nothing else."""
    kernel = copy.copy(original)
    kernel.options = original.options | {"enable_backward": has_backward}
    kernel.generic_parent = None
    kernel.sig = ""
    kernel.module = context.Module(f"lab_{kernel_name(original)}")
    kernel.module.options = original.module.options | {"enable_backward": has_backward, "strip_hash": False}
    kernel.module.defer_reference_scan = True
    kernel.module.register_kernel(kernel)
    return kernel


def kernel_fingerprint(original: Any, block_dim: int) -> str:
    """Return a hash of the C++ that Warp generates for a kernel's forward pass, and of the options that compile it.

    It is empty if that C++ includes a header of the user's, whose contents it would miss.
    Warp's own hash would not do: it rounds constants to 32 bits, and misses a function that `wp.tile_map` gets.
    """
    with codegen._codegen_lock:
        kernel = copy_into_own_module(original, has_backward=False)
        options = kernel.module.resolve_options(wp.config, block_dim) | {"output_arch": None}
        functions = list(context.ModuleBuilder(kernel.module, options).functions)
        pieces = [options["extra_cuda_preamble"], *map(_forward_code, [*functions, kernel])]
    code = _COMMENT_OR_LINE_DIRECTIVE.sub("", "\n".join(pieces))
    if re.search(r"#\s*include", code):
        return ""
    # A function's name in C++ ends with a number, which counts the functions of that name in the whole program.
    names = {function.native_func: f"function#{number}" for number, function in enumerate(functions)}
    code = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), code)
    settings = [str((options | kernel.options)[name]) for name in _OPTIONS_THAT_CHANGE_RESULTS]
    return hashlib.sha256(repr((code, settings)).encode()).hexdigest()[:20]


def _forward_code(function: Any) -> str:
    """Return the parameters and the body of a kernel or a function that Warp has built."""
    parameters = ", ".join(f"{parameter.ctype()} {parameter.label}" for parameter in function.adj.args)
    snippet = getattr(function, "native_snippet", None)  # A kernel has no such attribute.
    return f"({parameters})\n{snippet or codegen.codegen_func_forward(function.adj, 'function', 'cuda')}"
