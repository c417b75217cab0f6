"""Turns a frozen program into the plan that an exported module holds."""

import base64
import functools
import re
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from kernel_lab_client.exported.plans import CopyStep, FillStep, LaunchStep, Parameter, Plan
from lab.errors import UsageError
from lab.formats.replacements import FrozenProgram, ScalarSlot
from lab.model.program import Binary, CopyOp, FillOp, KernelOp
from lab.toolchain import toolkit
from lab.toolchain.binary import assemble
from lab.toolchain.lines import without_line_info

_HELPERS = Path(__file__).parents[1] / "devices" / "cuda" / "helpers.ptx"
_FILL_BLOCK = 256


class Blob(str):
    """Bytes as the compressed text that `decode_blob` reads. A module holds each distinct one once."""


def blob_of(data: bytes) -> Blob:
    """Return the text for some bytes."""
    return Blob(base64.b64encode(zlib.compress(data)).decode())


def plan_of(
    frozen: FrozenProgram, binaries: Mapping[str, Binary], arch: int, slots: Mapping[str, Sequence[ScalarSlot]]
) -> Plan:
    """Return the plan of a program. `slots` says where it takes each scalar that may vary."""
    tables = {name: blob_of(contents.tobytes()) for name, contents in frozen.tables.items()}
    initial: dict[str, str] = {name: blob_of(contents.tobytes()) for name, contents in frozen.kept.items()}
    variables: dict[str, tuple[str, str]] = {}

    def variable(code: str, symbol: str) -> str:
        """Add a variable of a kernel's module, and return the name of its buffer."""
        name = f"{symbol} of {code}"
        variables[name] = _image_of(binaries[code], arch), symbol
        return name

    def steps_of(number: int, op: KernelOp | FillOp | CopyOp) -> Iterator[LaunchStep | FillStep | CopyStep]:
        """Yield the steps for an op, which for a launch include the copies of its symbols."""
        match op:
            case CopyOp(nbytes=0) | FillOp(nbytes=0):
                pass
            case CopyOp():
                yield CopyStep((op.storage, op.offset), op.nbytes, (op.source, op.source_offset))
            case FillOp() if len(set(op.pattern)) == 1:
                yield FillStep((op.storage, op.offset), op.nbytes, op.pattern[0])
            case FillOp():
                pattern = f"pattern of step {number}"
                tables[pattern] = blob_of(op.pattern)
                yield _fill_by_kernel(op, pattern, arch)
            case KernelOp():
                for symbol in op.symbols:
                    source = symbol.source
                    yield CopyStep((variable(op.code, symbol.name), 0), source.nbytes, (source.storage, source.offset))
                scalars = [(name, slot[1], slot[2]) for name, own in slots.items() for slot in own if slot[0] == number]
                yield _launch_step(op, binaries[op.code], arch, scalars)
                for symbol in op.symbols:
                    if back := symbol.copy_back:
                        yield CopyStep((back.storage, back.offset), back.nbytes, (variable(op.code, symbol.name), 0))

    steps = tuple(step for number, op in enumerate(frozen.ops) for step in steps_of(number, op))
    initial |= {variable(code, symbol): tables[table] for code, symbol, table in frozen.constants}
    return Plan(
        arch, steps, frozen.multiprocessors or 0, {**tables}, frozen.scratch, variables, initial, frozen.has_variables
    )


def _launch_step(op: KernelOp, binary: Binary, arch: int, scalars: Sequence[tuple[str, int, int]]) -> LaunchStep:
    """Return a launch. Each of `scalars` is a name, the number of a parameter and an offset in that."""
    parameters = tuple(
        Parameter(
            parameter.data,
            tuple((position, (storage, offset)) for position, storage, offset in parameter.pointers),
            tuple((position, name) for name, at, position in scalars if at == number),
        )
        for number, parameter in enumerate(op.parameters)
    )
    return LaunchStep(_image_of(binary, arch), binary.symbol, op.grid, op.block_shape, op.shared_bytes, parameters)


def _fill_by_kernel(op: FillOp, pattern: str, arch: int) -> LaunchStep:
    """Return the launch that fills with the table `pattern`. It is the kernel with which the lab times such a fill."""
    width = 1 if (op.offset | len(op.pattern)) % 4 else 4
    items = op.nbytes // width

    def number(value: int) -> Parameter:
        return Parameter(value.to_bytes(8, "little"))

    target = Parameter(bytes(8), ((0, (op.storage, op.offset)),))
    source = Parameter(bytes(8), ((0, (pattern, 0)),))
    parameters = target, number(items), source, number(len(op.pattern) // width), number(width)
    image = _image_of(assemble("fill", "fill", _HELPERS.read_text(), arch), arch)
    return LaunchStep(image, "fill", (-(-items // _FILL_BLOCK), 1, 1), (_FILL_BLOCK, 1, 1), 0, parameters)


def _image_of(binary: Binary, arch: int) -> Blob:
    return _fat_binary(binary.cubin, re.sub(r"//.*", "", without_line_info(binary.ptx or "")), arch)


@functools.cache
def _fat_binary(cubin: bytes, ptx: str, arch: int) -> Blob:
    """Return an image with the machine code, which a GPU runs, and with the PTX, which `capture` runs without one."""
    if not ptx:
        return blob_of(cubin)
    target = f"{arch}a" if re.search(rf"^\.target sm_{arch}a", ptx, re.MULTILINE) else str(arch)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        Path(folder, "kernel.ptx").write_text(ptx)
        images = [
            f"--image3=kind={kind},sm={target},file=kernel.{suffix}"
            for kind, suffix in (("elf", "cubin"), ("ptx", "ptx"))
        ]
        command = [
            str(toolkit.program("nvcc").with_name("fatbinary")),
            "--64",
            "--compress=false",
            "--create=image",
            *images,
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise UsageError(f"fatbinary failed: {done.stderr.strip()}")
        return blob_of(Path(folder, "image").read_bytes())
