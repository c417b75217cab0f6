"""Finds out which NVTX ranges and Python functions of the captured program a launch comes from.

NVTX calls do nothing unless a profiler is attached, so this replaces those of the package `nvtx`, of CuPy and of torch.
"""

import contextlib
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from kernel_lab_client.records import CallSite

EXPORT_MARK = "_WRITTEN_BY_KERNEL_LAB"
"""A global of every module that `export` writes. Such a module's frames lie between the program's and a launch."""

# The frames of these modules are not the program's. Those of Warp lie between a program's call and a hook.
_WARP_MODULES = (
    f"warp._src.{name}" for name in ("context", "types", "utils", "function_dispatch", "texture", "deterministic")
)
_HIDDEN_MODULES = {"runpy", "contextlib", "threading", "concurrent.futures.thread", *_WARP_MODULES}
_HIDDEN_PREFIXES = ("importlib", "wrapt.", "quadrants.", "triton.", "numba.", "cupy.", "cuda.", "torch.")
_OWN_FOLDER = os.path.dirname(__file__) + os.sep  # noqa: PTH120
_UNINFORMATIVE_NAMES = ("<module>", "<lambda>", "<listcomp>", "<dictcomp>", "<genexpr>", "wrapper")


class _PushedRanges(threading.local):
    """The stack of NVTX ranges that the current thread has pushed, each as its ID and its name."""

    def __init__(self) -> None:
        self.stack: list[tuple[int, str]] = []


# As in NVTX, a range that is started belongs to the process, and one that is pushed belongs to its thread.
_started: dict[int, str] = {}  # The name of each, by its ID.
_pushed = _PushedRanges()
_range_ids = itertools.count(1)


def call_site() -> CallSite:
    """Return the NVTX ranges and Python functions that enclose the current call."""
    ranges = tuple(name for _, name in sorted([*_started.copy().items(), *_pushed.stack]))
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if _belongs_to_program(frame)]
    names = [frame.f_code.co_name for frame in reversed(frames)]
    functions = tuple(name for name in names if name not in _UNINFORMATIVE_NAMES)
    location = f"{frames[0].f_code.co_filename.rpartition(os.sep)[2]}:{frames[0].f_lineno}" if frames else ""
    return CallSite(ranges, functions, location)


def is_clients_frame(frame: FrameType) -> bool:
    """Return whether a frame runs code of this package."""
    return frame.f_code.co_filename.startswith(_OWN_FOLDER)


def hook_nvtx(nvtx: ModuleType) -> None:
    """Replace the functions of the package `nvtx`."""
    vars(nvtx).update(
        annotate=_Annotate, push_range=_push_range, pop_range=_pop_range, start_range=_start_range, end_range=_end_range
    )


def hook_cupy_nvtx(nvtx: ModuleType) -> None:
    """Replace the functions of `cupy.cuda.nvtx`."""
    vars(nvtx).update(RangePush=_push_range, RangePop=_pop_range)


def hook_torch_nvtx(nvtx: ModuleType) -> None:
    """Replace the functions of `torch.cuda.nvtx`."""
    vars(nvtx).update(range_push=_push_range, range_pop=_pop_range, range_start=_start_range, range_end=_end_range)


def is_library_frame(frame: FrameType) -> bool:
    """Return whether a frame runs code of this package, of Python's own machinery or of a library that it hooks."""
    module = frame.f_globals.get("__name__", "")
    return module in _HIDDEN_MODULES or module.startswith(_HIDDEN_PREFIXES) or is_clients_frame(frame)


def _belongs_to_program(frame: FrameType) -> bool:
    return not (is_library_frame(frame) or EXPORT_MARK in frame.f_globals)


def _start_range(message: object = None, *_: Any, **__: Any) -> int:
    range_id = next(_range_ids)
    _started[range_id] = str(message)
    return range_id


def _end_range(range_id: int) -> None:
    _started.pop(range_id, None)


def _push_range(message: object = None, *_: Any, **__: Any) -> None:
    _pushed.stack.append((next(_range_ids), str(message)))


def _pop_range(*_: Any, **__: Any) -> None:
    if _pushed.stack:
        _pushed.stack.pop()


class _Annotate(contextlib.ContextDecorator):
    """Takes the place of `nvtx.annotate`."""

    def __init__(self, message: object = None, *_: Any, **__: Any) -> None:
        self.message = message

    def __enter__(self) -> "_Annotate":
        _push_range(self.message)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_range()

    def __call__(self, function: Callable[..., Any]) -> Any:  # type: ignore[override]
        self.message = self.message or function.__name__
        return super().__call__(function)
