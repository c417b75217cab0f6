"""The `check` command: every variant under Hypothesis, each in a worker so that a crash is one line of the output."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from lab.devices.probe import choose
from lab.errors import UsageError
from lab.model.experiment import Point, values_of
from lab.model.family import Batch
from lab.model.results import Status
from lab.report.terminal import status_text
from lab.runner import catalog
from lab.runner.sweep import studies_of
from lab.runner.targets import Selection
from lab.support import cache
from lab.support.ranges import safe_name
from lab.support.watch import WATCH
from lab.support.workers import Job, Retire, Workers


@dataclass
class _Question:
    """Each example is saved in `folder` before it runs, so that it outlives a crash."""

    origin: str
    family: str
    variant: str
    device: str
    examples: int
    fixed: Point
    timeout: float
    folder: Path
    answered: bool = False


def check_targets(
    targets: Sequence[str], selection: Selection, devices: list[str], examples: int, timeout: float, console: Console
) -> bool:
    """Whether nothing was wrong or failed."""
    named, devices = bool(devices), choose(devices)[: None if devices else 1]
    statuses: list[Status] = []
    retries: list[_Question] = []

    def receive(question: _Question, answer: tuple[Status, str]) -> None:
        status, text = answer
        if status == "skipped" and not named and question.device != "ptx":
            retries.append(replace(question, device="ptx"))
            return
        question.answered = True
        statuses.append(status)
        if status in ("wrong", "failed") and (question.folder / "inputs.npz").exists():
            data = (question.folder / "inputs.npz").read_bytes()
            saved = cache.folder("counterexamples") / f"{safe_name(question.variant)}-{cache.digest(data)[:8]}.npz"
            saved.write_bytes(data)
            text += f"\n  Failing input: {(question.folder / 'inputs.txt').read_text()}"
            text += f"\n  Replay it with run --inputs {saved}"
        console.print(
            status_text(status).append(f" {question.family} {question.variant} on {question.device}: {text}"),
            soft_wrap=True,
        )

    def job(question: _Question) -> Job:
        return Job(
            _ask, question, functools.partial(receive, question), lambda _, why: receive(question, ("failed", why))
        )

    with Workers() as workers, tempfile.TemporaryDirectory() as scratch:
        questions: dict[object, _Question] = {}
        set_axes = [setting.partition("=")[0].strip() for setting in selection.settings]
        for study in studies_of(targets, selection, workers):
            if study.packed:
                raise UsageError(
                    "`check` draws new inputs, which a pack cannot. `run` checks a pack on its own inputs."
                )
            given = {axis: values_of(values) for axis, values in study.experiment.axes.items() if axis in set_axes}
            if any(len(values) > 1 for values in given.values()):
                raise UsageError("With `check`, --set takes one value for an axis.")
            fixed = {axis: values[0] for axis, values in given.items()}
            for device in devices:
                for variant in study.experiment.variants if selection.variants else study.family.variants:
                    key, folder = (
                        (study.origin, study.family.name, variant, device),
                        Path(tempfile.mkdtemp(dir=scratch)),
                    )
                    questions[key] = _Question(*key, examples, fixed, timeout, folder)
        workers.run(map(job, questions.values()), width=2)
        workers.run(map(job, retries), width=2)
    console.print(", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)))
    return not {"wrong", "failed"} & set(statuses)


def _ask(question: _Question) -> Iterator[tuple[Status, str]]:
    from hypothesis.configuration import set_hypothesis_home_dir

    from lab.runner.properties import check_variant

    if question.answered:
        return
    set_hypothesis_home_dir(cache.folder("hypothesis"))

    @contextlib.contextmanager
    def around(example: Any) -> Iterator[None]:
        _save(example, question.folder)
        with WATCH.on(0, question.timeout):
            yield

    family = catalog.family_in(question.origin, question.family)
    finding = check_variant(family, question.variant, question.device, question.examples, question.fixed, around=around)
    if finding.example:
        _save(finding.example, question.folder)
    passed = f"{finding.examples} examples. " * (finding.status == "ok")
    yield finding.status, passed + finding.reason
    if finding.taints:
        raise Retire


def _save(example: Any, folder: Path) -> None:
    axes, made = example
    values = dict(made.shared if isinstance(made, Batch) else made)
    if isinstance(made, Batch):
        values |= {
            name: state if np.ndim(made.index) == 0 else state[made.index] for name, state in made.states.items()
        }
    np.savez(stream := io.BytesIO(), **values)
    (folder / "inputs.npz").write_bytes(stream.getvalue())
    lines = [", ".join(f"{axis}={value}" for axis, value in axes.items())]
    for name, value in values.items():
        array = np.asarray(value)
        shown = " ".join(np.array2string(array, threshold=24, precision=4, separator=", ").split())
        lines.append(f"    {name}{list(array.shape) if array.ndim else ''} = {shown[:200]}")
    (folder / "inputs.txt").write_text("\n".join(lines))
