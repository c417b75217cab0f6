"""Decides which launches go to a replacement, and collects the chains of launches that one replaces together.

Whether a chain is complete is known only at its last launch. So its earlier launches run as they are, and are held
back from the results. If the last one follows, they are undone. Otherwise they are recorded after all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.capture.launch import DeviceState
from lab.capture.snapshots import ArgumentMemory
from lab.capture.swap.swap import Swap, unwritten_marks
from lab.capture.task import Replacement, kernel_stem
from lab.formats.replacements import write_replacements
from lab.warp_adapter.kernel_launch import KernelLaunch


class SavedMemory:
    """A copy of the arrays of a launch, with the marks of their unwritten bytes."""

    def __init__(self, state: DeviceState, launch: KernelLaunch) -> None:
        self.state = state
        self.memory = ArgumentMemory(state.device, state.allocations, launch)
        self.contents = self.memory.read(state.device)
        self.marks = unwritten_marks(state, self.memory)

    def restore(self) -> None:
        self.memory.write(self.state.device, self.contents)
        for name, size in self.memory.sizes.items():
            if size:
                self.state.unwritten.set_marks(self.memory.addresses[name], size, self.marks.get(name))


@dataclass
class HeldLaunch:
    """A launch that has run, and that may be followed by the rest of its chain."""

    launch: KernelLaunch
    swap: Swap
    is_profiled: bool
    before: SavedMemory
    record: Callable[[], None]  # Adds it to the results.


class Swaps:
    """A program's replacements, and the chain of launches that has begun, if one has."""

    def __init__(self, replacements: Sequence[Replacement]) -> None:
        self.all = [Swap(replacement) for replacement in replacements]
        self.held: list[HeldLaunch] = []

    def may_replace(self, name: str) -> bool:
        """Return whether some kernel of this name, with or without a number, has a replacement."""
        return any(kernel_stem(kernel) == name for swap in self.all for kernel in swap.replacement.kernels)

    def for_launch(self, launch: KernelLaunch, is_profiled: bool) -> Swap | None:
        """Return the swap whose chain a launch continues or begins, if there is one. Any other chain ends here."""
        name = launch.kernel.name
        if self.held:
            previous = self.held[-1]
            replacement = previous.swap.replacement
            if previous.is_profiled == is_profiled and replacement.may_follow(previous.launch.kernel.name, name):
                return previous.swap
            self.end_chain()
        return next((swap for swap in self.all if swap.replacement.position_of(name) == 0 and swap.is_active), None)

    def end_chain(self) -> None:
        """Record the held launches as they ran, since no replacement stands for them."""
        held, self.held = self.held, []
        if held:
            held[0].swap.verified.leave_alone(held[0].launch)
        for each in held:
            each.record()

    def undo_held(self) -> list[KernelLaunch]:
        """Put the memory back as it was before the held launches, and return them."""
        for each in reversed(self.held):
            each.before.restore()
        return [each.launch for each in self.held]

    def drop_held(self) -> None:
        """Forget the held launches, since a replacement has done their work."""
        self.held = []

    def write_verified(self, folder: Path, arch: int) -> None:
        """Store the programs that have passed, for `export`, if any replacement has run."""
        if used := [swap for swap in self.all if swap.record.launches]:
            binaries = {key: binary for swap in used for key, binary in swap.verified.binaries.items()}
            write_replacements(folder, arch, [swap.verified.to_store(swap.record) for swap in used], binaries)
