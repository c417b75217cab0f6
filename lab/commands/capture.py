"""`capture`."""

import re
import shlex
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from lab.commands import options
from lab.commands.run import summarise
from lab.errors import UsageError

Launches = Annotated[
    str, Option(metavar="FIRST:LAST", help="Watch only these launches, counted from 1. Either may be left out.")
]


def launch_range(text: str) -> tuple[int, int | None]:
    """The first and the last launch in `--launches`."""
    found = re.fullmatch(r"(\d*):(\d*)", text.strip())
    first, last = (int(found[1] or 1), int(found[2]) if found[2] else None) if found else (0, None)
    if first < 1 or (last is not None and last < first):
        raise UsageError(f"--launches takes FIRST:LAST, counted from 1, such as 100: or 100:200, not '{text}'.")
    return first, last


def capture(
    program: Annotated[
        list[str] | None, Argument(metavar="-- SCRIPT.py|-m MODULE [ARGS]...", help="The program, as Python runs it.")
    ] = None,
    out: options.Out = None,
    device: Annotated[
        str | None, Option(metavar="D", help="cuda, predict:GPU, ptx or cpu. Default: a GPU, or a model of one.")
    ] = None,
    launches: Launches = ":",
    keep: Annotated[int, Option(metavar="MIB", min=0, help="The most to save of launches, for `extract`.")] = 512,
    swap: Annotated[
        list[str] | None, Option(metavar="FILE.py:VARIANT", help="Run it again with this in its kernel's place.")
    ] = None,
) -> None:
    """Run an unmodified Warp program, and rank its kernels. Exits with the program's own status."""
    from lab.capture import run
    from lab.report.write import write_report
    from lab.runner.store import Store

    request = run.Request(program or [], device, *launch_range(launches), keep, swap or [])
    with options.folder_for(out) as folder, Store(folder) as store:
        try:
            status = run.capture(request, shlex.join(["kernel-lab", *sys.argv[1:]]), store)
        finally:
            if store.rows:
                write_report(store.results, folder)
        summarise(folder)
    raise typer.Exit(status)
