"""The saved launches of one captured kernel: an archive whose manifest is `kernel.json`. See docs/capture.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from lab.formats.archive import ArchiveReader, ArchiveWriter
from lab.model.buffers import Pointer
from lab.model.program import Binary, View
from lab.support.cache import write_atomically

FORMAT = 2  # Format 1 lacks only fields that have defaults, so the same code reads it.
POINTER_BYTES = 8
_MANIFEST = "kernel.json"


class Field(Struct, frozen=True, omit_defaults=True):
    """The layout of a kernel's argument, or of a field of a struct argument.

    It is a struct if it has `fields`, an array if it has `ndim`, and otherwise a value if it has a `dtype`.
    With none of these, its bytes are opaque.
    """

    name: str
    size: int  # In bytes.
    alignment: int = 8
    offset: int = 0  # In bytes, from the start of the enclosing struct.
    dtype: str = ""  # The scalar type of the value, or of the array's elements.
    element: tuple[int, ...] = ()  # The shape of the value or of one element, such as (3,) for a vec3.
    ndim: int = 0
    fields: "tuple[Field, ...]" = ()
    # For an array of structs, the fields of one element. For an indexed array, the plain array that it starts with.
    contents: "tuple[Field, ...]" = ()
    is_untyped: bool = False  # For a pointer: what it points to is not known, so `dtype` is an unsigned word.
    is_for_records: bool = False  # Warp's deterministic mode has appended it, for the records that stand for atomics.

    @property
    def is_pointer(self) -> bool:
        """Whether it is an array that is passed as a bare address, as it is to kernels that are not Warp's."""
        return bool(self.ndim) and self.size == POINTER_BYTES

    def leaves(self, prefix: str = "", start: int = 0) -> "Iterator[tuple[str, int, Field]]":
        """Yield each field that is not a struct, with its dotted path and its offset in the whole argument."""
        if not self.fields:
            yield prefix + self.name, start + self.offset, self
        for child in self.fields:
            yield from child.leaves(f"{prefix}{self.name}.", start + self.offset)


class SavedKernel(Struct, frozen=True, eq=False):
    """A kernel, compiled as the captured program launched it."""

    name: str
    location: str = msgspec.field(name="place")  # The `file:line` of its definition.
    source: str  # Its source, if that is known.
    lines: dict[str, int]  # The lines of code in each piece of source that it uses.
    binary: Binary
    fields: list[Field]  # One for each argument.
    axes: int  # The number of indices that its `wp.tid()` returns.
    grid_stride: bool  # Its threads loop over the launch's indices, so the grid may be smaller than the launch.
    cooperates: bool  # The threads of a block work together, so it must be launched with this `block`.
    block: int  # Threads per block.
    shared_bytes: int

    # For a backward kernel: the arrays whose adjoint arguments are their own gradients, which the kernel clears.
    consumes: list[str] = []
    # Any other kernel takes no launch bounds, and gets the shape of its blocks and its shared memory from each launch.
    is_warp: bool = True
    constants: dict[str, bool | int | float | str] = {}  # See `WarpKernel.constants`.


@dataclass(repr=False, eq=False)
class Snapshot:
    """One launch of a kernel, with the memory that it read and wrote. Its fields' names are the stored keys."""

    number: int  # Which of the kernel's launches this is.
    dim: tuple[int, ...]  # As given to `wp.launch`, like `max_blocks`.
    max_blocks: int
    arguments: list[bytes]
    views: dict[str, View]  # For each array or object among the arguments, by its path, where it lies in `before`.
    before: dict[str, np.ndarray]  # The contents of memory before the launch.
    after: dict[str, np.ndarray] = field(default_factory=dict)  # The arrays that the launch writes, after it.
    written: dict[str, np.ndarray] = field(default_factory=dict)  # Masks of the elements that it writes.
    # For a kernel that is not Warp's. Its `dim` counts the threads on each axis of the grid.
    block: tuple[int, int, int] | None = None
    shared_bytes: int = 0
    # The pointers that lie in arrays of `before`, such as a mesh's. Each device fills in its own addresses.
    pointers: dict[str, tuple[Pointer, ...]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"launch {self.number}"

    @property
    def nbytes(self) -> int:
        """The size of all its arrays."""
        return sum(array.nbytes for arrays in (self.before, self.after, self.written) for array in arrays.values())


class _Manifest(Struct):
    format: int
    kernel: SavedKernel
    launches: list[Snapshot]


def write_launches(path: Path, kernel: SavedKernel, snapshots: Sequence[Snapshot]) -> None:
    """Write a kernel and snapshots of its launches."""
    write_atomically(
        path, ArchiveWriter().to_zip(_MANIFEST, _Manifest(FORMAT, kernel, [*snapshots]), compression_level=1)
    )


def read_launches(path: Path) -> tuple[SavedKernel, list[Snapshot]]:
    """Return the kernel and the snapshots that `write_launches` wrote."""
    archive = ArchiveReader(path, "a file of saved launches", "Run `extract` again, which writes it beside the family.")
    with archive.zip:
        manifest = archive.manifest(_MANIFEST, _Manifest, FORMAT)
    return manifest.kernel, manifest.launches
