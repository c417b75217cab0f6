"""The scheduler. It always runs the lowest block at which threads stand, for all of those threads at once."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from lab.ptx.flow import EXIT
from lab.ptx.memory import Trap
from lab.ptx.threads import WAVES, Group, Threads
from lab.ptx.translate import Code, Kernel
from lab.ptx.waiting import Attendance

Array = np.ndarray
Queue = dict[int, list[Array]]

_MOST_TRIPS = 1 << 19
_MOST_THREAD_TRIPS = 1 << 30
_FRUITLESS_POLLS = 512


class Machine:
    """Threads run only while all of an earlier `turn` have finished or are waiting."""

    def __init__(self, kernel: Kernel, threads: Threads, turn: Array | None, check_time: Callable[[], None]) -> None:
        self.kernel, self.threads, self.turn, self.check_time = kernel, threads, turn, check_time
        self.attendance = Attendance(threads)
        self.ready: Queue = {}
        self.postponed: dict[int, Queue] = {}
        self.waiting: Queue = {}
        self.polling: Queue = {}
        self.trips: Counter[int] = Counter()
        self.issued = {width: np.zeros(threads.wave[width][-1] + 1, np.int64) for width in WAVES}
        self.thread_instructions = 0

    def run(self) -> None:
        self._resume(0, np.arange(self.threads.count))
        while self.ready or self._wake():
            at = min(self.ready)
            code = self.kernel.code[at]
            group = Group(self.threads, _merged(self.ready.pop(at) + self.waiting.pop(at, [])))
            if code.members or code.barrier:
                passing = self.attendance.may_pass(group, code)
                _put(self.waiting, at, group.index[~passing])
                group = Group(self.threads, group.index[passing])
            if group.size:
                self._advance(group, at)

    def _resume(self, at: int, index: Array) -> None:
        if self.turn is None:
            return _put(self.ready, at, index)
        for turn in np.unique(self.turn[index]):
            _put(self.postponed.setdefault(turn, {}), at, index[self.turn[index] == turn])
        return None

    def _advance(self, group: Group, at: int, once: bool = False) -> None:
        """Run a group for as long as it stays together and nobody is behind it, or with `once`, for one block."""
        blocks, issued = self.kernel.code, 0
        while True:
            code = blocks[at]
            for action, dead in code.actions:
                action(group)
                for name in dead:
                    group.pop(name, None)
            issued += code.length
            group.changed |= code.writes
            for latch in code.enters:
                self.trips[latch] = 0
            yields = code.block.is_latch and self._count_trip(group, at)
            splits = once or (self.turn is not None and bool(code.members or code.barrier))
            routes = _routes(group, code)
            at = routes[0][0]
            if len(routes) > 1 or at == EXIT or yields or splits or (self.ready and at >= min(self.ready)):
                break
            if (blocks[at].members or blocks[at].barrier) and not self.attendance.may_pass(group, blocks[at]).all():
                break
        self.thread_instructions += issued * group.size
        if self.threads.memory.tally:
            for width, waves in group.waves.items():
                self.issued[width][waves] += issued
        group.store(code.live_out, self.kernel.constant)
        for target, index in routes:
            if target == EXIT:
                self.attendance.leave(index)
            elif splits:
                self._resume(target, index)
            else:
                _put(self.polling if yields else self.ready, target, index)

    def _count_trip(self, group: Group, latch: int) -> bool:
        """Whether the loop should let others run, since it may be waiting for them."""
        trips = self.trips[latch] = self.trips[latch] + 1
        self.check_time()
        if trips > _MOST_TRIPS or trips * group.size > _MOST_THREAD_TRIPS:
            raise Trap(f"endless loop: {self.threads.describe(group.index[0])} is still in it after {trips} trips")
        return trips > _FRUITLESS_POLLS and self.kernel.code[latch].block.polls

    def _wake(self) -> bool:
        """With nobody ready, find who can go on. False when all have exited."""
        if self.postponed:
            self.ready = self.postponed.pop(min(self.postponed))
            return True
        stalled = {
            at: (Group(self.threads, _merged(parts)), self.kernel.code[at]) for at, parts in self.waiting.items()
        }
        free = [at for at, pair in stalled.items() if self.attendance.may_pass(*pair).any()]
        if free:
            self.ready = {at: self.waiting.pop(at) for at in free}
        elif stalled and (passing := self.attendance.met_apart(stalled)):
            for at, met in passing.items():
                index = _merged(self.waiting.pop(at))
                _put(self.waiting, at, index[~met])
                self._advance(Group(self.threads, index[met]), at, once=True)
            return bool(self.ready) or self._wake()
        elif stalled and not self.polling:
            raise self.attendance.complaint(stalled)
        else:
            self.ready, self.polling = self.polling, {}
        return bool(self.ready)


def _routes(group: Group, code: Code) -> list[tuple[int, Array]]:
    successors = code.block.successors
    if code.choose is None:
        return [(successors[0], group.index)]
    choice = code.choose(group)
    if choice.dtype == bool:
        falling = np.count_nonzero(choice)
        if falling in (0, len(choice)):
            return [(successors[bool(falling)], group.index)]
        return [(successors[0], group.index[~choice]), (successors[1], group.index[choice])]
    return [(successors[n], group.index[group.spread(choice) == n]) for n in np.unique(choice)]


def _put(queue: Queue, at: int, index: Array) -> None:
    if len(index):
        queue.setdefault(at, []).append(index)


def _merged(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
