"""A captured program's cost as a tree: by its NVTX ranges if it has any, and else by its functions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from lab.model.captures import Capture

_NEARLY_ALL = 0.95


@dataclass
class Branch:
    """A range or a function, with all that is launched within it. `own` are the kernels that it launches itself."""

    name: str
    cost: float = 0.0
    launches: int = 0
    branches: "dict[str, Branch]" = field(default_factory=dict)
    kernels: Counter[str] = field(default_factory=Counter)
    own: Counter[str] = field(default_factory=Counter)

    def walk(self, least: float, depth: int = 0) -> "Iterator[tuple[int, Branch]]":
        """Those below it that cost at least so much, each before its own, the costliest first.

        One that is nearly all of its caller says nothing new, and is passed over.
        """
        for branch in sorted(self.branches.values(), key=lambda each: -each.cost):
            if branch.cost >= least:
                passes_on = depth > 0 and branch.cost >= _NEARLY_ALL * self.cost
                if not passes_on:
                    yield depth, branch
                yield from branch.walk(least, depth + (not passes_on))


def has_ranges(capture: Capture) -> bool:
    """Whether the program names its own stages."""
    return any(caller.ranges for caller in capture.callers)


def tree_of(capture: Capture, by_ranges: bool) -> Branch:
    """Its root is the whole program."""
    root = Branch("all")
    for caller in capture.callers:
        path = [root]
        for name in caller.ranges or ["(no range)"] if by_ranges else caller.functions:
            path.append(path[-1].branches.setdefault(name, Branch(name)))
        for branch in path:
            branch.cost, branch.launches = branch.cost + caller.cost, branch.launches + caller.launches
            branch.kernels[caller.kernel] += caller.cost  # type: ignore[assignment]
        path[-1].own[caller.kernel] += caller.cost  # type: ignore[assignment]
    return root
