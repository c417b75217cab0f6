"""`list`: what there is to run, and what it can run on."""

from lab.devices.probe import KINDS, installed, why_not
from lab.formats.experiments import read_experiment
from lab.nsight import tools
from lab.report.document import Block, Table
from lab.runner import catalog

_GIVES = {"cuda": "check, GPU time, Nsight", "cpu": "check, host time", "ptx": "check, counts, order dependence"}


def overview() -> list[Block]:
    families = [[name, ", ".join(catalog.builtin_variants(name))] for name in catalog.builtin_families()]
    experiments = [[name, read_experiment(path).question] for name, path in catalog.builtin_experiments().items()]
    usable = [[kind, _GIVES[kind], f"no: {reason}" if (reason := why_not(kind)) else "yes"] for kind in KINDS]
    for tool, gives in (("nsys", "calls and time per kernel"), ("ncu", "hardware counters")):
        needs_gpu = "imports only: profiling needs a GPU" if tool == "ncu" and why_not("cuda") else "yes"
        usable.append([tool, gives, needs_gpu if tools.find(tool) else f"no: it is not on PATH. {tools.REMEDY}"])
    usable.append(
        ["peers", "the mjwarp variants", "yes" if installed("mujoco_warp") else "no: install the extra `peers`."]
    )
    return [
        Table(["family", "variants"], families),
        Table(["experiment", "question"], experiments),
        Table(["device or tool", "gives", "usable"], usable),
    ]


def contents(targets: list[str]) -> list[Block]:
    from lab.runner.sweep import studies_of
    from lab.runner.targets import Selection
    from lab.support.workers import Workers

    with Workers() as workers:
        studies = studies_of(targets, Selection(), workers)
    rows = [
        [
            s.experiment.name,
            s.family.name,
            ", ".join(s.family.variants),
            ", ".join(f"{a}={v}" for a, v in s.defaults.items()),
        ]
        for s in studies
    ]
    return [Table(["experiment", "family", "variants", "axes and their defaults"], rows)]
