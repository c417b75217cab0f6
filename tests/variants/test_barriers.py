"""Each barrier of the built-in kernels is deleted in turn. A race must be reported within a few lines of it."""

import itertools
import linecache
import re
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from lab.formats.ptx import parse
from lab.model.buffers import Data
from lab.runner import catalog
from tests.support import ROOT, load

PLANS = [
    ("apply_ft", "subtree", {}),
    ("jtdaj", "staged", {}),
    ("jtdaj", "patches", {"model": "humanoid"}),
    ("solver_init", "fused", {"block_dim": 64}),
    ("solver_init", "fused_warp", {}),
    ("solver", "decomposed_full", {"block_dim": 64}),
]
NEAR = 12
BARRIER = re.compile(r"^\s*bar(?:rier)?\.(?:sync|warp\.sync)\b.*;", re.MULTILINE)


def without(binary, lines):
    """The kernel without the barriers that come from one line of source."""
    barriers = iter(barriers_of(binary))
    return msgspec.structs.replace(
        binary, ptx=BARRIER.sub(lambda m: "" if next(barriers) == lines else m[0], binary.ptx)
    )


def barriers_of(binary):
    instructions = itertools.chain(*(function.instructions for function in parse(binary.ptx).functions.values()))
    return [each.lines for each in instructions if BARRIER.match(f"{each} ;")]


def raced_lines(loaded, binaries, idle):
    """With `idle`, no world has a constraint, so that loops over them are skipped with their barriers."""
    storages = dict(loaded.program.storages)
    for name in {"nefc", "ngroup"} & storages.keys() if idle else ():
        storages[name] = replace(storages[name], data=Data(np.zeros(storages[name].shape, np.int32)))
    mutant = type(loaded)(replace(loaded.program, binaries=binaries, storages=storages), loaded.gpu)
    mutant.reset(0, inputs=True)
    mutant.run()
    return [line.split(":") for hazard in mutant.hazards if not hazard.harmless for line in hazard.lines]


@pytest.mark.parametrize(("name", "variant", "options"), PLANS)
def test_deleting_a_barrier_is_caught_at_its_line(name, variant, options):
    loaded, _ = load(
        catalog.family_in(name, name), variant, "ptx", **({"worlds": 4, "model": "three_humanoids"} | options)
    )
    binaries, escaped, deleted = loaded.program.binaries, [], 0
    assert not raced_lines(loaded, binaries, False) and not raced_lines(loaded, binaries, True)
    for key, binary in binaries.items():
        for lines in dict.fromkeys(barriers_of(binary)):
            mutated, deleted = binaries | {key: without(binary, lines)}, deleted + 1
            raced = raced_lines(loaded, mutated, False) or raced_lines(loaded, mutated, True)
            file, number = next(line for line in lines if line != lines[0] or ".cu" in line).split(":")
            if not any(other == file and abs(int(at) - int(number)) <= NEAR for other, at in raced):
                escaped.append(linecache.getline(str(ROOT / "variants/rigid" / file), int(number) + 1).strip() or lines)
    # In `block_sum`, the first barrier guards against reads that its callers here have already waited for.
    assert deleted and set(escaped) <= {"share(lane, value)"}
