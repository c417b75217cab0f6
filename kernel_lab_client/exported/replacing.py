"""Sends the launches of a Warp program that match verified ones to their replacements."""

import contextlib
import functools
import re
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import warp as wp
from warp._src import codegen, context

from kernel_lab_client.exported.driver import DriverError
from kernel_lab_client.exported.guards import (
    ConstantArrays,
    Mismatch,
    describe_difference,
    gpu_difference,
    narrow_cases,
    placement_difference,
)
from kernel_lab_client.exported.launch_guards import (
    ReplacementCase,
    arguments_difference,
    array_at,
    buffer_addresses,
    scalar_value,
)
from kernel_lab_client.exported.plans import load_plan
from kernel_lab_client.exported.warp_launches import WarpLaunch, observe_launch, plain_number

# Warp's native functions that neither queue work, wait for any, nor free what a launch needs. They break no chain.
KEEPS_CHAINS = re.compile(
    r"wp_(builtin|nvrtc|is|alloc_tracker)_|wp_\w*(_host|_h2h|_bits|_bits_to_float|_version|_error_string)$"
    r"|wp_cuda_(compile|get|is|device_get|device_is|stream_get|stream_is|pointer_get|driver)_"
    r"|wp_cuda_(context_(get|set|push|pop)_current|load_module|configure_kernel_shared_memory)$"
)
_CALLS_FOR_THE_PROGRAM = re.compile(r"warp\._src\.|contextlib$")
_CALLED_BY_FINALIZERS = re.compile(r"free|destroy|unload|unregister")

# The address and the size that each of these native functions writes, given its result and its arguments.
_WRITTEN_SPANS: dict[str, Callable[..., tuple[int, int]]] = {
    "wp_alloc_device_async": lambda address, _context, size, *_: (address, size),
    "wp_memcpy_h2d": lambda _result, _context, to, _source, size, *_: (to, size),
    "wp_memcpy_d2d": lambda _result, _context, to, _source, size, *_: (to, size),
    "wp_memcpy_p2p": lambda _result, _context, to, _other_context, _source, size, *_: (to, size),
    "wp_memset_device": lambda _result, _context, to, _byte, size, *_: (to, size),
    "wp_memtile_device": lambda _result, _context, to, _pattern, size, count, *_: (to, size * count),
}

# Their work on a stream cannot be seen, except in a graph capture.
_OTHER_GPU_LIBRARIES = (
    *("torch", "jax", "tensorflow", "cupy", "numba.cuda", "triton"),
    *("pycuda", "cuda.bindings", "cuda.core", "taichi", "quadrants"),
)

_CAPTURE_AGAIN = "To replace it, run `python -m lab capture --swap` on this program, and export that folder too."
_warned_names: set[str] = set()


class NotReplacedWarning(UserWarning):
    """An original kernel has run in place of its replacement. Each replacement warns once."""


class _CannotReplace(Exception):
    """A launch must not be replaced in the present state of the program. The message says why, and what to do."""


class Replacements:
    """What one `with replacing()` has done so far. Print it for a summary."""

    def __init__(self) -> None:
        self.replaced: Counter[str] = Counter()  # The launches or chains, by the name of their replacement.
        self.not_replaced: dict[str, str] = {}  # For each replacement, why its original first ran in its place.

    def __str__(self) -> str:
        lines = [f"Replaced '{name}': {count:,}" for name, count in self.replaced.items()]
        lines += [f"Not replaced '{name}': {reason}" for name, reason in self.not_replaced.items()]
        return "\n".join(lines) or "No launch had a replacement."


def _warn_once(name: str, text: str) -> None:
    """Warn at the line of the program that has called Warp or this module."""
    if name in _warned_names:
        return
    _warned_names.add(name)
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals is globals() or _CALLS_FOR_THE_PROGRAM.match(frame.f_globals.get("__name__", ""))):
        frame = frame.f_back
        level += 1
    warnings.warn(text, NotReplacedWarning, stacklevel=level)


