"""Front ends turn a launch into compiled code and parameter bytes. Each module here that defines `FRONTEND` is one.

Such a module imports its heavy packages only when it is given a kernel.
"""

import functools
import importlib
import pkgutil
from typing import Any

from lab.errors import Fault
from lab.frontends.base import Frontend


@functools.cache
def _frontends() -> list[Frontend]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return [module.FRONTEND for module in modules if hasattr(module, "FRONTEND")]


def frontend_for(kernel: Any) -> Frontend:
    """The front end that takes this kernel."""
    for frontend in _frontends():
        if frontend.accepts(kernel):
            return frontend
    wanted = ", or ".join(frontend.takes for frontend in _frontends())
    raise Fault(f"Launch needs {wanted}, not {type(kernel).__name__}.")
