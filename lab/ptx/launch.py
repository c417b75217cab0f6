"""One kernel launch: its grid cut into chunks of blocks, in a chosen order of threads."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lab.errors import Fault, Unsupported
from lab.formats.ptx import Variable, number
from lab.ptx.machine import Machine
from lab.ptx.memory import Memory, Trap
from lab.ptx.operands import literal, register_type
from lab.ptx.rules import TYPES, U32, U64
from lab.ptx.threads import SPECIAL, Threads
from lab.ptx.translate import Kernel

Array = np.ndarray
_CHUNK_THREADS = 16384
_MOST_SHARED_BYTES = 227 * 1024


def _coin(threads: Threads) -> Array:
    return np.random.RandomState(1).randint(2, size=threads.count)


def _block_turn(threads: Threads) -> Array:
    """The first block, the odd ones, the even ones, the last: neighbours and both ends are kept apart."""
    return np.where(threads.block == threads.block[-1], 3, np.where(threads.block == 0, 0, 2 - threads.block % 2))


@dataclass(frozen=True)
class Order:
    """One of the orders that a GPU is free to choose. Threads of a later `turn` let the earlier ones go first."""

    name: str
    turn: Callable[[Threads], Array] | None = None
    backwards: bool = False


NATURAL = Order("in order")
PERMUTATIONS = (
    Order("a random half of the threads first", _coin),
    Order("the other half first", lambda threads: 1 - _coin(threads), backwards=True),
    Order("odd warps first", lambda threads: 1 - threads.wave[32] % 2, backwards=True),
    Order("the first block first", _block_turn),
    Order("the last block first", lambda threads: 3 - _block_turn(threads), backwards=True),
)


@dataclass(frozen=True)
class Grid:
    blocks: tuple[int, int, int]
    block_dim: int
    shared_bytes: int


def launch(
    name: str,
    kernel: Kernel,
    grid: Grid,
    parameters: list[bytes],
    memory: Memory,
    order: Order,
    check_time: Callable[[], None],
) -> None:
    """Run the kernel, counting into `memory.tally` if there is one."""
    flat = kernel.flat
    shared = flat.sizes["shared"] + grid.shared_bytes
    if grid.block_dim > flat.most_threads or shared > _MOST_SHARED_BYTES or max(grid.blocks[1:]) > 65535:
        raise Fault(
            f"Kernel '{name}' cannot launch {grid.blocks} blocks of {grid.block_dim} threads with {shared} bytes of "
            f"shared memory. Its limits are {flat.most_threads} threads, {_MOST_SHARED_BYTES} bytes "
            "and 65535 blocks in y or z."
        )
    packed = bytearray(flat.sizes["param"])
    offsets = [offset for space, offset in flat.places.values() if space == "param"]
    for offset, data in zip(offsets, parameters, strict=True):
        packed[offset : offset + len(data)] = data
    blocks, per_chunk = np.arange(math.prod(grid.blocks)), max(_CHUNK_THREADS // grid.block_dim, 1)
    try:
        registers = _initial_registers(kernel, memory)
        for start in range(0, len(blocks), per_chunk)[:: -1 if order.backwards else 1]:
            check_time()
            threads = Threads(grid.blocks, grid.block_dim, blocks[start : start + per_chunk], memory)
            memory.begin(bytes(packed), shared, flat.sizes["local"], len(threads.blocks), threads.count)
            special = {n: np.atleast_1d(SPECIAL[n](threads)).astype(U32) for n in kernel.registers & SPECIAL.keys()}
            threads.registers = registers | special
            if order is not NATURAL:
                shuffled = np.random.RandomState(len(order.name)).permutation(threads.count)
                threads.rank = -np.arange(threads.count) if order.backwards else shuffled
            machine = Machine(kernel, threads, order.turn and order.turn(threads), check_time)
            with np.errstate(all="ignore"):
                machine.run()
            if tally := memory.tally:
                tally.flush()
                tally.add("thread_instructions", machine.thread_instructions)
                for width, issued in machine.issued.items():
                    total = tally.totals[width]
                    total.update(warps=len(issued), warp_instructions=int(issued.sum()))
                    total["longest_warp"] = max(total["longest_warp"], int(issued.max()))
    except Trap as trap:
        raise Fault(f"Kernel '{name}': {trap}.") from None
    except Unsupported as what:
        raise Unsupported(f"Kernel '{name}' uses {what}, which the ptx device does not execute.") from None


def _initial_registers(kernel: Kernel, memory: Memory) -> dict[str, Array]:
    """Poison, except that the name of a module's variable holds its address."""
    poison = {
        kind: np.array([memory.poison * 0x100000001], U64).astype(kind) for kind in TYPES.values() if kind.kind != "f"
    }
    registers = {name: poison[register_type(kernel.flat, name)] for name in kernel.registers}
    for name, variable in kernel.flat.globals.items():
        if (kernel, name) not in memory.named:
            contents = _initial_bytes(variable)
            region = memory.allocate((kernel, name), f"'{name}'", max(variable.size, len(contents)), variable.space)
            region.bytes[: len(contents)] = contents
        registers[name] = np.array([memory.named[kernel, name].address], U64)
    return registers


def _initial_bytes(variable: Variable) -> Array:
    words = variable.initial.replace("{", " ").replace("}", " ").replace(",", " ").split()
    try:
        return np.frombuffer(
            b"".join(literal(number(word), TYPES[variable.kind]).tobytes() for word in words), np.uint8
        )
    except ValueError:
        raise Unsupported(f"a variable that is initialised with addresses ({variable.name})") from None
