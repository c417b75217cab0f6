"""`check`."""

from typing import Annotated

import typer
from typer import Option

from lab import api
from lab.commands import options


def check(
    targets: options.Targets = None,
    examples: Annotated[int, Option(metavar="N", min=1, help="Inputs to draw for each variant.")] = 25,
    device: options.Devices = None,
    variants: options.Variants = None,
    settings: options.Settings = None,
    timeout: options.Timeout = api.TIMEOUT,
    arch: options.Arch = None,
) -> None:
    """Test every variant on inputs drawn by Hypothesis, and shrink any that fails."""
    from lab.report.progress import Progress

    progress, status = Progress(), 0
    try:
        api.check(
            *targets or (),
            examples=examples,
            devices=options.split(device),
            variants=options.split(variants),
            axes=options.axes_from(settings),
            timeout=timeout,
            arch=arch,
            _listener=progress,
        )
    except AssertionError:  # The listener has shown each failure.
        status = 1
    progress.remark(", ".join(f"{count} {name}" for name, count in progress.statuses.items()))
    if status and not progress.statuses.keys() & {"wrong", "failed"}:
        progress.remark("Nothing was checked: every variant that was asked for was skipped.")
    raise typer.Exit(status)
