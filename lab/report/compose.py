"""Composes the summary and the whole report from the sections."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import matplotlib

from lab.analysis.coverage import least_checked
from lab.model.grades import Grade
from lab.model.results import Results
from lab.report import plots
from lab.report.capture_section import capture_sections
from lab.report.document import (
    MAX_SUMMARY_ROWS,
    Answer,
    Answers,
    Beside,
    Block,
    Bullets,
    Code,
    Heading,
    Picture,
    Table,
    Text,
    Toned,
    Verdict,
    Verdicts,
    fold,
    markdown,
    without_empty,
)
from lab.report.experiment_section import experiment_sections
from lab.report.formatting import number, paragraph, plural, truncate
from lab.report.search_section import search_sections
from lab.support.grouping import group_by

_MAX_COMMENT_LENGTH = 6000
_ROW_LIMITS = range(MAX_SUMMARY_ROWS, 0, -2)
_MAX_SECTIONS_IN_FULL = 3  # A summary of more has only their answers and verdicts.
_MAX_REASON_LENGTH = 1500  # A compiler can print much more. The folder's results have all of it.
_MAX_REMARK_LENGTH = 300
_SHORT_REASON_LENGTHS = (600, 300, 150, 80, 0)


class Section(Protocol):
    """The part of a report that is about one experiment, one tuned variant or one captured program."""

    @property
    def title(self) -> str:
        """A name that no other section has."""

    def answer(self, is_brief: bool) -> Answer:
        """Return the one recommendation. A brief one may leave its device and its confidence to a legend."""

    def verdicts(self) -> list[Verdict]:
        """Return whatever is wrong, failed or not fully checked."""

    def summary(self, max_rows: int) -> list[Block]:
        """Return the main table, with up to `max_rows` rows, and the notes on it."""

    def picture(self) -> Picture | None:
        """Return the main plot."""

    def details(self) -> list[Block]:
        """Return the folded tables and plots that back the summary."""


class Drawing(NamedTuple):
    """The parts of a section that have plots, and so take most of a report's time."""

    picture: Picture | None
    details: list[Block]


def _sections(results: Results) -> list[Section]:
    return [*experiment_sections(results), *search_sections(results), *capture_sections(results)]


def summary(results: Results, fits: Callable[[Sequence[Block]], bool] | None = None) -> list[Block]:
    """Return the fullest summary that `fits` accepts, or else the shortest. Each has all answers and verdicts."""
    for blocks in _summaries(results):
        if fits is None or fits(blocks):
            break
    return blocks


def comment(results: Results) -> str:
    """Return comment.md. If the verdicts alone are too long for it, their reasons are shortened."""
    blocks = summary(results, lambda blocks: len(markdown(blocks)) <= _MAX_COMMENT_LENGTH)
    pointer = Text("This comment is shortened. report.html has all of it.")
    attempts = [blocks, *([*_with_short_reasons(blocks, limit), pointer] for limit in _SHORT_REASON_LENGTHS)]
    # As a last resort, the answers make way for the verdicts.
    attempts.append([block for block in attempts[-1] if not isinstance(block, Answers)])
    texts = [markdown(attempt) for attempt in attempts]
    return next((text for text in texts if len(text) <= _MAX_COMMENT_LENGTH), texts[-1])


def _with_short_reasons(blocks: Sequence[Block], limit: int) -> Iterator[Block]:
    """Yield the blocks, with the reason of each verdict cut to `limit` characters."""
    for block in blocks:
        if isinstance(block, Verdicts):
            block = Verdicts(
                [replace(each, reason=truncate(each.reason, limit) if limit else "") for each in block.items]
            )
        yield block


