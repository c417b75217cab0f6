"""The blocks that a report is made of, and their Markdown form.

The text in a block is plain, and may come from users. Each renderer escapes it in its own way.
"""

import base64
import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lab.analysis.origin import Origin
from lab.model.grades import Grade
from lab.model.results import Speedup
from lab.report.formatting import only_for_host, truncate

MAX_SUMMARY_ROWS = 14  # The details of a section have the rest of its main table.
_MAX_MARKDOWN_ROWS = 60

Tone = Literal["", "good", "caution", "bad"]
"""How the page and the terminal colour a piece of text."""


class Toned(str):
    """The text of a table cell or of a paragraph, which is shown in colour."""

    tone: Tone

    def __new__(cls, text: str, tone: Tone) -> "Toned":
        cell = super().__new__(cls, text)
        cell.tone = tone
        return cell

    def __reduce__(self) -> tuple[type["Toned"], tuple[str, Tone]]:
        """Let it be pickled, since workers draw the sections of a long report."""
        return Toned, (str(self), self.tone)


@dataclass
class Heading:
    """A heading. Level 1 is the title, 2 starts a section, and 3 starts a subsection."""

    level: int
    text: str


@dataclass
class Text:
    """A paragraph."""

    text: str
    strong: bool = False


@dataclass
class Bullets:
    """A bulleted list."""

    items: Sequence[str]

    @classmethod
    def from_notes(cls, notes: Iterable[str], max_length: int | None = None) -> "Bullets":
        """Build a list from notes. A note that does not apply is "", and is left out. A long one is cut short."""
        return cls([truncate(note, max_length) if max_length else note for note in notes if note])


@dataclass
class Table:
    """A table. Columns that are empty in every row are dropped."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    fold: str = ""  # If set, the table is shown collapsed under this title.
    ends_in_prose: bool = False  # The last column holds sentences. A narrow screen puts them under their rows.

    def __post_init__(self) -> None:
        filled = [column for column in range(len(self.header)) if any(row[column] for row in self.rows)]
        self.ends_in_prose &= len(self.header) - 1 in filled
        self.header = [self.header[column] for column in filled]
        self.rows = [[row[column] for column in filled] for row in self.rows]

    @classmethod
    def from_dicts(cls, rows: Iterable[dict[str, str]], **options: Any) -> "Table":
        """Build a table from rows that map column titles to cells. A cell that a row lacks is left empty."""
        rows = list(rows)
        header = list(dict.fromkeys(title for row in rows for title in row))
        return cls(header, [[row.get(title, "") for title in header] for row in rows], **options)

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds only numbers with at most a short unit, and so is aligned right."""
        columns = zip(*self.rows, strict=True)
        return [all(re.match(r"[\d.,e+-]*( ?[×%]| \S{1,3})?$", cell) for cell in column) for column in columns]


@dataclass
class Code:
    """Python code for the reader to paste. Its line breaks are kept."""

    text: str


@dataclass
class Picture:
    """A plot. Markdown links to its file, and the page embeds it."""

    file: str
    caption: str
    png: bytes

    @property
    def uri(self) -> str:
        """The picture as a data URI."""
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass
class Answer:
    """The one recommendation of a section. It reads "ADVICE: EVIDENCE.", and is followed by the reason."""

    advice: str
    evidence: str
    tone: Tone = ""
    why: str = ""
    code: str = ""  # The line of source that `why` names.
    remark: str = ""  # The experiment's own note, if a change is recommended. It may limit what the change is good for.
    # For the plot of several answers: the speedup that the evidence states, and what it is of.
    speedup: Speedup | None = None
    subject: str = ""
    colour: str = ""
    origin: Origin | None = None

    def advise_by_verdict(self, verdict: str | None, new: str, old: str, grade: Grade) -> None:
        """Set the advice on a change from `old` to `new`, from the verdict of its speedup."""
        if verdict == "faster":
            advice = f"Use {new}"
            self.tone = "good"
        elif verdict == "inconclusive":
            advice = f"Too close to call, so keep {old}"
            self.tone = "caution"
        else:
            advice = f"Keep {old}"
            self.tone = ""
        self.advice = only_for_host(advice, grade)


@dataclass
class Answers:
    """The table of answers, by the title of each section. On the page, a title links to its section."""

    rows: dict[str, Answer]


@dataclass(frozen=True)
class Verdict:
    """What a check found out about some variants or kernels, such as "wrong" or "partly checked"."""

    label: str
    tone: Tone
    subject: str
    reason: str = ""

    @property
    def text(self) -> str:
        """The subject and the reason."""
        return ": ".join(filter(None, [self.subject, self.reason]))


@dataclass
class Verdicts:
    """A list of verdicts. It is never folded away."""

    items: Sequence[Verdict]


@dataclass
class SourceLine:
    """One line of a listing."""

    file: str
    number: int
    text: str
    share: float  # Of the listing's cost.
    cost: str
    hazards: list[str]


