"""The replacements that passed in `capture --swap`: an archive whose manifest is `replacements.json`.

`export` reads it. The guards are stored as the classes that an exported module uses, so their fields are stored keys.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from kernel_lab_client.exported.guards import BufferGuard
from kernel_lab_client.exported.launch_guards import LaunchGuard
from lab.formats.archive import ArchiveReader, ArchiveWriter
from lab.model.program import Binary, CopyOp, FillOp, KernelOp
from lab.support.cache import write_atomically

FORMAT = 1
REPLACEMENTS_FILE = "replacements.zip"
_MANIFEST = "replacements.json"

ScalarSlot = tuple[int, int, int]
"""Where a program takes a scalar: the number of an op, that of its parameter, and an offset in the parameter."""


class FrozenProgram(Struct):
    """A `Program` without the caller's arrays, and with its loops unrolled. Its arrays hold bytes."""

    ops: list[KernelOp | FillOp | CopyOp]
    tables: dict[str, np.ndarray]
    scratch: dict[str, int]  # The size of each storage that it writes and the caller does not see.
    kept: dict[str, np.ndarray]  # The first contents of those among them that last from one run to the next.
    constants: list[tuple[str, str, str]]  # The code, the symbol and the table of each variable that is set only once.
    has_variables: bool
    multiprocessors: int | None


class VerifiedCase(Struct):
    """A program, and the launches in whose place it has passed."""

    launches: tuple[LaunchGuard, ...]
    buffers: tuple[BufferGuard, ...]
    program: FrozenProgram
    slots: dict[str, list[ScalarSlot]]  # For each scalar that may vary, by its name.
    passes: int = 0
    passes_with_writes: int = 0  # In the others the original wrote nothing.
    profiled_passes: int = 0  # Without a GPU, these were checked for hazards.


class VerifiedReplacement(Struct):
    """All that one replacement has passed."""

    name: str  # That of the kernel or the chain that it replaces.
    variant: str
    cases: list[VerifiedCase]
    left_alone: list[tuple[str, tuple[int, ...]]]  # The fingerprint and the dim of each launch that it did not replace.
    omissions: list[str]  # A sentence on each reason why launches that passed are not among its cases.
    error: float  # The largest difference from the original, relative to the largest value.
    remarks: list[str]  # Its waivers, and why its check may prove little.


class StoredReplacements(Struct):
    """The manifest."""

    format: int
    arch: int
    replacements: list[VerifiedReplacement]
    binaries: dict[str, Binary]


def write_replacements(
    folder: Path, arch: int, replacements: Sequence[VerifiedReplacement], binaries: Mapping[str, Binary]
) -> None:
    """Write the file into a folder."""
    manifest = StoredReplacements(FORMAT, arch, [*replacements], {**binaries})
    write_atomically(folder / REPLACEMENTS_FILE, ArchiveWriter().to_zip(_MANIFEST, manifest, compression_level=1))


def read_replacements(folder: Path) -> StoredReplacements:
    """Return what `write_replacements` wrote."""
    archive = ArchiveReader(folder / REPLACEMENTS_FILE, "a file of replacements", "Run `capture --swap` again.")
    with archive.zip:
        return archive.manifest(_MANIFEST, StoredReplacements, FORMAT)
