"""Writes the files of a report."""

import functools
from pathlib import Path

import jinja2

from lab.execution.jobs import call_job
from lab.execution.workers import Workers
from lab.model.results import Results
from lab.report import compose
from lab.report.document import Beside, Heading, markdown, printable
from lab.report.kernels_csv import kernels_csv
from lab.support import environment

_SECTIONS_PER_WORKER = 3  # Starting a worker takes about as long as drawing one section.


def write_report(results: Results, folder: Path) -> None:
    """Write comment.md, report.html, and report.md with its plots. For a capture, write kernels.csv too."""
    (folder / "comment.md").write_text(compose.comment(results), encoding="utf-8")
    if kernels := kernels_csv(results):
        (folder / "kernels.csv").write_text(kernels, encoding="utf-8")
    blocks = compose.full_report(results, _draw_in_workers(results))
    for block in blocks:
        if isinstance(block, Beside):  # The plots in folds are only on the page.
            (folder / block.picture.file).write_bytes(block.picture.png)
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    anchors = {block.text: f"s{number}" for number, block in enumerate(blocks) if isinstance(block, Heading)}
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(blocks=blocks, anchors=anchors)
    (folder / "report.html").write_text(printable(page).lstrip(), encoding="utf-8")
    (folder / "report.md").write_text(markdown(blocks), encoding="utf-8")


def _draw_in_workers(results: Results) -> list[compose.Drawing]:
    """Draw the sections side by side. Return nothing if this process would be as quick by itself."""
    indices = range(compose.section_count(results))
    worker_count = min(environment.cores(), len(indices) // _SECTIONS_PER_WORKER)
    if worker_count < 2:
        return []
    draw = functools.partial(compose.draw_section, results)
    drawings: dict[int, compose.Drawing] = {}
    jobs = (call_job(draw, index, functools.partial(drawings.__setitem__, index)) for index in indices)
    with Workers(max_busy=worker_count) as workers:
        workers.run(jobs, alone=False)
    return [drawings[index] for index in indices]
