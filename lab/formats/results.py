"""Reads `results.json`."""

from pathlib import Path

import msgspec
from msgspec import Struct

from lab.errors import UsageError
from lab.model.results import FORMAT, Results


class _Versioned(Struct):
    format: int


def read_results(folder: Path) -> Results:
    path = folder if folder.is_file() else folder / "results.json"
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise UsageError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade the lab.")
        return msgspec.json.decode(text, type=Results)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a folder that `run` wrote.") from error
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} is damaged, or is not a result file: {error}") from error
