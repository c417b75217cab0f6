"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

Threshold = Annotated[float, Option(min=0, metavar="SHARE", help="Slowdown allowed beyond the drift between runs.")]
CountThreshold = Annotated[
    float, Option(min=0, metavar="SHARE", help="Growth allowed in counts, registers and spills.")
]


def compare(
    old: Annotated[Path, Argument(help="The result folder before the change.")],
    new: Annotated[Path, Argument(help="The one after it.")],
    threshold: Threshold = 0.05,
    count_threshold: CountThreshold = 0.05,
) -> None:
    """Print a Markdown comment on what changed. Exit with 1 on a regression, or if cases went unchecked."""
    from lab.analysis import regressions
    from lab.formats.results import read_results
    from lab.report.comment import comment
    from lab.report.document import markdown

    found = regressions.compare(read_results(old), read_results(new), threshold, count_threshold)
    print(markdown(comment(found)), end="")
    raise typer.Exit(0 if found.passes else 1)
