"""Takes from a program what an exported module needs of it."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
import numpy as np

from kernel_lab_client.exported.guards import contents_hash
from lab.errors import Unsupported
from lab.formats.replacements import FrozenProgram
from lab.model.buffers import Data
from lab.model.program import CallOp, CopyOp, FillOp, KernelOp, Op, Program, RepeatOp

_MAX_STEPS = 10_000


def freeze(program: Program, arguments: Collection[str]) -> FrozenProgram:
    """Return a program without the storages that its caller supplies. Raise `Unsupported` if it cannot be exported."""
    if any(storage.pointers for storage in program.storages.values()):
        raise Unsupported("It follows pointers that are stored in memory, such as those of a mesh.")
    frozen = FrozenProgram([], {}, {}, {}, [], program.may_keep_state, program.multiprocessors)
    for name, storage in program.storages.items():
        if name in arguments:
            continue
        if storage.role == "input" and storage.data:
            frozen.tables[name] = _bytes_of(storage.data)
            continue
        frozen.scratch[name] = storage.nbytes
        if storage.data:
            frozen.kept[name] = _bytes_of(storage.data)
    for op in unrolled(program.ops):
        frozen.ops.append(_without_constants(op, program, frozen) if isinstance(op, KernelOp) else op)
    return frozen


def unrolled(ops: Sequence[Op]) -> Iterator[KernelOp | FillOp | CopyOp]:
    """Yield the steps in the order in which they run. Raise `Unsupported` if that needs the host."""
    for op in ops:
        if isinstance(op, CallOp):
            raise Unsupported(f"Its step '{op.name}' calls Python or a native routine. Only GPU code can be exported.")
        if not isinstance(op, RepeatOp):
            yield op
            continue
        if op.flag:
            raise Unsupported("It has a `Repeat` with a flag, which the host would have to read in every iteration.")
        body = list(unrolled(op.ops))
        if len(body) * op.limit > _MAX_STEPS:
            raise Unsupported(f"It has a `Repeat` of over {_MAX_STEPS:,} steps.")
        yield from body * op.limit


def _without_constants(op: KernelOp, program: Program, frozen: FrozenProgram) -> KernelOp:
    """Return a launch without the symbols that a table sets once and for all, and add those to `frozen`."""
    symbols = []
    for symbol in op.symbols:
        frozen.has_variables = True
        source = symbol.source
        is_whole_table = source.storage in frozen.tables and source.nbytes == frozen.tables[source.storage].size
        if not (is_whole_table and program.is_set_once(op, symbol)):
            symbols.append(symbol)
        elif (constant := (op.code, symbol.name, source.storage)) not in frozen.constants:
            frozen.constants.append(constant)
    return msgspec.structs.replace(op, symbols=symbols)


def hash_of(data: Data) -> str:
    """Return the hash with which an exported module compares an array's contents."""
    return contents_hash(_bytes_of(data).tobytes())


def _bytes_of(data: Data) -> np.ndarray:
    return np.ascontiguousarray(data.expand()).reshape(-1).view(np.uint8)
