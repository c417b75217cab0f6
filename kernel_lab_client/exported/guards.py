"""Checks that the GPU and the caller's memory are those that a plan was verified for."""

import hashlib
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kernel_lab_client.exported.driver import Gpu
from kernel_lab_client.exported.plans import Plan

_Case = TypeVar("_Case")


class Mismatch(ValueError):
    """A launch or a call is unlike all those that were verified. The message says how."""


def narrow_cases(cases: Sequence[_Case], difference: Callable[[_Case], str]) -> list[_Case]:
    """Return the cases that have no difference. If there are none, raise `Mismatch` with that of the first."""
    differences = list(map(difference, cases))
    if all(differences):
        raise Mismatch(differences[0])
    return [case for case, text in zip(cases, differences, strict=True) if not text]


def describe_difference(subject: str, found: object, verified: object) -> str:
    """Return a clause that says how two values differ, or an empty string if they are equal."""
    return "" if found == verified else f"{subject} is {found}, and was {verified} when it was verified"


def gpu_difference(plan: Plan, gpu: Gpu) -> str:
    """Return how a GPU differs from the one that a plan is built for."""
    if gpu.arch != plan.arch:
        return describe_difference("the GPU", f"sm_{gpu.arch}", f"sm_{plan.arch}")
    verified = plan.multiprocessors or gpu.multiprocessors
    return describe_difference("the number of multiprocessors", gpu.multiprocessors, verified)


def widest_access(arch: int) -> int:
    """Return the most bytes that one thread can load at once, which is the most alignment that code can need."""
    return 32 if arch >= 100 else 16


def contents_hash(contents: bytes) -> str:
    """Return the hash by which the contents of an array are compared."""
    return hashlib.sha256(contents).hexdigest()[:32]


@dataclass(frozen=True)
class BufferGuard:
    """A range of the caller's memory. Arrays that overlapped when they were verified are in one buffer."""

    name: str
    size: int
    misalignment: int = 0  # The remainder of its address after division by `widest_access`.
    contents: str = ""  # The hash of its bytes, if the plan was made from them.
    may_overlap: bool = False  # It may overlap others of which this is true, since none of those is written.


def placement_difference(buffers: Sequence[BufferGuard], addresses: Mapping[str, int], arch: int) -> str:
    """Return how the alignment or the overlap of buffers differs from what was verified."""
    width = widest_access(arch)
    buffers = sorted((buffer for buffer in buffers if buffer.size), key=lambda buffer: addresses[buffer.name])
    for position, buffer in enumerate(buffers):
        address = addresses[buffer.name]
        if address % width != buffer.misalignment:
            subject = f"the address of '{buffer.name}' modulo {width}"
            return describe_difference(subject, address % width, buffer.misalignment)
        for other in itertools.islice(buffers, position + 1, None):
            if addresses[other.name] >= address + buffer.size:
                break
            if not (buffer.may_overlap and other.may_overlap):
                return f"'{buffer.name}' overlaps '{other.name}', and did not when it was verified"
    return ""


class ConstantArrays:
    """The hashes of the arrays that plans were made from. Each is read from the GPU once.

    A hash is kept only as long as the object that owns the memory, since the address may then be used again.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[weakref.ref[object], str]] = {}  # By address and size.

    def forget(self, address: int, size: int) -> None:
        """Drop the hashes of the arrays in a range of memory that is being written."""
        for start, length in list(self._known):
            if start < address + size and address < start + length:
                del self._known[start, length]

    def difference(
        self,
        buffers: Sequence[BufferGuard],
        addresses: Mapping[str, int],
        owner_of: Callable[[str], object | None],
        gpu: Gpu,
        stream: int,
    ) -> str:
        """Return which buffer has other contents than were verified. One without an owner is read every time."""
        constants = {each.name: each for each in buffers if each.contents and each.size}
        spans = {name: (addresses[name], buffer.size) for name, buffer in constants.items()}
        known = {name: self._known.get(span) for name, span in spans.items()}
        hashes = {name: entry[1] for name, entry in known.items() if entry and entry[0]() is not None}
        if unread := [name for name in spans if name not in hashes]:
            for name, contents in zip(unread, gpu.read(stream, [spans[name] for name in unread]), strict=True):
                hashes[name] = contents_hash(contents)
                if (owner := owner_of(name)) is not None:
                    self._known[spans[name]] = weakref.ref(owner), hashes[name]
        changed = next((name for name, buffer in constants.items() if hashes[name] != buffer.contents), "")
        return changed and f"'{changed}' has other contents than those that the kernels were built for"
