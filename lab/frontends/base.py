"""What a front end is given, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lab.errors import Fault
from lab.model.family import LAUNCH_AXES
from lab.model.plan import Plan
from lab.model.program import Binary, HostCode, Parameter
from lab.model.steps import Launch


@dataclass
class Lowered:
    """A launch, ready to run. `lines` are those of each unit of source, and `suspicions` may explain a failure."""

    name: str
    code: Binary | HostCode
    grid: tuple[int, int, int]
    block: int
    shared_bytes: int
    parameters: list[Parameter]
    lines: dict[str, int]
    suspicions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Frontend:
    """One kind of kernel. `takes` names it in messages."""

    takes: str
    accepts: Callable[[Any], bool]
    lower: Callable[[Launch, Plan], Lowered]


def dim_of(step: Launch) -> tuple[int, ...]:
    """The launch's extent on each axis."""
    dim = tuple(int(n) for n in np.atleast_1d(step.dim))
    if min(dim) < 0:
        raise Fault(f"Cannot launch dim={dim}, which is negative.")
    return dim


def block_of(step: Launch, plan: Plan) -> int:
    """The threads of a block: the launch's own, or else the axis's."""
    block = step.block_dim or plan.block_dim or LAUNCH_AXES["block_dim"]
    if not 1 <= block <= 1024:
        raise Fault(f"Cannot launch blocks of {block}: a block has 1 to 1024 threads.")
    return block
