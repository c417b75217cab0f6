"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lab.commands import options
from lab.commands.run import summarise


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Result folders. Several are set side by side.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: in place for one folder, else under reports/.")
    ] = None,
) -> None:
    """Draw the report again from stored results."""
    from lab.formats.results import read_results
    from lab.report.write import merged, write_report
    from lab.runner.store import Store

    results = merged(folders) if len(folders) > 1 else read_results(folders[0])
    home = folders[0].parent if folders[0].is_file() else folders[0]
    in_place = len(folders) == 1 and (out or home).resolve() == home.resolve()
    with options.folder_for(home if in_place else out) as folder, Store(folder, resume=in_place) as store:
        store.lock()
        store.adopt(results)
        store.save(with_json=not in_place)
        write_report(results, folder)
        summarise(folder)
