"""The commands. Each imports what it needs when it is called, so that `--help` and `list` answer at once."""

import enum
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lab.errors import UsageError

if TYPE_CHECKING:
    from rich.console import Console

    from lab.runner.store import Store
    from lab.runner.targets import Selection

app = typer.Typer(
    help="Checks, times and explains GPU kernel variants. Exit status: 0 all well, 1 a variant was wrong or failed "
    "(or a regression), 2 bad usage or input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Targets = Annotated[
    list[str] | None,
    Argument(
        metavar="[TARGET]...", help="Built-in experiments, or .toml, .py or .zip files. Default: every built-in one."
    ),
]
Devices = Annotated[
    list[str] | None, Option("--device", metavar="A,B", help="cuda, cuda:N, cpu, ptx. Default: the best.")
]
Variants = Annotated[list[str] | None, Option("--variants", metavar="A,B", help="Only these, and the baseline.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="AXIS=V,V", help="Replace an axis on every device.")]
Inputs = Annotated[Path | None, Option(metavar="FILE.npz", help="Replay saved arrays in place of made ones.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="Where to write. Default: a new folder under reports/.")]
Timeout = Annotated[float, Option(metavar="SECONDS", min=0.001, help="For each case, compilation aside.")]
Resume = Annotated[bool, Option("--resume", help="Go on with --out: redo only what is missing, failed or changed.")]
Arch = Annotated[
    int | None, Option(metavar="SM", help="The architecture that ptx executes. Default: the GPU's, or 90.")
]
_TIMEOUT = 300.0


class Tool(enum.StrEnum):
    nsys = "nsys"
    ncu = "ncu"


def _console() -> "Console":
    from lab.report.terminal import make_console

    return make_console()


def _split(texts: list[str] | None) -> list[str]:
    from lab.runner.targets import split

    return split(*texts or ())


def _selection(variants: list[str] | None, settings: list[str] | None, inputs: Path | None = None) -> "Selection":
    from lab.runner.targets import Selection

    return Selection(_split(variants), settings or [], inputs)


def _command() -> str:
    return shlex.join(["python", "-m", "lab", *sys.argv[1:]])


def _finish(store: "Store", console: "Console", draw: bool = True) -> int:
    """Write and show the report. Returns the exit status."""
    results = store.results
    if draw and store.rows:
        from lab.report import compose, terminal, write

        write.write_report(results, store.folder)
        terminal.show(compose.summary(results), console)
        console.print(f"Wrote {store.folder / 'report.md'}, report.html, results.csv and results.json.", soft_wrap=True)
    return 130 if not results.complete else int(any(case.status in ("wrong", "failed") for case in store.asked_for()))


@app.command("list")
def list_(
    targets: Annotated[list[str] | None, Argument(metavar="[TARGET]...", help="Show these targets' axes.")] = None,
) -> None:
    """Show families, variants and experiments, and which devices and profilers are usable."""
    from lab.commands import listing
    from lab.report.terminal import show

    show(listing.contents(targets) if targets else listing.overview(), _console())


@app.command()
def run(
    targets: Targets = None,
    device: Devices = None,
    variants: Variants = None,
    settings: Settings = None,
    inputs: Inputs = None,
    out: Out = None,
    timeout: Timeout = _TIMEOUT,
    resume: Resume = False,
    arch: Arch = None,
    for_profile: Annotated[bool, Option("--for-profile", hidden=True)] = False,
) -> None:
    """Check, measure and report."""
    from lab.runner import sweep as runner

    selection, console = _selection(variants, settings, inputs), _console()
    request = runner.Request(
        targets or [], selection, _split(device), out, resume, timeout, arch, _command(), for_profile
    )
    raise typer.Exit(_finish(runner.run(request, console), console, draw=not for_profile))


@app.command()
def check(
    targets: Targets = None,
    examples: Annotated[int, Option(metavar="N", min=1, help="Inputs to draw for each variant.")] = 25,
    device: Devices = None,
    variants: Variants = None,
    settings: Settings = None,
    timeout: Timeout = _TIMEOUT,
) -> None:
    """Test every variant on inputs drawn by Hypothesis, and shrink any that fails."""
    from lab.runner.checker import check_targets

    passed = check_targets(targets or [], _selection(variants, settings), _split(device), examples, timeout, _console())
    raise typer.Exit(not passed)


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Result folders. Several are set side by side.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: in place for one folder, else under reports/.")
    ] = None,
) -> None:
    """Draw the report again from stored results."""
    from lab.formats.results import read_results
    from lab.report.write import merged
    from lab.runner.store import Store, claim_folder, earlier_results

    results = merged(folders) if len(folders) > 1 else read_results(folders[0])
    home = folders[0].parent if folders[0].is_file() else folders[0]
    if len(folders) == 1 and (out or home).resolve() == home.resolve():
        out = home
    else:
        earlier_results(out, resume=False)
    store = Store(claim_folder(out), results)
    store.save(with_json=out is not home)
    _finish(store, _console())


@app.command()
def compare(
    old: Annotated[Path, Argument(help="The result folder before the change.")],
    new: Annotated[Path, Argument(help="The one after it.")],
    threshold: Annotated[
        float, Option(min=0, metavar="SHARE", help="Slowdown allowed beyond the drift between runs.")
    ] = 0.05,
    count_threshold: Annotated[
        float, Option(min=0, metavar="SHARE", help="Growth allowed in counts, registers and spills.")
    ] = 0.05,
) -> None:
    """Print a Markdown comment on what changed, and exit with 1 on a regression."""
    from lab.analysis import regressions as gate
    from lab.formats.results import read_results
    from lab.report.comment import comment
    from lab.report.document import markdown

    found = gate.compare(read_results(old), read_results(new), threshold, count_threshold)
    print(markdown(comment(found, threshold, count_threshold)), end="")
    raise typer.Exit(bool(found.regressions))


@app.command()
def profile(
    targets: Targets = None,
    tool: Annotated[Tool | None, Option(help="nsys for a timeline, ncu for counters.")] = None,
    export: Annotated[
        Path | None, Option("--import", metavar="FILE", help="Print an existing export, and run nothing.")
    ] = None,
    device: Devices = None,
    variants: Variants = None,
    settings: Settings = None,
    inputs: Inputs = None,
    out: Out = None,
    timeout: Timeout = _TIMEOUT,
    resume: Resume = False,
) -> None:
    """Run the cases as usual, then again under Nsight, and report both."""
    from lab.nsight import profile as nsight
    from lab.report.exports import describe_export
    from lab.report.terminal import show
    from lab.runner import sweep as runner

    console = _console()
    if (export is None) == (tool is None) or (export and targets):
        raise UsageError("Pass either TARGET with --tool nsys or --tool ncu, or --import FILE.")
    if export:
        return show(describe_export(export), console)
    selection = _selection(variants, settings, inputs)
    request = runner.Request(targets or [], selection, _split(device), out, resume, timeout, command=_command())
    devices = nsight.vet(str(tool), request)
    store = runner.run(request, console)
    try:
        if store.results.complete:
            nsight.profile(str(tool), request, devices, store, console)
    finally:
        status = _finish(store, console)
    raise typer.Exit(status)


@app.command()
def pack(
    targets: Targets = None,
    arch: Annotated[int, Option(metavar="SM", help="The GPU's architecture, such as 90 for an H100.")] = 90,
    out: Annotated[Path, Option(metavar="FILE.zip")] = Path("pack.zip"),
    variants: Variants = None,
    settings: Settings = None,
    inputs: Inputs = None,
) -> None:
    """Write compiled plans and their inputs to a zip that runs without Warp or MuJoCo."""
    from lab.report.terminal import status_text
    from lab.runner.packing import write_pack

    manifest, console = write_pack(targets or [], _selection(variants, settings, inputs), arch, out), _console()
    cases = [(study.experiment.name, case) for study in manifest.studies for case in study.cases]
    absent = {
        (name, c.variant): ("failed" if c.failed else "skipped", c.failed or c.skipped)
        for name, c in cases
        if not c.program
    }
    for (name, variant), (status, reason) in absent.items():
        console.print(status_text(status).append(f" {name} {variant}: {reason}"), soft_wrap=True)
    plans = sum(case.program is not None for _, case in cases)
    console.print(f"Wrote {out}: {plans} plans for sm_{arch}, {out.stat().st_size / 2**20:.1f} MiB.", soft_wrap=True)
    raise typer.Exit(any(case.failed for _, case in cases))


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="python -m lab")
    except (UsageError, OSError) as error:
        from lab.report.terminal import plain

        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(2)
