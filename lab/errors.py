"""The three ways in which something can go wrong, and how each is put into words."""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_NOT_THE_USERS = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


class UsageError(Exception):
    """Bad usage or input. The command stops with status 2."""


class Unsupported(Exception):
    """The device cannot run this variant. The case is `skipped`."""


class Fault(Exception):
    """The variant does not compile or does not run. The case is `failed`."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a misspelt name, with the nearest match."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(names) or '(none)'}."


def explain(error: BaseException) -> str:
    """The cause of an exception, after the last line of the user's code that it passed through."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    cause = str(error) if isinstance(error, Fault | UsageError) else f"{type(error).__name__}: {error}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)]
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {cause}" if frames else cause