def _summaries(results: Results) -> Iterator[list[Block]]:
    """Yield ever shorter summaries."""
    sections = _sections(results)
    opening = _opening(results, sections)
    verdicts = _verdicts(sections)
    if len(sections) <= _MAX_SECTIONS_IN_FULL:
        for max_rows in _ROW_LIMITS:
            bodies = ([Heading(2, section.title), *section.summary(max_rows)] for section in sections)
            yield without_empty(*opening, verdicts, *(block for body in bodies if len(body) > 1 for block in body))
    code = [block for section in sections for block in section.summary(MAX_SUMMARY_ROWS) if isinstance(block, Code)]
    yield without_empty(*opening, verdicts, *code)
    yield without_empty(*opening, verdicts)
    for table in (block for block in opening if isinstance(block, Answers)):
        for shorter in _shorter_answers(table):
            shortened = [shorter if block is table else block for block in opening]
            yield without_empty(*shortened, verdicts)
        yield without_empty(*(block for block in shortened if not isinstance(block, Bullets)), verdicts)


def _shorter_answers(table: Answers) -> Iterator[Answers]:
    """Yield the answers with ever fewer lines of code, and then reasons. Those for a change are kept longest."""
    rows = table.rows
    titles = sorted(rows, key=lambda title: rows[title].tone == "good")
    for title in titles:
        rows = rows | {title: replace(rows[title], code="")}
        yield Answers(rows)
    for title in titles:
        rows = rows | {title: replace(rows[title], why="")}
        yield Answers(rows)


def _opening(results: Results, sections: Sequence[Section]) -> list[Block]:
    """Return the answer of the only section, or else a headline and the table of answers."""
    unfinished = Text("" if results.complete else "This run did not finish. These are the results so far.", strong=True)
    faults = sum(verdict.tone == "bad" for verdict in _verdicts(sections).items)
    outcome = f"{plural(faults, 'fault')} found. See below." if faults else "Nothing is wrong or failed."
    if len(sections) < 2:
        only = [section.answer(is_brief=False) for section in sections]
        hides_faults = faults and only[0].tone != "bad"
        return without_empty(unfinished, Text(Toned(outcome, "bad"), strong=True) if hides_faults else None, *only)
    answers = {section.title: section.answer(is_brief=True) for section in sections}
    origins = {answer.origin.evidence: answer.origin for answer in answers.values() if answer.origin}
    if max(Counter(origin.grade for origin in origins.values()).values(), default=0) > 1:
        # A word such as "measured" would not say on which device.
        answers = {section.title: section.answer(is_brief=False) for section in sections}
    sources = ", or ".join(f"{evidence} with {origin.confidence} intervals" for evidence, origin in origins.items())
    legend = paragraph(
        f"Speedups are over what you run today. They are {sources}." if origins else "",
        "" if any(case.grade is Grade.MEASURED for case in results.cases) else "Nothing ran on a GPU.",
        _meaning_of_partly_checked(results),
    )
    headline = Toned(paragraph(outcome, f"{_tally(answers)}." if origins else ""), "bad" if faults else "")
    remarks = _remarks(answers) if len(sections) > _MAX_SECTIONS_IN_FULL else None
    return without_empty(unfinished, Text(headline, strong=True), Answers(answers), remarks, Text(legend))


def _remarks(answers: dict[str, Answer]) -> Bullets:
    """Return the remarks on the recommended changes, each with the titles of the sections that have it."""
    titles = group_by(answers, lambda title: answers[title].remark)
    notes = (f"[{', '.join(titles[remark])}] {remark}" for remark in titles if remark)
    return Bullets.from_notes(notes, _MAX_REMARK_LENGTH)


def _meaning_of_partly_checked(results: Results) -> str:
    """Say what was checked in only a sample of the blocks, if any case is partly checked."""
    if not any(map(least_checked, group_by(results.cases, lambda case: case.experiment).values())):
        return ""
    what = "outputs and hazards" if any(case.sampled == "outputs" for case in results.cases) else "hazards"
    return f'"Partly checked" means that {what} were checked in a sample of the blocks.'


def _tally(answers: dict[str, Answer]) -> str:
    changes = sum(answer.tone == "good" for answer in answers.values())
    return f"A change is recommended in {changes} of {len(answers)} comparisons"


