"""A plan after lowering: binaries, grids and parameter bytes. Devices run programs, and packs store them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from lab.model.buffers import Buffer, Storage
from lab.support.cache import digest


class Figures(msgspec.Struct, frozen=True):
    """What NVIDIA's tools say of one compiled kernel. `hash` ignores names and line numbers."""

    name: str
    hash: str
    arch: int
    ptx_instructions: int | None
    sass_instructions: int
    branches: int
    registers: int
    stack_bytes: int
    spill_bytes: int | None
    shared_bytes: int


class Binary(msgspec.Struct, frozen=True):
    """A kernel compiled for a GPU. `parameters` are the sizes that its entry declares."""

    symbol: str
    key: str
    ptx: str | None
    cubin: bytes
    sass: str
    parameters: list[int]
    figures: Figures


@dataclass(frozen=True)
class HostCode:
    """A Warp kernel compiled for the host. `owner` keeps its module loaded."""

    key: str
    function: Any
    owner: Any


class Parameter(msgspec.Struct, frozen=True):
    """The bytes of one kernel argument. Each pointer is (position in `data`, storage, offset into it)."""

    data: bytes
    alignment: int = 8
    pointers: tuple[tuple[int, str, int], ...] = ()

    def bound(self, addresses: Mapping[str, int]) -> bytes:
        data = bytearray(self.data)
        for position, storage, offset in self.pointers:
            data[position : position + 8] = (addresses[storage] + offset).to_bytes(8, "little")
        return bytes(data)


class View(msgspec.Struct, frozen=True):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, buffer: Buffer) -> "View":
        return cls(buffer.storage.name, buffer.offset, buffer.shape, buffer.strides, buffer.dtype.str)


class KernelOp(msgspec.Struct, frozen=True, tag="kernel"):
    name: str
    code: str
    grid: tuple[int, int, int]
    block: int
    shared_bytes: int
    parameters: list[Parameter]


class FillOp(msgspec.Struct, frozen=True, tag="fill"):
    name: str
    storage: str
    offset: int
    nbytes: int
    pattern: bytes


class CopyOp(msgspec.Struct, frozen=True, tag="copy"):
    name: str
    storage: str
    offset: int
    nbytes: int
    source: str
    source_offset: int


class RepeatOp(msgspec.Struct, frozen=True, tag="repeat"):
    ops: "list[KernelOp | FillOp | CopyOp | RepeatOp]"
    flag: View | None
    limit: int


@dataclass(frozen=True)
class CallOp:
    name: str
    key: str
    function: Callable[..., Any] = field(repr=False)
    args: Sequence[Any] = field(repr=False)


Leaf = KernelOp | FillOp | CopyOp | CallOp
Op = Leaf | RepeatOp


@dataclass(eq=False)
class Program:
    ops: list[Any] = field(default_factory=list)
    storages: dict[str, Storage] = field(default_factory=dict)
    binaries: dict[str, Binary] = field(default_factory=dict)
    host_code: dict[str, HostCode] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    diagnostics: dict[str, View] = field(default_factory=dict)
    deterministic: bool = False
    notes: list[str] = field(default_factory=list)
    sources: dict[str, int] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        """Covers code, scalars, grids, block sizes and inputs."""
        storages = [storage.key for storage in self.storages.values()]
        return digest(self.ops, storages, self.outputs, self.diagnostics, self.deterministic)

    @property
    def calls_python(self) -> bool:
        return any(isinstance(op, CallOp) for op in leaves(self.ops))


def runs_on(compiled: int, arch: int) -> bool:
    """A cubin runs on its own major architecture, from its own minor one up."""
    return compiled // 10 == arch // 10 and compiled <= arch


def leaves(ops: Sequence[Op]) -> Iterator[Leaf]:
    for op in ops:
        if isinstance(op, RepeatOp):
            yield from leaves(op.ops)
        else:
            yield op


def unroll(ops: Sequence[Op], is_set: Callable[[View], bool]) -> Iterator[Leaf]:
    """The steps in the order in which they run. Run each before asking for the next: flags are read in between."""
    for op in ops:
        if not isinstance(op, RepeatOp):
            yield op
            continue
        for _ in range(op.limit):
            yield from unroll(op.ops, is_set)
            if op.flag and not is_set(op.flag):
                break