@dataclass
class Listing:
    """The lines of one variant or program that cost the most or have a hazard, with their neighbours."""

    name: str
    colour: str
    total: str  # What the costs add up to, with its evidence.
    lines: list[SourceLine]


@dataclass
class SourceView:
    """Listings, of which the page shows two side by side: the first two, until the reader chooses others."""

    listings: Sequence[Listing]


@dataclass
class Fold:
    """Blocks that are collapsed under a title."""

    title: str
    blocks: "Sequence[Block]"
    in_markdown: bool = False  # It is short enough for report.md. Otherwise only the page has it.
    is_open: bool = False


@dataclass
class Beside:
    """Blocks that the page shows beside a picture, if the screen is wide enough."""

    picture: Picture
    blocks: "Sequence[Block]"


Block = Heading | Text | Bullets | Table | Code | Picture | Answer | Answers | Verdicts | SourceView | Fold | Beside


def without_empty(*blocks: Block | None) -> list[Block]:
    """Return the blocks that have something to show."""
    contents = ("text", "items", "rows", "listings")
    return [block for block in blocks if block and all(getattr(block, key, True) for key in contents)]


def fold(title: str, *blocks: Block | None, intro: str = "", **options: bool) -> list[Block]:
    """Return an introductory paragraph and the blocks in a `Fold`, or nothing at all if the blocks are empty."""
    content = without_empty(*blocks)
    return [Fold(title, without_empty(Text(intro), *content), **options)] if content else []


def printable(text: str) -> str:
    """Return text that is safe to print and to encode.

    Control characters, which could drive a terminal or reorder a line, become spaces. Newlines are kept.
    A lone surrogate, such as from a file name that is not UTF-8, becomes a question mark.
    """
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text)
    return text.encode(errors="replace").decode()


def markdown(blocks: Sequence[Block]) -> str:
    """Render blocks as GitHub's Markdown."""
    return "\n\n".join(filter(None, map(_block_markdown, blocks))) + "\n"


def _block_markdown(block: Block) -> str:
    """Render one block."""
    match block:
        case Heading(level, text):
            return f"{'#' * level} {_escape(text)}"
        case Text(text, strong):
            return f"**{_escape(text)}**" if strong else _escape(text)
        case Bullets(items):
            return "\n".join(f"- {_escape(item)}" for item in items)
        case Code(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])  # Longer than any run inside.
            return f"{fence}python\n{printable(text)}\n{fence}"
        case Picture(file, caption):
            return f"![{_escape(caption)}]({file})"
        case Table(fold=""):
            return _table_markdown(block)
        case Table():
            return _folded_markdown(block.fold, _table_markdown(block))
        case Fold(title, blocks, in_markdown=True):
            return _folded_markdown(title, markdown(blocks).rstrip())
        case Fold() | SourceView():
            return ""
        case Beside(picture, blocks):
            return markdown([*blocks, picture]).rstrip()
        case Answer():
            return "\n\n".join(filter(None, _answer_markdown(block)))
        case Answers(rows):
            cells = ([_escape(title), *_answer_markdown(answer)] for title, answer in rows.items())
            lines = ["| " + " | ".join(row) + " |" for row in cells]
            return "\n".join(["| | recommendation | why |", "|---|---|---|", *lines])
        case Verdicts(items):
            lines = [f"- **{_escape(item.label)}**: {_escape(item.text)}" for item in items]
            return "\n".join(lines)


def _folded_markdown(title: str, content: str) -> str:
    return f"<details><summary>{html.escape(_one_line(title))}</summary>\n\n{content}\n\n</details>"


def _answer_markdown(answer: Answer) -> tuple[str, str]:
    """Return the recommendation, and the reason with its line of code."""
    code = f" <code>{_escape(answer.code)}</code>" if answer.code else ""
    return f"**{_escape(answer.advice)}**: {_escape(answer.evidence)}.", _escape(answer.why) + code


def _table_markdown(table: Table) -> str:
    lines = ["| " + " | ".join(map(_escape, row)) + " |" for row in (table.header, *table.rows[:_MAX_MARKDOWN_ROWS])]
    lines.insert(1, "|" + "|".join("--:" if numeric else "---" for numeric in table.numeric) + "|")
    if len(table.rows) > _MAX_MARKDOWN_ROWS:
        lines.append(f"\n{len(table.rows) - _MAX_MARKDOWN_ROWS} more rows are in results.csv and the HTML report.")
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _escape(text: str) -> str:
    """Return text on one line, with everything escaped that Markdown or GitHub would interpret."""
    text = html.escape(_one_line(text), quote=False)
    # An underscore inside a word, as in `warp_vote`, is not markup.
    text = re.sub(r"[\\`*|~$\[\]]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(r"(?<!\w)@(?=\w)", "@&#8203;", text)  # The zero-width space stops GitHub from notifying a user.
