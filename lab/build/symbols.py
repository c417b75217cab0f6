"""`__constant__` and `__device__` variables: which buffers fill them, and how kernels of one source come to share them.

Each kernel is loaded as a module of its own, so a variable that two of them use is copied from one to the other.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lab.errors import Fault, unknown
from lab.formats.ptx import Variable, initial_bytes, lasting_name, plain_name, qualified_name, variables_of
from lab.frontends.base import Lowered
from lab.model.buffers import Buffer, Data, is_contiguous
from lab.model.plan import Plan
from lab.model.program import Binary, Symbol, View
from lab.model.steps import Launch


@dataclass
class _Use:
    """A launch's variable, the buffer that it or an earlier launch of its source gave, and the launch's list."""

    identity: tuple[str, str]
    code: str
    variable: Variable
    given: Buffer | None
    into: list[Symbol]


def _names(variables: list[Variable], declared: list[str]) -> dict[str, str]:
    """For each variable's full name, its name in the source's text, which lacks any scope that a macro opens."""
    names = {name: name for name in declared}
    for full in (qualified_name(variable.name) for variable in variables):
        names[full] = max((name for name in declared if f"::{full}".endswith(f"::{name}")), key=len, default=full)
    return names


def _meant(written: str, names: dict[str, str], kernel: str) -> str:
    """Namespaces may be left out where only one variable fits."""
    name = written.removeprefix("::")
    fitting = {names[name]} if name in names else {names[full] for full in names if full.endswith(f"::{name}")}
    if not fitting:
        raise Fault(f"Kernel '{kernel}': {unknown('symbol', written, names)}")
    if len(fitting) > 1:
        raise Fault(f"Kernel '{kernel}': the symbol '{written}' may be {' or '.join(sorted(fitting))}. Write which.")
    return fitting.pop()


class Symbols:
    """Hears of each launch, and fills in their symbols when all are known. `view` enters a buffer in the program."""

    def __init__(self, plan: Plan, view: Callable[[Buffer], View]) -> None:
        self.plan, self.view = plan, view
        self.uses: list[_Use] = []
        self.waiting: dict[tuple[str, str], Buffer] = {}

    def of(self, step: Launch, lowered: Lowered) -> list[Symbol]:
        """The list that `settle` fills for this launch."""
        ptx = lowered.code.ptx if isinstance(lowered.code, Binary) and lowered.module else None
        variables = variables_of(ptx or "")
        names = _names(variables, lowered.declared() if step.symbols or self.waiting else [])
        for written, value in step.symbols.items():
            name = _meant(written, names, lowered.name)
            self.waiting[lowered.module, name] = self._buffer(name.rpartition("::")[2], value)
        into: list[Symbol] = []
        filed = [names[qualified_name(variable.name)] for variable in variables]
        for name, variable in zip(filed, variables, strict=True):
            identity, key = (lowered.module, lasting_name(variable.name)), (lowered.module, name)
            if key in self.waiting and filed.count(name) > 1:
                raise Fault(f"Kernel '{lowered.name}' has several variables called '{name}'. Give each its own name.")
            # As after cudaMemcpyToSymbol, constant data stays set. Other data is the kernel's to change.
            buffer = (self.waiting.get if variable.space == "const" else self.waiting.pop)(key, None)
            if buffer is not None and (size := buffer.size * buffer.dtype.itemsize) > variable.size:
                raise Fault(f"The symbol '{name}' has {variable.size} bytes, but got {size}, of {buffer.dtype}.")
            self.uses.append(_Use(identity, lowered.code.key, variable, buffer, into))
        return into

    def _buffer(self, name: str, value: object) -> Buffer:
        if not isinstance(value, Buffer):
            if isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject:
                raise Fault(
                    f"The symbol '{name}' holds a pointer, and symbols take only numbers. "
                    "Pass the struct or the buffer as an argument of the kernel."
                )
            if not isinstance(value, np.ndarray | np.generic):
                raise Fault(f"The symbol '{name}' needs a buffer or a NumPy value, whose type is known, not {value!r}.")
            array = np.ascontiguousarray(value).reshape(-1)
            value = self.plan.allocate(name, array.shape, array.dtype, "input", Data(array))
        if not is_contiguous(value):
            raise Fault(f"The symbol '{name}' needs a buffer without gaps.")
        return value

    def settle(self) -> None:
        """Say for each launch what is copied into its variables before it, and out of them after it."""
        users = Counter(identity for identity, _ in {(use.identity, use.code) for use in self.uses})
        homes: dict[tuple[str, str], Buffer] = {}
        for use in self.uses:
            is_mutable = use.variable.space != "const"
            if is_mutable and use.given is not None and use.given.storage.role != "input":
                homes[use.identity] = use.given
            elif is_mutable and users[use.identity] > 1 and use.identity not in homes:
                initial = np.frombuffer(initial_bytes(use.variable), np.uint8)
                homes[use.identity] = self.plan.allocate(
                    plain_name(use.variable.name), initial.shape, np.uint8, "kept", Data(initial)
                )
            home = homes.get(use.identity)
            origin = home if use.given is None else use.given
            if origin is not None:
                use.into.append(Symbol(use.variable.name, self.view(origin), None if home is None else self.view(home)))
