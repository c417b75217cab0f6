"""Reports and progress in the terminal."""

import re
import textwrap
from collections.abc import Sequence

import rich.box
import rich.table
import rich.text
from rich.console import Console

from lab.model.results import Case
from lab.report.document import Block, Bullets, Code, Heading, Table, Text
from lab.report.words import TONES, case_text

_STYLES = {"good": "green", "bad": "bold red", None: ""}
_PIPED_WIDTH = 200
_LEAST_PROSE_WIDTH = 100
_MOST_LINES = 50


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
    """A case that is not ok."""
    return status_text(case.status).append(plain(f" {case_text(case)}: {case.reason}"))


def _show_rows_with_prose(table: Table, console: Console) -> None:
    """The prose goes beside its row if there is room, and else under it, in two lines at most."""
    rows = [[plain(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(len(row[n]) for row in rows) + 2 for n in range(len(table.header) - 1)]
    is_beside = console.width - sum(widths) >= _LEAST_PROSE_WIDTH
    indent = sum(widths) if is_beside else 4
    for n, (*cells, prose) in enumerate(rows):
        line = rich.text.Text(style="bold" if n == 0 else "")
        for cell, width in zip(cells, widths, strict=True):
            line.append(cell.ljust(width), _STYLES[TONES.get(cell)])
        lines = textwrap.wrap(prose, max(console.width - indent, 20), max_lines=2, placeholder=" …")
        if is_beside and lines:
            line.append(lines.pop(0))
        line.rstrip()
        console.print(line, soft_wrap=True)
        for rest in lines if n else ():
            console.print(" " * indent + rest, style=None if is_beside else "dim", soft_wrap=True)


def fits_a_screen(blocks: Sequence[Block]) -> bool:
    """With room for the lines that a run prints around them."""
    console = make_console()
    with console.capture() as captured:
        show(blocks, console)
    return captured.get().count("\n") <= _MOST_LINES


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
            case Code(text):
                console.print(f"\n{plain(text)}\n", soft_wrap=True)
            case Table(ends_in_prose=True):
                _show_rows_with_prose(block, console)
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
