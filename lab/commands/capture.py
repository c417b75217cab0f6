"""The `capture` command."""

import shlex
import sys
from typing import Annotated

from typer import Argument, Exit, Option

from lab import api
from lab.commands import options, output
from lab.errors import UsageError
from lab.model.capture_options import DEFAULT_KEEP_MIB, CaptureOptions, parse_launch_range, parse_waiver
from lab.support.termination import Termination

_GRACE_SECONDS = 5.0  # How long a program may take to end after SIGTERM. Docker, for one, kills everything after 10 s.


def capture(
    program: Annotated[
        list[str] | None,
        Argument(
            metavar="-- [PYTHON] SCRIPT.py|-m MODULE|EXECUTABLE [ARGS]...",
            help="The program: Python in any environment, or CUDA C++ that was built with `-cudart shared`.",
        ),
    ] = None,
    out: options.Out = None,
    device: Annotated[
        list[str] | None,
        Option(metavar="D", help="One of cuda, predict:GPU, ptx and cpu. Default: a GPU, or else a model of one."),
    ] = None,
    arch: Annotated[
        int | None, Option(metavar="SM", help="The architecture for predict and ptx, such as 80. Default: 90.")
    ] = None,
    launches: options.Launches = ":",
    keep: Annotated[
        int, Option(metavar="MIB", min=0, help="Size limit, in MiB, for the launch snapshots that `extract` uses.")
    ] = DEFAULT_KEEP_MIB,
    swap: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:VARIANT|SET",
            help="Run the program again, with this variant in place of its kernel, or with a set such as mjwarp.",
        ),
    ] = None,
    waive: Annotated[
        list[str] | None,
        Option(metavar="KIND:WHERE", help="Accept a hazard in a kernel, a buffer or a file:line. It is still listed."),
    ] = None,
) -> None:
    """Run an unmodified program, and rank its kernels by cost. Exit with the program's own status."""
    from lab.capture import run
    from lab.capture.command_line import split_command

    if device and len(device) > 1:
        raise UsageError("`capture` takes one --device. Run it once for each device.")
    first, last = parse_launch_range(launches)
    label = device[0] if device else None
    waivers = [parse_waiver(text) for text in dict.fromkeys(waive or ())]
    interpreter, words = split_command(program or [])
    capture_options = CaptureOptions(words, label, arch, first, last, keep, swap or (), waivers, interpreter)
    with options.folder_for(out) as folder, Termination(_GRACE_SECONDS) as termination:
        with api.store_with_report(folder) as store:
            status = run.capture(capture_options, shlex.join(["kernel-lab", *sys.argv[1:]]), store, termination)
        output.print_summary(folder)
    raise Exit(status)
