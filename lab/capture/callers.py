"""Who asks for a launch: the program's own NVTX ranges, and the functions on its stack."""

import contextlib
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import nvtx

from lab.support.imports import when_imported

_PLUMBING = re.compile(r"lab\.|runpy$|contextlib$|importlib|warp\._src\.(context|types|utils|function_dispatch)$")
_NAMELESS = ("<module>", "<lambda>", "<listcomp>", "<dictcomp>", "<genexpr>", "wrapper")


class Origin(NamedTuple):
    """Names, the outermost first, and the `file:line` that made the call."""

    ranges: tuple[str, ...]
    functions: tuple[str, ...]
    place: str


def _programs_frames() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not _PLUMBING.match(frame.f_globals.get("__name__", "")):
            yield frame


class Callers:
    """Follows the ranges of the package `nvtx` and of CuPy, which do nothing unless a profiler is attached."""

    def __init__(self) -> None:
        self.open: dict[int, str] = {}
        self.pushed: list[int] = []
        self.numbers = itertools.count(1)

    def origin(self) -> Origin:
        """Of the call that is being made."""
        frames = list(_programs_frames())
        names = [frame.f_code.co_name for frame in reversed(frames) if frame.f_code.co_name not in _NAMELESS]
        place = f"{PurePath(frames[0].f_code.co_filename).name}:{frames[0].f_lineno}" if frames else ""
        return Origin(tuple(self.open.values()), tuple(names), place)

    def replayed(self, origin: Origin) -> Origin:
        """A graph's work is in the ranges of its replay, and then in those of its recording."""
        now = tuple(self.open.values())
        return origin._replace(ranges=now + tuple(name for name in origin.ranges if name not in now))

    def _start(self, message: object = None, *_: Any, **__: Any) -> int:
        self.open[number := next(self.numbers)] = str(message)
        return number

    def _end(self, number: int) -> None:
        self.open.pop(number, None)

    def _push(self, message: object = None, *_: Any, **__: Any) -> None:
        self.pushed.append(self._start(message))

    def _pop(self, *_: Any, **__: Any) -> None:
        if self.pushed:
            self._end(self.pushed.pop())

    def install(self) -> None:
        """Take the place of those functions. The lab's own ranges are left out."""
        callers = self

        class annotate(contextlib.ContextDecorator):
            def __init__(self, message: object = None, color: Any = None, domain: Any = None, *_: Any, **__: Any):
                self.message, self.is_ours = message, domain == "lab"

            def __enter__(self) -> "annotate":
                if not self.is_ours:
                    callers._push(self.message)
                return self

            def __exit__(self, *_: object) -> None:
                if not self.is_ours:
                    callers._pop()

            def __call__(self, function: Callable[..., Any]) -> Any:  # type: ignore[override]
                self.message = self.message or function.__name__
                return super().__call__(function)

        vars(nvtx).update(annotate=annotate, push_range=self._push, pop_range=self._pop)
        vars(nvtx).update(start_range=self._start, end_range=self._end)
        when_imported("cupy.cuda.nvtx", functools.partial(_follow_cupy, self))


def _follow_cupy(callers: Callers, module: ModuleType) -> None:
    vars(module).update(RangePush=callers._push, RangePop=callers._pop)
