"""When threads may pass a barrier, a shuffle or a vote. Threads that have exited are not waited for."""

import numpy as np

from lab.errors import Unsupported
from lab.ptx.memory import Trap
from lab.ptx.threads import Group, Threads
from lab.ptx.translate import Code

Array = np.ndarray


class Attendance:
    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self.lanes = threads.lane_masks(np.arange(threads.count))
        self.per_block = np.bincount(threads.block)
        self.excused = np.zeros(threads.count, bool)

    def leave(self, index: Array) -> None:
        self.lanes &= ~self.threads.lane_masks(index)
        self.per_block -= np.bincount(self.threads.block[index], minlength=len(self.per_block))

    def may_pass(self, group: Group, code: Code) -> Array:
        if code.members:
            return self._lanes_met(group, code, group.present) | self.excused[group.index]
        arrived = np.bincount(self.threads.block[group.index])
        return self._block_met(group, code, arrived) | self.excused[group.index]

    def _lanes_met(self, group: Group, code: Code, present: Array) -> Array:
        assert code.members
        return code.members(group) & self.lanes[self.threads.wave[32][group.index]] & ~present == 0

    def _block_met(self, group: Group, code: Code, arrived: Array) -> Array:
        block = self.threads.block[group.index]
        return arrived[block] >= np.minimum(self.per_block[block], code.barrier[1](group) if code.barrier[1:] else 1024)

    def excuse(self, stalled: list[tuple[Group, Code]]) -> bool:
        """Let through those who wait for each other at different instructions, where a GPU does."""
        threads = self.threads
        syncing = [(g, code) for g, code in stalled if code.members and code.block.instructions[0].opcode == "bar"]
        present = sum(threads.lane_masks(group.index) for group, _ in syncing)
        for group, code in syncing:
            self.excused[group.index] = self._lanes_met(group, code, np.asarray(present)[threads.wave[32][group.index]])
        by_number: dict[int, list[tuple[Group, Code]]] = {}
        for group, code in stalled:
            if code.barrier and "red" not in code.block.instructions[0].modifiers:
                by_number.setdefault(int(code.barrier[0](group)[0]), []).append((group, code))
        for together in by_number.values():
            arrived = sum(np.bincount(threads.block[g.index], minlength=len(self.per_block)) for g, _ in together)
            for group, code in together:
                instruction = code.block.instructions[0]
                whole_warps = group.present == self.lanes[threads.wave[32][group.index]]
                aligned = instruction.opcode == "bar" or "aligned" in instruction.modifiers
                if whole_warps.all() or not aligned:
                    self.excused[group.index] = self._block_met(group, code, np.asarray(arrived))
        return bool(self.excused.any())

    def complaint(self, stalled: list[tuple[Group, Code]]) -> Exception:
        group, code = stalled[0]
        instruction = code.block.instructions[0]
        if code.members and len(stalled) > 1 and all(c.block.instructions[0].modifiers == instruction.modifiers for _, c in stalled):
            return Unsupported(f"'{instruction}' between lanes that are in different branches")
        return Trap(
            f"a barrier cannot complete: {self.threads.describe(group.index[0])} waits at '{instruction}' "
            "for threads that wait at another"
        )
