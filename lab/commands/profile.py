"""`profile`: an ordinary run for times and counts, then the same cases under Nsight."""

import enum
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lab import api
from lab.commands import options
from lab.commands.run import INTERRUPTED, run_aloud, summarise
from lab.errors import UsageError

if TYPE_CHECKING:
    from lab.runner.sweep import Request


class Tool(enum.StrEnum):
    """The two Nsight tools."""

    nsys = "nsys"
    ncu = "ncu"


def profile(
    targets: options.Targets = None,
    tool: Annotated[Tool | None, Option(help="nsys for a timeline, ncu for counters.")] = None,
    export: Annotated[
        Path | None, Option("--import", metavar="FILE", help="Print an existing export, and run nothing.")
    ] = None,
    device: options.Devices = None,
    variants: options.Variants = None,
    settings: options.Settings = None,
    inputs: options.Inputs = None,
    out: options.Out = None,
    timeout: options.Timeout = api.TIMEOUT,
    resume: options.Resume = False,
) -> None:
    """Run the cases as usual, then again under Nsight, and report both."""
    from lab.nsight.profile import vet
    from lab.report import exports, terminal
    from lab.runner.sweep import Request
    from lab.runner.targets import Selection

    if (export is None) == (tool is None) or (export and targets):
        raise UsageError("Pass either TARGET with --tool nsys or --tool ncu, or --import FILE.")
    if export:
        return terminal.show(exports.describe_export(export), terminal.make_console())
    devices, selection = options.split(device), Selection(options.split(variants), options.axes_from(settings), inputs)
    request = Request(targets or (), selection, vet(str(tool), devices), timeout)
    with options.folder_for(out, resume) as folder:
        status = run_aloud(targets or [], folder, devices=devices, resume=resume, timeout=timeout, **vars(selection))
        try:
            if status != INTERRUPTED:
                add_profile(str(tool), request, folder)
        finally:
            summarise(folder)
    raise typer.Exit(status)


def add_profile(tool: str, request: "Request", folder: Path) -> None:
    """Repeat the request under the tool, and add what that sees to the results in `folder`."""
    from lab.formats.results import read_results
    from lab.nsight.profile import Capture, attribute
    from lab.report.terminal import make_console
    from lab.report.write import write_report
    from lab.runner.store import Store
    from lab.support.environment import own_command

    console = make_console()
    with Store(folder, resume=True) as store, tempfile.TemporaryDirectory() as scratch:
        store.open()
        capture = Capture(tool, [*own_command(), *request.words(), f"--out={scratch}", "--for-profile"], folder)
        console.print(f"LC_ALL=C {shlex.join(capture.command)}", soft_wrap=True)
        launches = capture.run(proof=Path(scratch, "results.json"))
        profiled = attribute(tool, launches, read_results(Path(scratch)).cases, store.rows)
        if not profiled:
            raise capture.failure(
                "captured no kernels. See that a case is ok, and that the tool supports this GPU and driver."
            )
        store.add(profiled)
        store.save()
        write_report(store.results, folder)
    console.print(f"{tool} profiled {len(profiled)} cases. Its own reports are in {capture.folder}.", soft_wrap=True)
