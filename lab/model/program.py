"""A program, which is a plan after compilation: binaries, grids and parameter bytes.

Devices run programs, and packs store them.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from lab.model.buffers import Buffer, Storage
from lab.model.dtypes import dtype_from_name, dtype_name
from lab.model.hazards import Waiver
from lab.support.cache import digest

_VARIABLE = re.compile(r"(?<!\S)\.global [^=;\[\n]*?(?P<name>[\w$]+)\s*[=;\[]")  # A `__device__` variable in PTX.
_COMPILERS_CONSTANTS = ("__cudart", "__unnamed", "$str")  # How the names of its tables and strings begin.


class CodeStats(msgspec.Struct, frozen=True):
    """The statistics that NVIDIA's tools report for one compiled kernel."""

    name: str
    hash: str  # A hash of the code that ignores names and line numbers.
    arch: int
    ptx_instructions: int | None
    sass_instructions: int
    branches: int
    registers: int
    stack_bytes: int
    spill_bytes: int | None
    shared_bytes: int


class Binary(msgspec.Struct, frozen=True):
    """A kernel that is compiled for a GPU."""

    symbol: str
    key: str
    ptx: str | None
    cubin: bytes
    sass: str
    parameters: list[int]  # The size in bytes of each parameter.
    stats: CodeStats = msgspec.field(name="figures")
    types: list[str] = []  # The type of each parameter if known, as a NumPy name with `*` for a pointer.


@dataclass(frozen=True)
class HostCode:
    """A Warp kernel that is compiled for the CPU."""

    key: str
    function: Any
    owner: Any  # A reference that keeps the kernel's module loaded.


class Parameter(msgspec.Struct, frozen=True):
    """The bytes of one kernel argument, in which pointers are not yet filled in."""

    data: bytes
    alignment: int = 8
    pointers: tuple[tuple[int, str, int], ...] = ()  # Each is (position in `data`, storage, offset in the storage).

    def bound(self, addresses: Mapping[str, int]) -> bytes:
        """Return the bytes with each pointer filled in, given the address of each storage."""
        data = bytearray(self.data)
        for position, storage, offset in self.pointers:
            data[position : position + 8] = (addresses[storage] + offset).to_bytes(8, "little")
        return bytes(data)


class View(msgspec.Struct, frozen=True):
    """A `Buffer` that refers to its storage by name, so that it can be stored."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, buffer: Buffer) -> "View":
        """Return the view that describes a buffer."""
        return cls(buffer.storage.name, buffer.offset, buffer.shape, buffer.strides, dtype_name(buffer.dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_from_name(self.dtype).itemsize


class Symbol(msgspec.Struct, frozen=True):
    """A `__device__` or `__constant__` variable that is copied from a buffer before a launch."""

    name: str
    source: View = msgspec.field(name="origin")  # The buffer that fills it.
    copy_back: View | None = msgspec.field(default=None, name="home")  # The buffer that gets it after the launch.


class KernelOp(msgspec.Struct, frozen=True, tag="kernel", omit_defaults=True, repr_omit_defaults=True):
    """A kernel launch."""

    name: str
    code: str  # A key of the program's `binaries` or `host_code`.
    grid: tuple[int, int, int]
    block: int  # The number of threads in a block.
    shared_bytes: int
    parameters: list[Parameter]
    axes: tuple[int, int, int] | None = None  # The shape of a block, if it has more than one dimension.
    symbols: list[Symbol] = []
    is_cooperative: bool = False  # Only a captured program's launch can be.

    @property
    def block_shape(self) -> tuple[int, int, int]:
        return self.axes or (self.block, 1, 1)

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * self.block


class FillOp(msgspec.Struct, frozen=True, tag="fill"):
    """A fill of `nbytes` of a storage with a repeated `pattern`."""

    name: str
    storage: str
    offset: int
    nbytes: int
    pattern: bytes


class CopyOp(msgspec.Struct, frozen=True, tag="copy"):
    """A copy of `nbytes` from the storage `source` into `storage`."""

    name: str
    storage: str
    offset: int
    nbytes: int
    source: str
    source_offset: int


class RepeatOp(msgspec.Struct, frozen=True, tag="repeat"):
    """A loop, which runs `ops` once and then again while `flag` is set, at most `limit` times in all."""

    ops: "list[KernelOp | FillOp | CopyOp | RepeatOp]"
    flag: View | None
    limit: int


@dataclass(frozen=True)
class CallOp:
    """A call of a Python function."""

    name: str
    key: str  # A hash of the function and its arguments.
    function: Callable[..., Any] = field(repr=False)
    args: Sequence[Any] = field(repr=False)


@dataclass(frozen=True)
class RoutineOp(CallOp):
    """A call of a library's native routine, such as a sort. A simulated device can run it too."""

    effects: Callable[..., Any] = field(repr=False)  # Takes `args` after a call, and returns the protocol's `Effects`.


