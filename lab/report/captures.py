"""What a report says of a captured program."""

from lab.model.results import Results
from lab.report.document import Block


def capture_summary(results: Results, fits: object) -> list[Block]:
    """Its kernels by cost."""
    return []


def capture_evidence(results: Results) -> list[Block]:
    """All of them, and who launched them."""
    return []
