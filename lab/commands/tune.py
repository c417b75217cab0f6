"""`tune`."""

from typing import Annotated

import typer
from typer import Argument, Option

from lab import api
from lab.commands import options
from lab.commands.run import run_aloud, summarise


def tune(
    targets: Annotated[
        list[str], Argument(metavar="TARGET...", help="Built-in experiments, or .toml or .py files, with a `space`.")
    ],
    budget: Annotated[
        str, Option(metavar="N", help="Evaluations for each variant and point, or a time for all: 90s, 5m, 2h.")
    ] = str(api.BUDGET),
    seed: Annotated[int, Option(metavar="N", min=0, help="Another seed tries other settings.")] = 0,
    device: options.Devices = None,
    variants: Annotated[list[str] | None, Option("--variants", metavar="A,B", help="Only these.")] = None,
    settings: options.Settings = None,
    inputs: options.Inputs = None,
    out: options.Out = None,
    timeout: options.Timeout = api.TIMEOUT,
    resume: options.Resume = False,
    arch: options.Arch = None,
    cluster: options.Cluster = None,
) -> None:
    """Search each variant's parameters for its fastest setting. Exit with 1 if a search has no winner."""
    devices, chosen, axes = options.split(device), options.split(variants), options.axes_from(settings)
    with options.folder_for(out, resume) as folder:
        status = run_aloud(
            targets, folder, api.tune, budget=budget, seed=seed, devices=devices, variants=chosen, axes=axes,
            inputs=inputs, resume=resume, timeout=timeout, arch=arch, cluster=cluster,
        )  # fmt: skip
        summarise(folder)
    raise typer.Exit(status)