Leaf = KernelOp | FillOp | CopyOp | CallOp
Op = Leaf | RepeatOp


@dataclass(eq=False)
class Program:
    """Everything that a device needs to run a plan."""

    ops: list[Any] = field(default_factory=list)
    storages: dict[str, Storage] = field(default_factory=dict)
    binaries: dict[str, Binary] = field(default_factory=dict)
    host_code: dict[str, HostCode] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    diagnostics: dict[str, View] = field(default_factory=dict)
    deterministic: bool = False  # Whether the variant claims to be deterministic.
    notes: list[str] = field(default_factory=list)
    sources: dict[str, int] = field(default_factory=dict)  # The lines of code in each piece of source that it uses.
    planning_key: str = ""  # A hash of everything that the variant knew about the problem while planning.
    read_on_host: dict[str, str] = field(default_factory=dict)  # The keys of the inputs that it read while planning.
    multiprocessors: int | None = None  # Set if its grids are sized for this many.
    warnings: list[str] = field(default_factory=list)  # Reasons why passing the check would prove little.
    hints: list[str] = field(default_factory=list)  # Possible causes, which are shown if the case is faulty.
    waivers: list[Waiver] = field(default_factory=list)
    layout_changes: list[str] = field(default_factory=list)  # How its arrays differ from the family's.

    @cached_property
    def key(self) -> str:
        """A hash of the code, scalars, grids, block sizes and inputs."""
        storages = [storage.key for storage in self.storages.values()]
        return digest(self.ops, storages, self.outputs, self.diagnostics, self.deterministic)

    @cached_property
    def source_key(self) -> str:
        """A hash of what `key` leaves out but hazard reports depend on: source locations and waivers."""
        return digest([binary.ptx for binary in self.binaries.values()], self.waivers)

    def is_set_once(self, op: KernelOp, symbol: Symbol) -> bool:
        """Return whether a symbol is constant data that every launch fills from the same input.

        Such a symbol is filled once, outside the timed region.
        """
        launches = (other for other in leaves(self.ops) if isinstance(other, KernelOp) and other.code == op.code)
        is_constant = re.search(rf"\.const .* {re.escape(symbol.name)}\b", self.binaries[op.code].ptx or "")
        is_input = self.storages[symbol.source.storage].role == "input"
        return bool(is_constant) and is_input and all(symbol in other.symbols for other in launches)

    @property
    def calls_python(self) -> bool:
        """Whether the plan has a `Call` step, or a native routine."""
        return any(isinstance(op, CallOp) for op in leaves(self.ops))

    @property
    def may_keep_state(self) -> bool:
        """Whether the plan could cache an answer between runs, in Python or in a `__device__` variable."""
        has_call = any(type(op) is CallOp for op in leaves(self.ops))
        return has_call or any(_uses_a_variable(binary.ptx or "") for binary in self.binaries.values())


def _uses_a_variable(ptx: str) -> bool:
    """Return whether PTX names a `__device__` variable outside its declaration.

    A Warp module that links MathDx declares dozens of its headers' constants as variables, and uses none of them.
    """
    names = (declaration["name"] for declaration in _VARIABLE.finditer(ptx))
    return any(ptx.count(name) > 1 for name in names if not name.startswith(_COMPILERS_CONSTANTS))


def cubin_runs_on(compiled: int, arch: int) -> bool:
    """Return whether a cubin runs on a GPU. It needs the same major architecture, and at least its minor one."""
    return compiled // 10 == arch // 10 and compiled <= arch


def leaves(ops: Sequence[Op]) -> Iterator[Leaf]:
    """Yield each step once, including the steps inside loops."""
    for op in ops:
        if isinstance(op, RepeatOp):
            yield from leaves(op.ops)
        else:
            yield op


def unroll(ops: Sequence[Op], is_set: Callable[[View], bool]) -> Iterator[Leaf]:
    """Yield the steps in the order in which they run.

    Run each step before asking for the next, because a loop's flag is read in between.
    """
    for op in ops:
        if not isinstance(op, RepeatOp):
            yield op
            continue
        for _ in range(op.limit):
            yield from unroll(op.ops, is_set)
            if op.flag and not is_set(op.flag):
                break
