"""An entry and all that it calls as one list of instructions, with its variables laid out."""

from dataclasses import dataclass, field, replace

from lab.formats.ptx import Address, Function, Instruction, Module, Name, Operand, Variable


@dataclass
class Flat:
    """`places` gives the space and offset of parameters and of shared and local variables."""

    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, str] = field(default_factory=dict)
    places: dict[str, tuple[str, int]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=lambda: {"param": 0, "shared": 0, "local": 0})
    globals: dict[str, Variable] = field(default_factory=dict)
    most_threads: int = 1024

    def place(self, name: str, space: str, variable: Variable) -> None:
        if name not in self.places:
            offset = -(-self.sizes[space] // variable.alignment) * variable.alignment
            self.places[name] = space, offset
            self.sizes[space] = offset + variable.size


def flatten(module: Module, symbol: str) -> Flat:
    entry = module.functions[symbol]
    flat = Flat(most_threads=entry.most_threads)
    for parameter in entry.parameters:
        flat.place(parameter.name, "param", parameter)
    _expand(flat, module, entry, {}, ())
    flat.instructions.append(Instruction("end"))
    used = {name.text for instruction in flat.instructions for name in names_in(instruction.operands)}
    declared = [variable for variable in module.variables if variable.name in used]
    flat.globals = {variable.name: variable for variable in declared if variable.space != "shared"}
    # Dynamic shared memory has no size here. It starts where the static variables end.
    for variable in sorted(declared, key=lambda v: (v.size == 0, -v.alignment)):
        if variable.space == "shared":
            flat.place(variable.name, "shared", variable)
    return flat


def names_in(operand: Operand) -> list[Name]:
    if isinstance(operand, tuple):
        return [name for part in operand for name in names_in(part)]
    base = operand.base if isinstance(operand, Address) else operand
    return [base] if isinstance(base, Name) else []


def _expand(flat: Flat, module: Module, function: Function, names: dict[str, str], callers: tuple[str, ...]) -> None:
    site = f"@{len(flat.instructions)}" if callers else ""
    names = names | {name: name + site for name in (*function.registers, *function.labels)}
    flat.registers |= {names[name]: kind for name, kind in function.registers.items()}
    for variable in function.variables:  # Without recursion, one frame per function is enough.
        names[variable.name] = f"{function.name}:{variable.name}"
        flat.place(names[variable.name], "shared" if variable.space == "shared" else "local", variable)
    labels_at: dict[int, list[str]] = {}
    for label, position in function.labels.items():
        labels_at.setdefault(position, []).append(names[label])

    def renamed(operand: Operand) -> Operand:
        if isinstance(operand, tuple):
            return tuple(map(renamed, operand))
        if isinstance(operand, Address) and isinstance(operand.base, Name):
            return Address(rename(operand.base), operand.offset)
        return rename(operand) if isinstance(operand, Name) else operand

    def rename(name: Name) -> Name:
        return Name(names.get(name.text, name.text), name.offset, name.negated)

    for position, old in enumerate(function.instructions):
        flat.labels |= dict.fromkeys(labels_at.get(position, ()), len(flat.instructions))
        new = Instruction(old.opcode, old.modifiers, tuple(map(renamed, old.operands)), old.guard and rename(old.guard))
        if old.opcode == "call":
            _call(flat, module, new, (*callers, function.name))
        elif old.opcode == "ret" and callers:
            flat.instructions.append(Instruction("bra", (), (Name(f"return{site}"),), new.guard))
        elif old.opcode == "brx":
            table = function.tables[names_in(old.operands[1])[0].text]
            flat.instructions.append(replace(new, operands=(new.operands[0], *(Name(names[t]) for t in table))))
        else:
            flat.instructions.append(new)
    ends = [*labels_at.get(len(function.instructions), ()), f"return{site}"]
    flat.labels |= dict.fromkeys(ends, len(flat.instructions))


def _call(flat: Flat, module: Module, call: Instruction, callers: tuple[str, ...]) -> None:
    at, target = next((i, operand) for i, operand in enumerate(call.operands) if isinstance(operand, Name))
    callee = module.functions.get(target.text)
    if callee is None or callee.name in callers or any(v.space == "reg" for v in callee.parameters + callee.results):
        what = "through a pointer" if target.text in flat.registers else f"to {target.text}"
        call_kind = "recursive call" if target.text in callers else "call"
        opcode = "trap" if target.text == "__assertfail" else f"{call_kind} {what}"
        flat.instructions.append(Instruction(opcode, guard=call.guard))
        return
    body, after = f"call@{len(flat.instructions)}", f"after@{len(flat.instructions)}"
    skip = call.guard and replace(call.guard, negated=not call.guard.negated)
    flat.instructions.append(Instruction("bra", (), (Name(after if skip else body),), skip))
    flat.labels[body] = len(flat.instructions)
    given = names_in(call.operands[:at]) + names_in(call.operands[at + 1 :])
    formal = (callee.results if at else []) + callee.parameters
    _expand(flat, module, callee, {f.name: g.text for f, g in zip(formal, given, strict=True)}, callers)
    flat.labels[after] = len(flat.instructions)
