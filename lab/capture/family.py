"""The family of an extracted kernel. Its saved launches are the inputs, and what it wrote is the expected output."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import UsageError, unknown
from lab.formats.launches import Snapshot, read_launches
from lab.model.family import Family, sweep_of
from lab.model.tolerances import DEFAULT_TOLERANCE, captured_allowance
from lab.support import source_tracker

UnorderedLists = Mapping[tuple[str, ...], int]
"""For each group of outputs whose rows may come in any order, the axis of the rows."""

_IGNORED_ALLOWANCE = 1e300  # Any number passes. It is finite so that the check still warns that it proves little.


class Captured:
    """The kernel and the launches in a zip file that `extract` wrote. Pass `kernel` to `Launch` to run the original."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        source_tracker.track(Path(file))
        self.kernel, self._snapshots = read_launches(Path(file))

    def family(
        self,
        tolerance: float = float(DEFAULT_TOLERANCE),
        *,
        wider: Mapping[str, float] | None = None,
        unordered: UnorderedLists | None = None,
        ignored: Sequence[str] = (),
    ) -> Family:
        """Return a family whose axis `launch` selects one of the saved launches, counted from 1.

        Args:
            tolerance: The relative error allowed in a float that the kernel writes.
            wider: For some outputs, by name, a tolerance to use in place of `tolerance`.
            unordered: Groups of outputs whose rows may come in any order, each with the axis of its rows.
            ignored: Outputs in which any values pass.
        """
        from lab.capture.snapshots import saved_inputs  # It imports much more than `import lab` should.

        snapshots = self._snapshots
        outputs = {name for snapshot in snapshots for name in snapshot.after}
        for argument, names in {"wider": wider or {}, "ignored": ignored}.items():
            if misspelt := sorted(set(names) - outputs):
                raise UsageError(f"`{argument}`: {unknown('output', misspelt[0], outputs)}")

        def make(rng: np.random.Generator, launch: int = len(snapshots)) -> dict[str, Any]:
            if not 1 <= launch <= len(snapshots):
                raise UsageError(f"launch must be from 1 to {len(snapshots)}, not {launch}.")
            return saved_inputs(self.kernel, snapshots[launch - 1])

        family = Family(
            self.kernel.name,
            make,
            expected_outputs,
            tolerance,
            allowance=lambda snapshot: captured_allowances(snapshot, tolerance, unordered or {}, ignored, wider),
            unordered=unordered or {},
            replaces=self.kernel.name,
        )
        sweep_of(family)["launch"] = list(range(1, len(snapshots) + 1))
        return family


def expected_outputs(snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Return what the captured kernel left in the arrays that it writes. This is the family's reference."""
    return snapshot.after


def captured_allowances(
    snapshot: Snapshot,
    tolerance: float,
    unordered: UnorderedLists,
    ignored: Sequence[str] = (),
    wider: Mapping[str, float] | None = None,
    names: Collection[str] | None = None,
) -> dict[str, np.ndarray]:
    """Return the allowance of each element of a launch's outputs, or of those in `names`.

    The other arguments are `Captured.family`'s.
    An element that the kernel did not write must stay as it is, except in a written row of an unordered list.
    There its old value depends on where the row happened to land, so it is not checked.
    """
    outputs = {name: after for name, after in snapshot.after.items() if names is None or name in names}
    written = {
        name: snapshot.written[name] if name in snapshot.written else after != snapshot.before[name]
        for name, after in outputs.items()
    }
    tolerances = dict.fromkeys(outputs, tolerance) | dict(wider or {})
    allowances = {name: captured_allowance(after, written[name], tolerances[name]) for name, after in outputs.items()}
    for group, axis in unordered.items():
        listed = (group,) if isinstance(group, str) else group
        columns = [name for name in listed if name in outputs]
        row_masks = [written[name].any(axis=tuple(range(axis + 1, written[name].ndim))) for name in columns]
        if len({mask.shape for mask in row_masks}) == 1:  # A group whose rows do not match is refused later.
            is_written_row = np.logical_or.reduce(row_masks)
            for name in columns:
                allowance = allowances[name]
                allowance[is_written_row] = np.where(written[name][is_written_row], allowance[is_written_row], np.inf)
    return allowances | {name: np.maximum(allowances[name], _IGNORED_ALLOWANCE) for name in ignored if name in outputs}
