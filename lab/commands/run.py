"""`run`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lab import api
from lab.commands import options
from lab.errors import UsageError

INTERRUPTED = 130


def run(
    targets: options.Targets = None,
    device: options.Devices = None,
    variants: options.Variants = None,
    settings: options.Settings = None,
    inputs: options.Inputs = None,
    out: options.Out = None,
    timeout: options.Timeout = api.TIMEOUT,
    resume: options.Resume = False,
    arch: options.Arch = None,
    cluster: options.Cluster = None,
    for_profile: Annotated[bool, Option("--for-profile", hidden=True)] = False,
) -> None:
    """Check, measure and report."""
    devices, chosen, axes = options.split(device), options.split(variants), options.axes_from(settings)
    if for_profile:
        from lab.runner import sweep
        from lab.runner.session import Listener
        from lab.runner.store import Store
        from lab.runner.targets import Selection

        request = sweep.Request(targets or (), Selection(chosen, axes, inputs), devices, timeout, for_profile=True)
        with Store(out) as store:
            return sweep.run(request, "", store, Listener())
    with options.folder_for(out, resume) as folder:
        status = run_aloud(
            targets or [], folder, devices=devices, variants=chosen, axes=axes, inputs=inputs, resume=resume,
            timeout=timeout, arch=arch, cluster=cluster,
        )  # fmt: skip
        summarise(folder)
    raise typer.Exit(status)


def run_aloud(targets: list[str], folder: Path, work: Callable[..., api.Outcome] = api.run, **arguments: Any) -> int:
    """Call `run`, or `tune`, with its progress in the terminal. Returns the exit status."""
    from lab.report.progress import Progress

    with Progress() as progress:
        try:
            outcome = work(*targets, out=folder, _listener=progress, **arguments)
        except KeyboardInterrupt:
            progress.remark("Interrupted. --resume goes on from here.")
            return INTERRUPTED
        except UsageError:
            if (folder / "results.json").exists() and progress.statuses:
                progress.remark(f"The rows so far are in {folder}.")
            raise
    if all(row["status"] == "skipped" for row in outcome.rows):
        progress.remark("Nothing was checked: every case was skipped.")
    return 0 if outcome.passed else 1


def summarise(folder: Path) -> None:
    """Print the summary of a result folder, if it has any rows."""
    from lab.formats.results import read_results
    from lab.report import compose, terminal

    if (folder / "results.json").exists():
        console = terminal.make_console()
        results = read_results(folder)
        terminal.show(compose.summary(results, terminal.fits_a_screen), console)
        files = "comment.md, report.md, results.csv and results.json"
        if results.searches:
            files = f"best.json, {files}"
        console.print(f"\nWrote {folder / 'report.html'}, and beside it {files}.", soft_wrap=True)
