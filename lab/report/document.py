"""The blocks that a report is made of. All their text is plain: each renderer escapes it in its own way."""

import base64
import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MOST_MARKDOWN_ROWS = 60


@dataclass
class Heading:
    """Level 1 is the title."""

    level: int
    text: str


@dataclass
class Text:
    """A paragraph."""

    text: str
    strong: bool = False


@dataclass
class Bullets:
    """A list."""

    items: Sequence[str]


@dataclass
class Table:
    """With a `fold`, the table is shown closed under that title.

    If it `ends_in_prose`, a narrow screen puts the last cell under its row. `shades` from 0 to 1 mark rows of code.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    fold: str = ""
    ends_in_prose: bool = False
    shades: Sequence[float] = ()

    def __post_init__(self) -> None:
        filled = [n for n in range(len(self.header)) if any(row[n] for row in self.rows)]
        self.ends_in_prose &= len(self.header) - 1 in filled
        self.header, self.rows = [self.header[n] for n in filled], [[row[n] for n in filled] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [
            all(re.match(r"[\d.,e+-]*( ?[×%]| \S{1,3})?$", row[n]) for row in self.rows)
            for n in range(len(self.header))
        ]


@dataclass
class Code:
    """Python to paste. Its lines are kept as they are."""

    text: str


@dataclass
class Picture:
    """A plot, and the name of its file."""

    file: str
    caption: str
    png: bytes

    @property
    def uri(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


Block = Heading | Text | Bullets | Table | Code | Picture


def without_empty(blocks: Iterable[Block | None]) -> list[Block]:
    """The blocks that have something to show."""
    return [
        b for b in blocks if b and getattr(b, "rows", True) and getattr(b, "items", True) and getattr(b, "text", True)
    ]


def section(title: str, *blocks: Block | None, lead: str = "") -> list[Block]:
    """Nothing at all, if there is nothing to show under the title."""
    shown = without_empty(blocks)
    return without_empty([Heading(3, title), Text(lead), *shown]) if shown else []


def markdown(blocks: Sequence[Block]) -> str:
    """The blocks as GitHub renders them."""
    return "\n\n".join(map(_markdown, blocks)) + "\n"


def _markdown(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {_escaped(text)}"
        case Text(text, strong):
            return f"**{_escaped(text)}**" if strong else _escaped(text)
        case Bullets(items):
            return "\n".join(f"- {_escaped(item)}" for item in items)
        case Code(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}python\n{text}\n{fence}"
        case Picture(file, caption):
            return f"![{_escaped(caption)}]({file})"
    rows = [block.header, *block.rows[:MOST_MARKDOWN_ROWS]]
    lines = ["| " + " | ".join(map(_escaped, row)) + " |" for row in rows]
    lines.insert(1, "|" + "|".join("--:" if numeric else "---" for numeric in block.numeric) + "|")
    if (more := len(block.rows) - MOST_MARKDOWN_ROWS) > 0:
        lines.append(f"\n{more} more rows are in results.csv and the HTML report.")
    table = "\n".join(lines)
    return f"<details><summary>{html.escape(block.fold)}</summary>\n\n{table}\n\n</details>" if block.fold else table


def _escaped(text: str) -> str:
    text = html.escape(" ".join(text.split()), quote=False)
    text = re.sub(r"[\\`*|~$\[\]]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"(?<!\w)@(?=\w)", "@&#8203;", text)  # Pasted into a review, it would mention somebody.
