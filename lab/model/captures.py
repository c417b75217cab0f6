"""What `capture` saw of a program. The costs of its kernels are in the case that holds this, as those of steps are."""

from typing import Literal

from msgspec import Struct


class CapturedKernel(Struct, omit_defaults=True):
    """A kernel, or other work on the GPU. One that is `skipped` ran, and is unaccounted for.

    `place` is its `file:line`. `atomics` are those whose order can change its results, and `sampled` says that those
    and hazards were looked for in only some of its blocks. `unsaved` says why `extract` has none of its launches.
    """

    name: str
    place: str = ""
    code: str = ""
    launches: int = 0
    status: Literal["ok", "wrong", "failed", "skipped"] = "ok"
    reason: str = ""
    atomics: list[str] = []
    sampled: bool = False
    unsaved: str = ""


class Caller(Struct, array_like=True):
    """The launches of one kernel from within the same NVTX `ranges` and `functions`, the outermost first."""

    ranges: tuple[str, ...]
    functions: tuple[str, ...]
    kernel: str
    launches: int = 0
    cost: float = 0.0


class Capture(Struct, omit_defaults=True):
    """Of the program's `launches` of kernels, those from `first` to `last` were watched. It ended with `exit`."""

    program: list[str]
    exit: int | None = None
    launches: int = 0
    first: int = 1
    last: int = 0
    kernels: list[CapturedKernel] = []
    callers: list[Caller] = []
    swapped: list[str] = []
