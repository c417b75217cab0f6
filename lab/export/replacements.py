"""Takes the replacements that passed from the result folder of a `capture --swap`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernel_lab_client.exported.launch_guards import ReplacementCase
from lab.errors import Fault, UsageError
from lab.export.module import Contents, Note
from lab.export.plans import plan_of
from lab.formats.replacements import REPLACEMENTS_FILE, VerifiedCase, VerifiedReplacement, read_replacements
from lab.formats.results import read_results
from lab.model.grades import Grade
from lab.model.results import CapturedRun, Results
from lab.runner.listener import Listener

_UNTESTED = (
    "The original wrote nothing in some launches, so those tested nothing. Capture a scene in which it has work."
)


def add_replacements(contents: Contents, folder: Path, listener: Listener) -> None:
    """Add a folder's replacements to a module, and tell the listener what is left out."""
    results = read_results(folder)
    row = _swapped_run(folder, results)
    stored = read_replacements(folder)
    items = []
    count = len(contents.replacements)
    for replacement in stored.replacements:
        cases = [case for case in replacement.cases if case.passes_with_writes]
        untested = [case.launches[0] for case in replacement.cases if not case.passes_with_writes]
        contents.left_alone |= {*replacement.left_alone, *((launch.fingerprint, launch.dim) for launch in untested)}
        for case in cases:
            plan = plan_of(case.program, stored.binaries, stored.arch, case.slots)
            contents.replacements.append(
                ReplacementCase(replacement.name, row.capture.warp, case.launches, case.buffers, plan)
            )
        subject = f"Some launches of '{replacement.name}' are" if cases else f"'{replacement.name}' is"
        limits = [f"{subject} left out. {reason}" for reason in [*replacement.omissions, *[_UNTESTED] * bool(untested)]]
        limits += _fixed_scalars(replacement.name, cases)
        for text in limits:
            listener.remark(text)
        if cases:
            items.append(" ".join(_describe(replacement, cases, row.grade)))
        items += limits
    if len(contents.replacements) == count:
        raise UsageError(f"No replacement in {folder} can be exported.")
    contents.notes.append(Note(_describe_run(row, results, stored.arch), items))


def _swapped_run(folder: Path, results: Results) -> CapturedRun:
    """Return the row of the run with replacements. Raise unless those were right, and have been saved."""
    row = next((row for row in results.cases if isinstance(row, CapturedRun) and row.capture.swapped), None)
    if row and row.is_faulty:
        raise Fault(f"The replacements in {folder} did not pass, so none is exported. {row.reason}")
    if row and (folder / REPLACEMENTS_FILE).exists():
        return row
    if results.searches:
        raise UsageError(f"{folder} holds a search. Export its winners with `export FILE.py:VARIANT --tuned {folder}`.")
    raise UsageError(
        f"{folder} has no {REPLACEMENTS_FILE}, which `capture --swap` writes if a replacement has run and all were "
        "right. To export a variant of `run`, name it as FILE.py:VARIANT."
    )


def _describe_run(row: CapturedRun, results: Results, arch: int) -> str:
    """Return where some replacements were verified. The program's arguments are left out, as they may hold a secret."""
    hardware = results.devices[row.device].name
    device = (
        f"a GPU ({hardware})" if row.grade is Grade.MEASURED else "the lab's simulated GPU, and never on a real one"
    )
    mujoco_warp = results.environment.get("mujoco-warp")
    libraries = f"Warp {row.capture.warp}" + (f" (MuJoCo Warp {mujoco_warp} was installed)" if mujoco_warp else "")
    text = (
        f"For sm_{arch} and {libraries}. Verified in {row.family} on {results.created.partition('T')[0]}, on {device}."
    )
    return f"{text} {row.warning}".strip()


def _describe(replacement: VerifiedReplacement, cases: Sequence[VerifiedCase], grade: Grade) -> Iterator[str]:
    """Yield the sentences on one replacement."""
    dims = ", ".join(dict.fromkeys(str(case.launches[0].dim) for case in cases))
    passes = sum(case.passes for case in cases)
    checked = 0 if grade is Grade.MEASURED else sum(case.profiled_passes for case in cases)
    yield f"'{replacement.variant}' replaces '{replacement.name}' at dim {dims}."
    yield f"Launches that agreed with the original: {passes:,}, to {replacement.error:.1e} of the largest value."
    yield f"Launches that were checked for hazards: {checked:,}."
    if varying := dict.fromkeys(name for case in cases for name in case.slots):
        yield f"It takes any value of {', '.join(varying)}."
    if constants := dict.fromkeys(each.name for case in cases for each in case.buffers if each.contents and each.size):
        yield f"It is built for the contents of {', '.join(constants)}, which must not change."
    yield from replacement.remarks


def _fixed_scalars(name: str, cases: Sequence[VerifiedCase]) -> list[str]:
    """Return a sentence on each scalar that changed between launches, and that is built into the plans."""
    values = defaultdict(set)
    for case in cases:
        for launch in case.launches:
            for scalar in (scalar for scalar in launch.scalars if not scalar.may_vary):
                values[scalar.name, launch.fingerprint, launch.dim, launch.arrays, case.buffers].add(scalar.value)
    changing = dict.fromkeys(scalar for (scalar, *_), seen in values.items() if len(seen) > 1)
    return [
        f"'{name}' is replaced only for the values of '{scalar}' that were verified. To allow any, the variant must "
        "put it into a launch's arguments as it is, for a parameter of its type, and do nothing else with it."
        for scalar in changing
    ]
