"""Plans that keep state between runs, and go wrong only in a later one."""

import numpy as np
import pytest
from msgspec.structs import replace

from lab import Call, CudaKernel, Launch
from lab.checking.verify import verify
from lab.devices.check_budget import CheckBudget, Decision
from lab.devices.simulator.policy import EveryBlock
from tests.lab.checking.test_check import double, right
from tests.support import checked, load

WRONG_FROM_THE_FOURTH_RUN = """
__device__ int runs;
__global__ void k(const float* x, float* y) {
    int i = blockIdx.x * 32 + threadIdx.x;
    y[i] = 2 * x[i];
    if (i == 0 && ++runs > 3) y[0] = 0;
}"""
# Thread 0 stores to an input that another warp reads. The input ends up with its old value.
RACES_IN_A_TALL_GRID = """
__global__ void k(volatile float* x, float* y) {
    float first = x[0];
    if (blockIdx.y == 0) y[threadIdx.x] = 2 * x[threadIdx.x] + 0 * first;
    if (threadIdx.x == 0 && blockIdx.y == 1) { x[0] = 0; x[0] = first; }
}"""


def launch_of(source, block_dim):
    return lambda a: [Launch(CudaKernel(source, "k"), len(a.x), [a.x, a.y], block_dim=block_dim)]


@pytest.mark.parametrize(
    ("variables", "statement", "may_keep_state"),
    [
        ("", "", False),
        ("__device__ float last[4];", "last[threadIdx.x % 4] = x[0];", True),
        ("__device__ int runs; __device__ int* counter = &runs;", "atomicAdd(counter, 1);", True),
        ("__device__ int runs__unnamed;", "atomicAdd(&runs__unnamed, 1);", True),
        ("", 'if (x[0] == 9) printf("%f", sinf(x[1]));', False),
        ("", "static int runs; atomicAdd(&runs, 1);", True),
    ],
)
def test_only_a_variable_that_the_code_uses_can_keep_state(variables, statement, may_keep_state):
    """Linking with MathDx leaves unused declarations like the one that is added here."""
    source = f"{variables} __global__ void k(const float* x, float* y) {{ y[threadIdx.x] = 0; {statement} }}"
    program = load(double, launch_of(source, 32), "ptx", n=32)[0].program
    unused = "\n.weak .global .align 4 .u32 _ZN2wp8capacityE = 1;\n"
    for name, binary in program.binaries.items():
        program.binaries[name] = replace(binary, ptx=binary.ptx + unused)
    assert program.may_keep_state == may_keep_state


def test_a_write_out_of_bounds_in_a_late_run_is_marked_as_one():
    runs = []

    def overrun_late(y):
        runs.append(None)
        if len(runs) > 8:
            np.lib.stride_tricks.as_strided(y, (len(y) + 1,))[-1] = 0

    found = checked(double, lambda a: [*right(a), Call(overrun_late, [a.y])])
    assert "outside the buffer 'y'" in found.mismatch and found.overran


def test_a_sampled_program_is_repeated_too(monkeypatch):
    monkeypatch.setattr(CheckBudget, "decide", lambda *_: Decision.PARTLY_CHECKED)
    plan = launch_of(WRONG_FROM_THE_FOURTH_RUN, 32)
    first_run = verify(*load(double, plan, "predict:h100", n=32 * 512), once=True)
    assert (first_run.mismatch, first_run.sampled) == ("", "hazards")
    assert "y[0] is 0" in checked(double, plan, "predict:h100", n=32 * 512).mismatch


def test_an_input_that_is_first_written_in_a_policys_rerun_is_tracked_for_races():
    class RunsTwice(EveryBlock):
        def launch(self, loaded, op, kernel):
            op = replace(op, grid=(1, 2, 1)) if self.wants_rerun else op
            self.wants_rerun = True
            return super().launch(loaded, op, kernel)

    loaded, problem = load(double, launch_of(RACES_IN_A_TALL_GRID, 64), "ptx", n=64)
    loaded.policy = RunsTwice()
    assert verify(loaded, problem, once=True).mismatch
    assert {(hazard.kind, hazard.buffer) for hazard in loaded.report.hazards} == {("race", "x")}
