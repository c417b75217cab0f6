"""The one function that decides whether a case is right, for `run`, `check`, `tune`, `capture` and `--swap`."""

from lab.checking.kept_state import check_kept_state
from lab.checking.outputs import check_trials
from lab.checking.stale_output import OtherInputs, check_on_other_inputs
from lab.checking.verification import Verification
from lab.checking.weak_checks import weak_check_warnings
from lab.devices.base import LoadedProgram
from lab.model.hazards import describe_hazards, unwaived
from lab.model.platform import Gpu
from lab.model.problem import Problem

_REPEATS = 16  # How often a plan that may keep state is run again, in case it is right only at first.


def verify(
    loaded: LoadedProgram,
    problem: Problem | None,
    other_inputs: OtherInputs | None = None,
    once: bool = False,
    simulated_gpu: Gpu | None = None,
) -> Verification:
    """Run a program, and decide whether it is right. Afterwards `loaded.report` holds what the device observed.

    A trial is one run, before which outputs and scratch are filled with poison. The device decides how many there are.
    An allowance is the absolute error that one output element may have.

    A program is right if all of these hold:
    - It has no hazard that its author did not waive.
    - In every trial its outputs are within their allowances, its inputs are unchanged and it stays in its buffers.
    - It gives the same bits in every trial, if it claims to be deterministic.
    - If it can keep state between runs, it stays right when it is run again, and when it gets other inputs.

    Args:
        loaded: The program on its device.
        problem: The expected outputs. A launch of a captured application has none, so only its hazards count.
        other_inputs: How to build the program for other inputs. A pack cannot do that, and passes None.
        once: Run a single trial. This is for a program in an application's memory, and for a check after timing.
        simulated_gpu: The GPU that `check_kept_state` simulates. Without one, that check is skipped.
            It runs every block many times, so it is also skipped if only a sample of the blocks has run.
    """
    program = loaded.program
    result = _verify_on(loaded, problem, once)
    if problem and program.may_keep_state and not once and not result.mismatch:
        first_report = loaded.report  # Each of the runs below starts a new one.
        if other_inputs:
            result.mismatch = check_on_other_inputs(loaded, problem, other_inputs, _mismatch_in_one_trial)
        if simulated_gpu and not result.mismatch and not result.sampled:
            result.mismatch = check_kept_state(program, problem, simulated_gpu)
        if not result.mismatch:
            result.mismatch = _mismatch_when_repeated(loaded, problem)
        result.overran = loaded.overrun_storage() is not None
        loaded.report = first_report

    if result.mismatch:
        result.mismatch = " ".join([result.mismatch, *program.hints])
    else:
        warnings = weak_check_warnings(program, problem) if problem else []
        result.incomplete_check = " ".join(loaded.report.warnings)
        if result.incomplete_check:
            warnings.insert(0, f"Hazards were not checked. {result.incomplete_check}")
        result.warning = " ".join(warnings)
    return result


def _verify_on(loaded: LoadedProgram, problem: Problem | None, once: bool) -> Verification:
    """Check the hazards and the outputs of a program on one set of inputs."""
    if problem:
        result = check_trials(loaded, problem, once)
    else:
        loaded.run()
        result = Verification()
    report = loaded.report
    waivers = loaded.program.waivers

    # Hazards come first in the message, since they are usually the cause of a wrong output.
    hints = [hint for hint in report.hints if result.mismatch and hint not in result.mismatch]
    hazards = describe_hazards(unwaived(report.hazards, waivers))
    result.mismatch = " ".join(filter(None, [hazards, result.mismatch, *hints]))

    harmful = [hazard for hazard in report.hazards if not hazard.harmless]
    for waiver in waivers:
        if waived := [hazard for hazard in harmful if waiver.covers(hazard)]:
            result.remarks.append(f"Waived ({waiver.reason}): {describe_hazards(waived)}")
    # A few orders of threads cannot show that a race is harmless, or that there is none.
    if result.deterministic and (harmful or report.warnings):
        result.deterministic = None
    result.sampled = report.sampled
    if report.blocks.share < 1:
        result.blocks = report.blocks
        result.remarks.append(_describe_sample(loaded))
    return result


def _mismatch_in_one_trial(loaded: LoadedProgram, problem: Problem) -> str:
    return _verify_on(loaded, problem, once=True).mismatch


def _mismatch_when_repeated(loaded: LoadedProgram, problem: Problem) -> str:
    """Run a program many more times, and return the first mismatch, or an empty string."""
    for _ in range(_REPEATS):
        if mismatch := _mismatch_in_one_trial(loaded, problem):
            return f"It passes at first, and is wrong when it is run again: {mismatch}"
    return ""


def _describe_sample(loaded: LoadedProgram) -> str:
    """Return a sentence that says how much of a sampled program was checked."""
    report = loaded.report
    blocks = f"were looked for in {report.blocks.checked:,} of {report.blocks.total:,} blocks"
    if not report.sampled:
        return f"Hazards {blocks}, which include all those of each kernel's widest launch."
    masks = [mask for view in loaded.program.outputs.values() if (mask := loaded.computed_elements(view)) is not None]
    if not masks:
        return f"Partly checked: hazards {blocks}."
    checked = sum(int(mask.sum()) for mask in masks)
    total = sum(mask.size for mask in masks)
    return (
        f"Partly checked, as only a sample ran: hazards {blocks}, and the {checked:,} of {total:,} output elements "
        "that it wrote were checked."
    )
