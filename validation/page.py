"""The page that the tables go on."""

import re
from pathlib import Path

from lab.report.document import Table, markdown

PAGE = Path(__file__).parent.parent / "docs" / "validation.md"


def redraw(tables: dict[str, Table]) -> None:
    """Each table goes between the two comments that name it."""
    text = PAGE.read_text()
    for name, table in tables.items():
        before, _, after = re.split(f"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n{markdown([table])}<!-- /{name} -->{after}"
    PAGE.write_text(text)
