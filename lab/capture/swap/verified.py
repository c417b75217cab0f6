"""Collects the launches in which a replacement has passed, with the program that it built for each, for `export`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from kernel_lab_client.exported.guards import BufferGuard, widest_access
from kernel_lab_client.exported.launch_guards import ArrayGuard, LaunchGuard, ScalarGuard, array_at
from lab.capture.snapshots import ArgumentMemory
from lab.capture.swap.record import SwapRecord
from lab.capture.swap.scalars import slots_of
from lab.capture.task import kernel_stem
from lab.errors import Unsupported
from lab.export.freeze import freeze, hash_of
from lab.formats.replacements import VerifiedCase, VerifiedReplacement
from lab.model.family import Variant
from lab.model.platform import Platform
from lab.model.problem import Problem
from lab.model.program import Binary, Program
from lab.warp_adapter.kernel_launch import KernelLaunch

_MAX_CASES = 256
_MAX_CASES_BY_SCALARS = 16  # Of those that differ only in scalars that cannot be passed on.


@dataclass(frozen=True)
class PassedLaunch:
    """A launch, or a chain of launches, in whose place a program has passed."""

    launches: Sequence[KernelLaunch]
    memory: ArgumentMemory
    variant: Variant
    problem: Problem
    program: Program
    platform: Platform
    is_idle: bool  # The originals wrote nothing.
    is_profiled: bool


class VerifiedLaunches:
    """The cases of one replacement. Launches that an exported module could not tell apart are one case."""

    def __init__(self) -> None:
        self.binaries: dict[str, Binary] = {}
        self._cases: dict[object, list[VerifiedCase]] = defaultdict(list)  # By all that they guard but their scalars.
        self._left_alone: dict[tuple[str, tuple[int, ...]], None] = {}
        self._omissions: dict[str, None] = {}

    def leave_alone(self, launch: KernelLaunch) -> None:
        """Note a launch that has run as it is, so that an exported module does not warn of it."""
        if len(self._left_alone) < _MAX_CASES:
            self._left_alone[launch.fingerprint, launch.dim] = None

    def add(self, passed: PassedLaunch) -> None:
        """Count a launch in its case, or else note why it cannot be exported."""
        try:
            case = self._case_for(passed)
        except Unsupported as error:
            self._omissions[str(error)] = None
            return
        case.passes += 1
        case.passes_with_writes += not passed.is_idle
        case.profiled_passes += passed.is_profiled

    def to_store(self, record: SwapRecord) -> VerifiedReplacement:
        """Return the replacement as its file holds it."""
        return VerifiedReplacement(
            name=record.replacement.subject,
            variant=record.replacement.variant,
            cases=[case for similar in self._cases.values() for case in similar],
            left_alone=[*self._left_alone],
            omissions=[*self._omissions],
            error=record.error,
            remarks=[*record.waivers, *([record.warning] if record.warned_launches > record.launches / 2 else [])],
        )

    def _case_for(self, passed: PassedLaunch) -> VerifiedCase:
        """Return the case that covers a launch, and add it if it is new."""
        _validate_exportable(passed)
        launches = tuple(_launch_guard(launch, passed) for launch in passed.launches)
        buffers = tuple(_buffer_guards(passed))
        key = tuple(replace(launch, scalars=()) for launch in launches), buffers
        similar = self._cases.get(key, [])
        if known := next((case for case in similar if _covers(case, launches)), None):
            return known
        if sum(map(len, self._cases.values())) >= _MAX_CASES:
            raise Unsupported(f"Its launches have over {_MAX_CASES} different sizes and arguments.")

        frozen = freeze(passed.program, passed.problem.inputs)
        varying = _varying_scalars(launches, similar)
        slots = {
            scalar.name: found
            for scalar in varying
            if (found := slots_of(scalar, passed.variant, passed.problem, passed.program, passed.platform))
        }
        case = VerifiedCase(tuple(_with_varying(launch, slots) for launch in launches), buffers, frozen, slots)
        others = _absorb_covered(case, similar)
        if len(others) >= _MAX_CASES_BY_SCALARS:
            names = ", ".join(f"'{scalar.name}'" for scalar in varying if scalar.name not in slots)
            raise Unsupported(f"It has over {_MAX_CASES_BY_SCALARS} different values of {names}.")
        self._cases[key] = [*others, case]
        self.binaries |= {
            code: msgspec.structs.replace(each, sass="") for code, each in passed.program.binaries.items()
        }
        return case


def _validate_exportable(passed: PassedLaunch) -> None:
    """Raise `Unsupported` if an exported module could not recognise these launches, or not guard them in full."""
    for launch in passed.launches:
        name = kernel_stem(launch.kernel.name)
        if not launch.kernel.is_warp:
            raise Unsupported(
                f"'{name}' is not a kernel of Warp, so its launches cannot be redirected. "
                "`export FILE.py:VARIANT` writes a function that you can call in its place."
            )
        if launch.is_backward:
            raise Unsupported(f"'{name}' is a backward pass.")
        if not launch.fingerprint:
            raise Unsupported(f"'{name}' includes a C++ header, so a change to its code could go unnoticed.")
    if passed.memory.linked_allocations:
        raise Unsupported("Its arguments lead to more memory, such as a mesh's, which could not be compared.")
    if passed.program.read_on_host.keys() & passed.problem.outputs.keys() and not passed.is_idle:
        raise Unsupported("It reads an array on the host that the launch also writes.")


def _launch_guard(launch: KernelLaunch, passed: PassedLaunch) -> LaunchGuard:
    """Return all that an exported module compares of one launch."""
    kernel = kernel_stem(launch.kernel.name)
    prefix = f"{kernel}." if len(passed.launches) > 1 else ""
    arrays = []
    scalars = []
    for position, field in enumerate(launch.kernel.fields):
        for name, offset, leaf in field.leaves(prefix):
            at = position, offset
            if not leaf.ndim:
                scalars.append(
                    ScalarGuard(name, at, leaf.dtype, launch.arguments[position][offset : offset + leaf.size])
                )
                continue
            _, shape, strides = array_at(launch.arguments, at)
            view = passed.memory.views.get(name)
            arrays.append(
                ArrayGuard(name, at, shape, strides, view.storage if view else "", view.offset if view else 0)
            )
    return LaunchGuard(
        kernel, launch.fingerprint, launch.dim, launch.kernel.block, launch.max_blocks, tuple(arrays), tuple(scalars)
    )


def _buffer_guards(passed: PassedLaunch) -> Iterator[BufferGuard]:
    width = widest_access(passed.platform.gpu.arch)
    for name, size in passed.memory.sizes.items():
        contents = hash_of(passed.problem.inputs[name]) if name in passed.program.read_on_host else ""
        yield BufferGuard(name, size, passed.memory.addresses[name] % width if size else 0, contents)


def _scalars(launches: Sequence[LaunchGuard]) -> list[ScalarGuard]:
    return [scalar for launch in launches for scalar in launch.scalars]


def _covers(case: VerifiedCase, launches: Sequence[LaunchGuard]) -> bool:
    """Return whether a case accepts every value that the scalars of some similar launches may have."""
    pairs = zip(_scalars(case.launches), _scalars(launches), strict=True)
    return all(own.may_vary or own == other for own, other in pairs)


def _varying_scalars(launches: Sequence[LaunchGuard], similar: Sequence[VerifiedCase]) -> list[ScalarGuard]:
    """Return the scalars of some launches that have had another value in a similar case."""
    columns = zip(_scalars(launches), *(_scalars(case.launches) for case in similar), strict=True)
    return [scalar for scalar, *earlier in columns if any(each != scalar for each in earlier)]


def _absorb_covered(case: VerifiedCase, similar: Sequence[VerifiedCase]) -> list[VerifiedCase]:
    """Add to a new case the counts of the similar ones that it covers, and return the others."""
    others = []
    for other in similar:
        if _covers(case, other.launches):
            case.passes += other.passes
            case.passes_with_writes += other.passes_with_writes
            case.profiled_passes += other.profiled_passes
        else:
            others.append(other)
    return others


def _with_varying(launch: LaunchGuard, names: Collection[str]) -> LaunchGuard:
    return replace(launch, scalars=tuple(replace(scalar, may_vary=scalar.name in names) for scalar in launch.scalars))
