"""The ways in which something can go wrong, which status each gives a case, and how it is put into words."""

import contextlib
import difflib
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

_NOT_THE_USERS = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")


class UsageError(Exception):
    """Bad usage or input. The command stops with status 2."""


class BadAnswer(UsageError):
    """A family's expected values cannot judge anything. Its cases are `failed`, and other families go on."""


class Unsupported(Exception):
    """The device cannot run this variant. The case is `skipped`."""


class Fault(Exception):
    """The variant does not compile or does not run. The case is `failed`."""


class Trouble(Exception):
    """What `classified` makes of an exception: the status and the reason of the case that raised it."""

    def __init__(self, status: Literal["skipped", "failed"], reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


@contextlib.contextmanager
def classified() -> Iterator[None]:
    """Turn whatever a case raises into `Trouble`. Bad usage is not the case's doing, and passes through."""
    try:
        yield
    except BadAnswer as error:
        raise Trouble("failed", str(error)) from error
    except UsageError:
        raise
    except Unsupported as error:
        raise Trouble("skipped", str(error)) from error
    except (Exception, SystemExit) as error:
        raise Trouble("failed", explain(error)) from error


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a misspelt `name` of some `kind` of thing, with the nearest match among `known`."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(names) or '(none)'}."


def explain(error: BaseException) -> str:
    """The cause of an exception, after the last line of the user's code that it passed through."""
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}"
    if isinstance(error, MemoryError):
        cause = f"Out of memory ({str(error) or 'MemoryError'}). Choose a smaller size."
    elif isinstance(error, Fault | UsageError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {error}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)]
    return f"{frames[-1].filename}:{frames[-1].lineno}: {cause}" if frames else cause
