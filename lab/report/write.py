"""Writes a report's files, from one result folder or from several."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib
import msgspec

from lab.formats.results import read_results
from lab.model.results import Results
from lab.report import compose, plots
from lab.report.captures import kernels_csv
from lab.report.document import Picture, markdown
from lab.report.words import TONES


def write_report(results: Results, folder: Path) -> None:
    """Write comment.md, report.md with its plots, and report.html."""
    (folder / "comment.md").write_text(markdown(compose.summary(results)), encoding="utf-8")
    if kernels := kernels_csv(results):
        (folder / "kernels.csv").write_text(kernels, encoding="utf-8")
    with matplotlib.rc_context(plots.STYLE):
        blocks = compose.full(results)
    for block in blocks:
        if isinstance(block, Picture):
            (folder / block.file).write_bytes(block.png)
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source).render(blocks=blocks, tones=TONES)
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "report.md").write_text(markdown(blocks), encoding="utf-8")


def merged(folders: Sequence[Path]) -> Results:
    """Devices are told apart by the name of their folder."""
    parts = [read_results(folder) for folder in folders]
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [f"{name}-{n}" for n, name in enumerate(names, 1)]
    whole = Results(created=max(part.created for part in parts), complete=all(part.complete for part in parts))
    whole.command = "; ".join(dict.fromkeys(part.command for part in parts))
    for name, part in zip(names, parts, strict=True):
        whole.experiments = whole.experiments | {
            n: e for n, e in part.experiments.items() if n not in whole.experiments
        }
        whole.devices |= {
            f"{label}:{name}": msgspec.structs.replace(hardware, folder=name)
            for label, hardware in part.devices.items()
        }
        whole.environment |= {f"{name}: {what}": value for what, value in part.environment.items()}
        whole.cases += [msgspec.structs.replace(case, device=f"{case.device}:{name}") for case in part.cases]
    return whole
