"""Reports and progress in the terminal."""

import re
from collections.abc import Sequence

import rich.box
import rich.table
import rich.text
from rich.console import Console

from lab.model.results import Case
from lab.report.document import Block, Bullets, Heading, Table, Text
from lab.report.words import TONES, case_text, number, times

_STYLES = {"good": "green", "bad": "bold red", None: ""}
_PIPED_WIDTH = 200


def make_console() -> Console:
    """A console that takes no markup from the text it prints."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def plain(text: str) -> str:
    """Without the control characters that would let users' text drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def status_text(status: str) -> rich.text.Text:
    """A status, in its colour and of a fixed width."""
    return rich.text.Text.assemble((f"{status:7}", _STYLES[TONES.get(status)]))


def case_line(case: Case) -> rich.text.Text:
    """A case on one line."""
    facts = [case.reason] if case.reason else []
    if case.timing:
        facts.append(f"{number(case.timing.median_us)} µs")
    if case.speedup and case.verdict != "baseline":
        facts.append(f"{times(case.speedup.value)} {case.verdict}")
    if total := case.total:
        facts.append(f"{number(total.warp_instructions)} warp instructions")
    return status_text(case.status).append(plain(f" {case_text(case)}: {', '.join(facts)}"))


def show(blocks: Sequence[Block], console: Console) -> None:
    """Print blocks. Pictures are left out."""
    for block in blocks:
        match block:
            case Heading(_, text):
                console.print(f"\n{plain(text)}", style="bold underline")
            case Text(text, strong):
                console.print(plain(text), style="bold" if strong else None)
            case Bullets(items):
                console.print("\n".join(f"- {plain(item)}" for item in items))
            case Table():
                table = rich.table.Table(
                    box=rich.box.SIMPLE_HEAD, title=block.fold or None, pad_edge=False, collapse_padding=True
                )
                for title, numeric in zip(block.header, block.numeric, strict=True):
                    table.add_column(
                        rich.text.Text(plain(title)), justify="right" if numeric else "left", overflow="fold"
                    )
                for row in block.rows:
                    table.add_row(*(rich.text.Text(plain(cell), _STYLES[TONES.get(cell)]) for cell in row))
                console.print(table)
