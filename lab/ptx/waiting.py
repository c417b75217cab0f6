"""When threads may pass a barrier, a shuffle or a vote. Threads that have exited are not waited for."""

from typing import Any

import numpy as np

from lab.errors import Unsupported
from lab.formats.ptx import Instruction
from lab.ptx.memory import Trap
from lab.ptx.threads import Group, Threads
from lab.ptx.translate import Code

Array = np.ndarray
Stalled = dict[int, tuple[Group, Code]]


def _of(code: Code) -> Instruction:
    return code.block.instructions[0]


class Attendance:
    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self.lanes = threads.lane_masks(np.arange(threads.count))
        self.per_block = np.bincount(threads.block)

    def leave(self, index: Array) -> None:
        self.lanes &= ~self.threads.lane_masks(index)
        self.per_block -= np.bincount(self.threads.block[index], minlength=len(self.per_block))

    def may_pass(self, group: Group, code: Code) -> Array:
        if code.members:
            return self._lanes_met(group, code, group.present)
        arrived = np.bincount(self.threads.block[group.index])
        return self._block_met(group, code, arrived)

    def _lanes_met(self, group: Group, code: Code, present: Array) -> Array:
        assert code.members
        members = code.members(group)
        if (outside := members >> self.threads.lane[group.index] & 1 == 0).any():
            thread = self.threads.describe(group.index[outside.argmax()])
            raise Trap(f"{thread} executes '{_of(code)}' with a mask that leaves it out")
        return members & self.lanes[self.threads.wave[32][group.index]] & ~present == 0

    def _block_met(self, group: Group, code: Code, arrived: Array) -> Array:
        block = self.threads.block[group.index]
        return arrived[block] >= np.minimum(self.per_block[block], code.barrier[1](group) if code.barrier[1:] else 1024)

    def met_apart(self, stalled: Stalled) -> dict[int, Array]:
        """The threads that wait for each other at different instructions, where a GPU lets them pass."""
        threads, passing = self.threads, {}
        syncing = {at: pair for at, pair in stalled.items() if pair[1].members and _of(pair[1]).opcode == "bar"}
        present: Any = np.sum(
            [threads.lane_masks(group.index) for group, _ in syncing.values()], axis=0, dtype=np.uint32
        )
        for at, (group, code) in syncing.items():
            passing[at] = self._lanes_met(group, code, present[threads.wave[32][group.index]])
        arrived: dict[int, Array] = {}
        barriers = {at: pair for at, pair in stalled.items() if pair[1].barrier and "red" not in _of(pair[1]).modifiers}
        for group, code in barriers.values():
            number = int(code.barrier[0](group)[0])
            arrived[number] = np.bincount(threads.block[group.index], minlength=len(self.per_block)) + arrived.get(
                number, 0
            )
        for at, (group, code) in barriers.items():
            whole_warps = group.present == self.lanes[threads.wave[32][group.index]]
            if whole_warps.all() or not (_of(code).opcode == "bar" or "aligned" in _of(code).modifiers):
                passing[at] = self._block_met(group, code, arrived[int(code.barrier[0](group)[0])])
        return {at: met for at, met in passing.items() if met.any()}

    def complaint(self, stalled: Stalled) -> Exception:
        group, code = next(iter(stalled.values()))
        instruction = _of(code)
        if (
            code.members
            and len(stalled) > 1
            and all(str(_of(other)) == str(instruction) for _, other in stalled.values())
        ):
            return Unsupported(f"'{instruction}' between lanes that are in different branches")
        return Trap(
            f"a barrier cannot complete: {self.threads.describe(group.index[0])} waits at '{instruction}' "
            "for threads that wait at another"
        )