class _NativeLibrary:
    """Takes the place of Warp's native library, through which all of Warp's GPU work passes.

    The first launches of a chain are held back until its last one arrives. Any other work releases them first.
    The lock is that of Warp's code generator. A second one could deadlock, as a finalizer may call in under that one.
    """

    def __init__(
        self,
        cases: Sequence[ReplacementCase],
        left_alone: Collection[tuple[str, tuple[int, ...]]],
        report: Replacements,
    ) -> None:
        self.wrapped_library = context.runtime.core
        self._cases = cases
        self._kernels = {launch.kernel for case in cases for launch in case.launches}
        self._left_alone = left_alone
        self._report = report
        self._thread = threading.get_ident()
        self._constants = ConstantArrays()
        self._written_by_graphs: set[tuple[int, int]] = set()  # The address and the size of each range.

        self._held: list[WarpLaunch] = []
        self._held_cases: Sequence[ReplacementCase] = ()  # Those that the held launches begin.
        self._held_after: tuple[int, ...] | None = None  # In a graph capture, the nodes that the held launches follow.
        self._misordered = ""  # The name of a chain that other work has overtaken, until that is raised.

    def __getattr__(self, symbol: str) -> Any:
        function = getattr(self.wrapped_library, symbol)
        if not symbol.startswith("wp_") or KEEPS_CHAINS.match(symbol):
            return function
        return functools.partial(self._call, symbol, function)

    def _call(self, symbol: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make a native call other than a launch."""
        if symbol.startswith("wp_alloc_"):
            result = self._allocate(function, arguments)
        else:
            self._release(f"Warp's {symbol}")
            result = function(*arguments)
        if symbol in _WRITTEN_SPANS:
            span = _WRITTEN_SPANS[symbol](*map(plain_number, (result, *arguments)))
            with codegen._codegen_lock:
                self._constants.forget(*span)
                if context.runtime.captures:
                    self._written_by_graphs.add(span)
        if not _CALLED_BY_FINALIZERS.search(symbol):  # Python would ignore an exception there.
            self.raise_if_misordered()
        return result

    def _allocate(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Allocate memory. The held launches may as well run after that, so their chain goes on."""
        with codegen._codegen_lock:
            self._check_order()
            address = function(*arguments)
            if self._held:
                self._held_after = _last_nodes(self._held[0])
        return address

    def wp_cuda_launch_kernel(self, *arguments: Any) -> int:
        """Replace a launch, hold it back or make it. Return CUDA's error code."""
        launch = observe_launch(arguments, self._kernels) if threading.get_ident() == self._thread else None
        with codegen._codegen_lock:
            if not (launch and self._cases_continued_by(launch)):
                self._release("a launch that is not in the chain")
            status = self._accept(launch) if launch else None
        if status is None:
            status = self.wrapped_library.wp_cuda_launch_kernel(*arguments)
        self.raise_if_misordered()
        return status

    def release_held_launches(self) -> None:
        """Queue all launches that are being held back, also by the `replacing` of other modules."""
        self._release("an exported function, or the end of the `with` block")
        self._release_those_of_others()

    def _release_those_of_others(self) -> None:
        if hasattr(self.wrapped_library, "release_held_launches"):
            self.wrapped_library.release_held_launches()

    def raise_if_misordered(self) -> None:
        """Raise if another library's work has got into a graph ahead of a launch that was held back."""
        if self._misordered and threading.get_ident() == self._thread:
            name, self._misordered = self._misordered, ""
            raise RuntimeError(
                f"Another library used the capturing stream in the middle of the chain '{name}', so the graph is out "
                "of order and must not be launched. End the `with replacing()` block before that library's work."
            )

    def _cases_continued_by(self, launch: WarpLaunch) -> list[ReplacementCase]:
        """Return the cases in which a kernel of this name follows the held launches, or comes first if none is held."""
        held = self._held
        if held and (launch.gpu, launch.stream) != (held[0].gpu, held[0].stream):
            return []
        cases = self._held_cases if held else self._cases
        return [case for case in cases if case.launches[len(held)].kernel == launch.name]

    def _check_order(self) -> None:
        """Note if the graph has gained a node since the held launches were asked for."""
        if (held := self._held) and self._held_after is not None and _last_nodes(held[0]) != self._held_after:
            self._misordered = self._held_cases[0].name

    def _take_held(self) -> list[WarpLaunch]:
        """Return the held launches, and hold them no longer."""
        self._check_order()
        held, self._held = self._held, []
        return held

    def _release(self, cause: str) -> None:
        """Make the held launches as they are. `cause` names what has come in place of the rest of their chain."""
        with codegen._codegen_lock:
            if held := self._take_held():
                self._launch_originals(held)
                reason = f"its chain ends early, as '{held[-1].name}' is followed by {cause}."
                self._note_not_replaced(self._held_cases[0].name, held[0], reason)

    def _launch_originals(self, launches: Sequence[WarpLaunch]) -> None:
        for launch in launches:
            if self.wrapped_library.wp_cuda_launch_kernel(*launch.native_arguments):
                raise RuntimeError(f"Error launching kernel: {launch.name}: {context.runtime.get_error_string()}")

    def _accept(self, launch: WarpLaunch) -> int | None:
        """Take a launch that follows the held ones, if there are any. Return None if it is no part of any case."""
        if not (cases := self._cases_continued_by(launch)):
            return None
        name = cases[0].name
        held = self._take_held()
        try:
            with launch.gpu.current():
                enqueue = self._prepare([*held, launch], cases)
        except Mismatch as mismatch:
            reason = f"{mismatch}. {_CAPTURE_AGAIN}"
        except (_CannotReplace, DriverError) as error:
            reason = str(error)
        except BaseException:
            self._held = []
            self._launch_originals(held)
            raise
        else:
            if enqueue:
                self._release_those_of_others()
                with launch.gpu.current():
                    enqueue()
            return 0
        self._launch_originals(held)
        status: int = self.wrapped_library.wp_cuda_launch_kernel(*launch.native_arguments)
        self._note_not_replaced(name, [*held, launch][0], reason)
        return status

    def _prepare(self, launches: list[WarpLaunch], cases: Sequence[ReplacementCase]) -> Callable[[], None] | None:
        """Return a function that queues the replacement of these launches, or hold them back if more must follow.

        Raise if they cannot be replaced. This queues none of their work.
        """
        launch = launches[-1]
        if context.runtime.tape:
            raise _CannotReplace("a wp.Tape is recording, and its backward pass needs all that the originals write.")
        if launch.is_saved_by_warp:
            raise _CannotReplace("the graph is captured with apic=True, and Warp can save only its own kernels.")
        cases = _cases_matching(launch, cases, len(launches) - 1)
        if not (complete := [case for case in cases if len(case.launches) == len(launches)]):
            self._hold(launches, cases)
            return None
        case = narrow_cases(complete, lambda case: self._memory_difference(case, launches))[0]
        loaded = load_plan(case.plan, launch.gpu, launch.stream)
        addresses, _ = buffer_addresses(case, [each.arguments for each in launches])
        scalars = {
            scalar.name: scalar_value(each.arguments, scalar)
            for guard, each in zip(case.launches, launches, strict=True)
            for scalar in guard.scalars
        }

        def enqueue() -> None:
            loaded.enqueue(launch.stream, addresses, scalars)
            self._report.replaced[case.name] += 1

        return enqueue

    def _hold(self, launches: list[WarpLaunch], cases: Sequence[ReplacementCase]) -> None:
        """Hold back the beginning of a chain, unless other work could overtake it unseen."""
        launch = launches[-1]
        self._held_after = _last_nodes(launch)
        if self._held_after is None and (library := next(filter(sys.modules.__contains__, _OTHER_GPU_LIBRARIES), "")):
            raise _CannotReplace(
                f"the program has imported {library}, whose work could come between the launches of a chain. "
                "Capture the launches in a graph, where that can be checked."
            )
        launch.keep_parameters()
        self._held_cases = cases
        self._held = launches

    def _memory_difference(self, case: ReplacementCase, launches: Sequence[WarpLaunch]) -> str:
        """Return how the aliasing, the alignment or the constant contents of the arrays differ from those of a case."""
        gpu, stream = launches[0].gpu, launches[0].stream
        addresses, aliasing = buffer_addresses(case, [each.arguments for each in launches])
        if text := aliasing or placement_difference(case.buffers, addresses, gpu.arch):
            return text
        for buffer in (buffer for buffer in case.buffers if buffer.contents):
            start = addresses[buffer.name]
            if any(
                start < address + size and address < start + buffer.size for address, size in self._written_by_graphs
            ):
                raise _CannotReplace(
                    f"a graph allocates or writes '{buffer.name}', whose contents must be known beforehand. "
                    "Fill it before the capture begins."
                )

        def owner_of(buffer: str) -> Any:
            pairs = zip(case.launches, launches, strict=True)
            launch, array = next(
                (launch, each) for guard, launch in pairs for each in guard.arrays if each.buffer == buffer
            )
            return launch.owner_of(array_at(launch.arguments, array.at)[0] or 0)

        return self._constants.difference(case.buffers, addresses, owner_of, gpu, stream)

    def _note_not_replaced(self, name: str, first: WarpLaunch, reason: str) -> None:
        """Report launches that ran as they are, unless the verified program had launches like them that did too."""
        is_first = name not in self._report.not_replaced
        if is_first and (first.fingerprint, first.dim) not in self._left_alone:
            self._report.not_replaced[name] = reason
            _warn_once(name, f"'{name}' is not replaced: {reason}")


def _last_nodes(launch: WarpLaunch) -> tuple[int, ...] | None:
    """Return the graph nodes that the next work on a launch's stream would follow, or None outside a capture."""
    with launch.gpu.current():
        capture = launch.gpu.capture_of(launch.stream)
    return capture.last_nodes if capture else None


def _cases_matching(launch: WarpLaunch, cases: Sequence[ReplacementCase], position: int) -> list[ReplacementCase]:
    """Return the cases that have this launch at a position. Each test narrows them, so the nearest one is reported."""

    def narrow_by(subject: str, attribute: str) -> list[ReplacementCase]:
        found = getattr(launch, attribute)
        return narrow_cases(
            cases, lambda case: describe_difference(subject, found, getattr(case.launches[position], attribute))
        )

    cases = narrow_cases(cases, lambda case: gpu_difference(case.plan, launch.gpu))
    cases = narrow_by(f"the block_dim of '{launch.name}'", "block_dim")
    cases = narrow_by(f"the hash of the code, constants and options of '{launch.name}'", "fingerprint")
    cases = narrow_by(f"the dim of '{launch.name}'", "dim")
    cases = narrow_by(f"the max_blocks of '{launch.name}'", "max_blocks")
    return narrow_cases(cases, lambda case: arguments_difference(case.launches[position], launch.arguments))


@contextlib.contextmanager
def replace_launches(
    cases: Sequence[ReplacementCase], left_alone: Collection[tuple[str, tuple[int, ...]]]
) -> Iterator[Replacements]:
    """Replace the launches that this thread makes in the body.

    `left_alone` has the fingerprint and the dim of launches that were not replaced in the verified program either.
    """
    report = Replacements()
    usable = [case for case in cases if case.warp_version == wp.__version__]
    if not usable:
        reason = f"{describe_difference('Warp', wp.__version__, cases[0].warp_version)}. {_CAPTURE_AGAIN}"
        report.not_replaced = dict.fromkeys((case.name for case in cases), reason)
        _warn_once("", f"No kernel is replaced: {reason}")
        yield report
        return
    wp.init()
    with codegen._codegen_lock:
        library = context.runtime.core = _NativeLibrary(usable, left_alone, report)
    try:
        yield report
    finally:
        try:
            library.release_held_launches()
        finally:
            _uninstall(library)
    library.raise_if_misordered()


def _uninstall(library: _NativeLibrary) -> None:
    """Take a stand-in out from between Warp and its library. That of another thread may have been added since."""
    with codegen._codegen_lock:
        owner, attribute = context.runtime, "core"
        while getattr(owner, attribute) is not library:
            owner, attribute = getattr(owner, attribute), "wrapped_library"
        setattr(owner, attribute, library.wrapped_library)