def _verdicts(sections: Sequence[Section]) -> Verdicts:
    """Return the verdicts of all sections, with the faults first. Among several sections, each names its own."""
    items = []
    for section in sections:
        for verdict in section.verdicts():
            subject = f"[{section.title}] {verdict.subject}".rstrip() if len(sections) > 1 else verdict.subject
            is_long = len(verdict.reason) > _MAX_REASON_LENGTH
            reason = f"{verdict.reason[:_MAX_REASON_LENGTH]}…" if is_long else verdict.reason
            items.append(replace(verdict, subject=subject, reason=reason))
    return Verdicts(sorted(items, key=lambda verdict: (verdict.tone != "bad", not verdict.reason)))


def section_count(results: Results) -> int:
    """Return the number of sections in the report."""
    return len(_sections(results))


def draw_section(results: Results, index: int) -> Drawing:
    """Draw the plots of one section."""
    section = _sections(results)[index]
    with matplotlib.rc_context(plots.STYLE):
        return Drawing(section.picture(), section.details())


def full_report(results: Results, drawings: Sequence[Drawing] = ()) -> list[Block]:
    """Return the whole report: the answers beside a picture, the verdicts, and then each section.

    `drawings` has the result of `draw_section` for each section, if other processes have drawn them.
    """
    sections = _sections(results)
    opening = _opening(results, sections)
    verdicts = _verdicts(sections)
    drawings = drawings or [draw_section(results, index) for index in range(len(sections))]
    pictures = [drawing.picture for drawing in drawings]
    blocks: list[Block] = [Heading(1, sections[0].title if len(sections) == 1 else "Kernel lab report")]
    if len(sections) == 1:
        blocks += _beside(pictures[0], *opening, verdicts)
        blocks += [*sections[0].summary(MAX_SUMMARY_ROWS), *drawings[0].details]
    else:
        blocks += _beside(_overview_plot(opening) or next(filter(None, pictures), None), *opening)
        blocks += [Heading(2, "Faults and gaps in the checks"), verdicts] if verdicts.items else []
        for section, (picture, details) in zip(sections, drawings, strict=True):
            blocks += [Heading(2, section.title), *_beside(picture, section.answer(is_brief=False))]
            blocks += [*section.summary(MAX_SUMMARY_ROWS), *details]
    return blocks + fold("Devices, versions and command", _environment_table(results), in_markdown=True)


def _beside(picture: Picture | None, *blocks: Block) -> list[Block]:
    return [Beside(picture, without_empty(*blocks))] if picture else without_empty(*blocks)


def _overview_plot(opening: Sequence[Block]) -> Picture | None:
    """Plot the speedups of the answers that have the best evidence. Grades never share a plot."""
    answers = next((block.rows for block in opening if isinstance(block, Answers)), {})
    origins = [answer.origin for answer in answers.values() if answer.origin and answer.speedup]
    if not origins:
        return None
    origin = min(origins, key=lambda origin: origin.grade.rank)
    rows = [
        plots.SpeedupRow(f"{title}\n{answer.subject}", answer.colour, answer.speedup, is_chosen=answer.tone == "good")
        for title, answer in answers.items()
        if answer.speedup and answer.origin and answer.origin.evidence == origin.evidence
    ]
    about = f"Speedup of the best alternative over what you run today, with its {origin.confidence} interval"
    with matplotlib.rc_context(plots.STYLE):
        return plots.to_picture(plots.speedup_figure(rows), origin, "overview", _tally(answers), about)


def _environment_table(results: Results) -> Table:
    """Return a table of the devices, the software versions and the command."""
    rows: list[Sequence[str]] = []
    for label, hardware in results.devices.items():
        facts = [hardware.name, *(f"{name} {value}" for name, value in hardware.details.items())]
        if hardware.copy_gb_per_s:
            facts += [
                f"{hardware.multiprocessors} SMs",
                f"copy bandwidth {number(hardware.copy_gb_per_s)} GB/s",
                f"empty launch {number(hardware.empty_launch_us)} µs",
            ]
        rows.append([label, ", ".join(facts)])
        if machines := sorted({case.hardware for case in results.cases if case.device == label and case.hardware}):
            rows.append([f"{label}, in the cluster", "; ".join(machines)])
    rows += {**results.environment, "date": results.created, "command": results.command}.items()
    return Table(["item", "value"], rows)
