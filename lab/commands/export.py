"""The `export` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from lab.commands import options
from lab.errors import Fault
from lab.model.run_options import DEFAULT_TIMEOUT


def export(
    targets: Annotated[
        list[str],
        Argument(
            metavar="DIR|FILE.py:VARIANT...",
            help="Result folders of `capture --swap`, or variants. A built-in family's name can stand for the file.",
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE.py", help="The module to write.")] = Path("fast_kernels.py"),
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="AXIS=V,V", help="Export a variant for these values. Default: the family's."),
    ] = None,
    tuned: Annotated[
        Path | None, Option(metavar="DIR", help="Export a variant with the winning settings in this folder of `tune`.")
    ] = None,
    arch: Annotated[
        list[int] | None,
        Option(
            metavar="SM", help="Export a variant for this architecture. Repeat it for more. Default: the GPU's, or 90."
        ),
    ] = None,
    multiprocessors: Annotated[
        int | None, Option(metavar="N", min=1, help="The number of SMs to size a variant's grids for, as in `pack`.")
    ] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Write verified kernels into a module that your program imports, and that runs without the lab.

    A folder's replacements take over a Warp program's launches. A variant is checked, and becomes a function.
    """
    from lab.export import run
    from lab.report.document import printable
    from lab.report.progress import Progress

    run_options = options.parse(targets, None, None, settings, timeout=timeout, multiprocessors=multiprocessors)
    progress = Progress()
    try:
        contents = run.export(run_options, arch or (), tuned, out, progress)
    except Fault as fault:
        print(f"Error: {printable(str(fault))}", file=sys.stderr)
        raise Exit(1) from fault
    progress.remark(f"Wrote {out}, {out.stat().st_size / 2**10:,.0f} KiB.")
    if names := dict.fromkeys(case.name for case in contents.replacements):
        progress.remark(f"`with {out.stem}.replacing():` replaces {', '.join(names)}.")
    for function in contents.functions:
        arrays = dict.fromkeys(name for case in function.cases for name in case.arrays)
        progress.remark(f"{out.stem}.{function.name} takes {', '.join(arrays)} by name. Its docstring describes them.")
