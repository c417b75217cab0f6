"""`pack`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lab.commands import options


def pack(
    targets: options.Targets = None,
    arch: Annotated[int, Option(metavar="SM", help="The GPU's architecture, such as 90 for an H100.")] = 90,
    multiprocessors: Annotated[
        int | None, Option(metavar="N", min=1, help="The GPU's SMs. Default: a typical card's, 132 for 90.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE.zip")] = Path("pack.zip"),
    variants: options.Variants = None,
    settings: options.Settings = None,
    inputs: options.Inputs = None,
) -> None:
    """Write compiled plans and their inputs to a zip that runs without Warp or MuJoCo."""
    from lab.model.platform import Gpu
    from lab.report.terminal import make_console, plain, status_text
    from lab.runner.packing import write_pack
    from lab.runner.targets import Selection

    gpu = Gpu(arch, multiprocessors) if multiprocessors else Gpu.typical(arch)
    selection = Selection(options.split(variants), options.axes_from(settings), inputs)
    manifest, console = write_pack(targets or [], selection, gpu, out), make_console()
    cases = [(study.experiment.name, case) for study in manifest.studies for case in study.cases]
    absent = {(name, case.variant): case for name, case in cases if not case.program}
    for (name, variant), case in absent.items():
        line = status_text("failed" if case.failed else "skipped")
        console.print(line.append(plain(f" {name} {variant}: {case.failed or case.skipped}")), soft_wrap=True)
    plans = sum(case.program is not None for _, case in cases)
    console.print(
        f"Wrote {out}: {plans} plans for sm_{arch} with {gpu.multiprocessors} multiprocessors, "
        f"{out.stat().st_size / 2**20:.1f} MiB.",
        soft_wrap=True,
    )
    raise typer.Exit(1 if not plans or any(case.failed for _, case in cases) else 0)
