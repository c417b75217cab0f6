"""The `list` command, which shows what there is to run and what it can run on."""

from typing import Annotated

from typer import Argument

from lab.model.run_options import RunOptions
from lab.report.document import Table

_PROFILERS = {"nsys": "calls and time per kernel", "ncu": "hardware counters"}


def list_(
    targets: Annotated[
        list[str] | None, Argument(metavar="[TARGET]...", help="Show only the variants and axes of these targets.")
    ] = None,
) -> None:
    """Show the built-in experiments and the usable devices."""
    from lab.report.terminal import make_console, show

    show([_targets_table(targets)] if targets else [*_builtin_tables(), _availability_table()], make_console())


def _builtin_tables() -> list[Table]:
    """Return tables of the built-in families, experiments and sets of replacements. No family is imported for this."""
    from lab.formats.experiments import read_experiment
    from lab.runner import catalog

    families = [[name, ", ".join(catalog.builtin_variants(name))] for name in catalog.builtin_families()]
    experiments = [[name, read_experiment(path).question] for name, path in catalog.builtin_experiments().items()]
    swap_sets = [[name, f"capture --swap {name} -- PROGRAM"] for name in catalog.builtin_swap_sets()]
    return [
        Table(["family", "variants"], families),
        Table(["experiment", "question"], experiments),
        Table(["set of replacements", "use"], swap_sets),
    ]


def _availability_table() -> Table:
    """Return a table that says which devices, profilers and extras this machine can use."""
    from lab.devices import device_kinds, unavailable_gpus, unavailable_reason
    from lab.nsight import tools
    from lab.support.environment import EXTRAS, is_installed

    rows = [
        [name, kind.gives, f"no: {reason}" if (reason := unavailable_reason(name)) else "yes"]
        for name, kind in device_kinds().items()
    ]
    for tool, gives in _PROFILERS.items():
        usable_if_found = "imports only: profiling needs a GPU" if tool == "ncu" and unavailable_gpus() else "yes"
        rows.append([tool, gives, usable_if_found if tools.find(tool) else f"no: it is not on PATH. {tools.REMEDY}"])
    for module, (extra, gives) in EXTRAS.items():
        rows.append([extra, gives, "yes" if is_installed(module) else f"no: install the `{extra}` extra."])
    return Table(["device or tool", "gives", "usable"], rows)


def _targets_table(targets: list[str]) -> Table:
    """Return a table of the targets' experiments, with their variants and axes."""
    from lab.model.space import setting_text
    from lab.runner.context import open_context
    from lab.runner.listener import Listener

    rows = []
    with open_context(RunOptions(targets), Listener()) as context:
        for resolved in context.experiments:
            family = resolved.family
            variants = [
                f"{name}({setting_text(family.defaults[name])})" if name in family.defaults else name
                for name in family.variants
            ]
            axes = [f"{axis}={value}" for axis, value in resolved.axis_defaults.items()]
            rows.append([resolved.experiment.name, family.name, ", ".join(variants), ", ".join(axes)])
    return Table(["experiment", "family", "variants", "axes and their defaults"], rows)
