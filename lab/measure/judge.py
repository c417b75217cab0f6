"""For a family without a reference: the baseline's outputs become the expected values."""

from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from lab.devices.base import Device
from lab.errors import Fault, Unsupported
from lab.measure.check import check
from lab.model.buffers import Data
from lab.model.family import Variant
from lab.model.problem import Problem

_JUDGED: WeakKeyDictionary[Problem, tuple[Problem, str]] = WeakKeyDictionary()


def judged(problem: Problem, baseline: Variant, devices: Iterable[Device], for_itself: bool) -> Problem:
    """Runs the baseline on the first device that can. A baseline that fails its own check judges nobody else."""
    if problem not in _JUDGED:
        _JUDGED[problem] = _run(problem, baseline, devices)
    result, complaint = _JUDGED[problem]
    if complaint and not for_itself:
        raise Unsupported(f"The baseline '{baseline.name}' is the judge, and is itself wrong: {complaint}")
    return result


def _run(problem: Problem, baseline: Variant, devices: Iterable[Device]) -> tuple[Problem, str]:
    from lab.build.lower import build

    refusal = None
    for device in devices:
        try:
            loaded = device.load(build(baseline, problem, device.target))
            loaded.reset(0, inputs=True)
            loaded.run()
        except Unsupported as error:
            refusal = error
            continue
        outputs = dict(problem.outputs)
        index = next((data.index for data in problem.inputs.values() if data.index), None)
        for name, output in problem.outputs.items():
            if output.expected is None:
                if name not in loaded.program.outputs:
                    raise Fault(f"The baseline is the judge, so it must compute '{name}'.")
                allowance = output.allowance
                if allowance is not None and index:
                    allowance = Data(np.broadcast_to(allowance, (index.states, *output.shape[1:])), index).spread()
                expected = Data(loaded.result(loaded.program.outputs[name]).copy())
                outputs[name] = replace(output, expected=expected, allowance=allowance)
        note = f"Checked against the baseline '{baseline.name}', since the family has no reference."
        result = replace(problem, outputs=outputs, notes=[*problem.notes, note])
        return result, check(loaded, result).complaint
    raise Unsupported(f"The baseline '{baseline.name}' is the judge, and no device here runs it: {refusal}")
