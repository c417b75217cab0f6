"""The command line, with a file for each command.

A command imports the rest of the lab only when it is called, so that `--help` answers at once.
"""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from lab.commands import capture, check, compare, export, extract, listing, pack, profile, report, review, run, tune
from lab.errors import UsageError, describe_error
from lab.support import garbage
from lab.support.logs import VERBOSE_VARIABLE, configure_logging


class _CommandGroup(TyperGroup):
    """Gives every command the `--verbose` option of the group, so that it may come before or after the command."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for command in self.commands.values():
            command.params += [option for option in self.params if option.name == "verbose"]


app = typer.Typer(
    cls=_CommandGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command("list")(listing.list_)
for command in (run.run, tune.tune, check.check, report.report, compare.compare, profile.profile, pack.pack):
    app.command()(command)
# Every word from the program's name on belongs to the program, even without `--`.
app.command(context_settings={"allow_interspersed_args": False})(capture.capture)
app.command()(extract.extract)
app.command()(export.export)
app.command(cls=review.WithProgram)(review.review)


def _enable_verbose(is_given: bool) -> None:
    if is_given:
        os.environ[VERBOSE_VARIABLE] = "1"  # Workers inherit it.
    configure_logging()


def _print_version(is_given: bool) -> None:
    if is_given:
        from lab.support.environment import describe

        print("kernel-lab", describe().get("kernel-lab", "(a copy that is not installed, so it has no version)"))
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option(
            "--verbose",
            callback=_enable_verbose,
            expose_value=False,
            help="Show tracebacks and what is being compiled.",
        ),
    ] = False,
) -> None:
    """Check, time and explain GPU kernel variants.

    The exit status is 0 on success. It is 1 if a variant is wrong or fails, if nothing could run, or if a comparison
    finds a regression. It is 2 if the command line or an input file is invalid.
    """


def main() -> None:
    """Run the command that the process was started with. Invalid usage is one line of output and exit status 2."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    garbage.collect_rarely()
    try:
        app(prog_name="python -m lab" if Path(sys.argv[0]).name == "__main__.py" else "kernel-lab")
    except (UsageError, OSError, MemoryError) as error:
        from lab.report.document import printable

        logging.getLogger("lab").debug("The command raised an exception.", exc_info=True)
        message = describe_error(error) if isinstance(error, MemoryError) else str(error)
        print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(2)
