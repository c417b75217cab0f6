"""Line information in PTX: from the compiler's chains of inlined calls to the one line that is the user's."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath

Place = tuple[str, int]
# Gives the file and line to show for a place in what was compiled, or None if that is a library's.
Locate = Callable[[str, int], Place | None]

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*?)".*\n', re.MULTILINE)
_LOC = re.compile(r"^[ \t]*\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?.*\n", re.MULTILINE)
_DEBUG_SECTION = re.compile(r"^\s*\.section\s+\.debug_\w+\s*\{.*?\}", re.MULTILINE | re.DOTALL)
_LINE_OF_ITS_OWN = re.compile(r"(?<=[;{:]\n)(?:\s*(?://.*)?\n)*(?=[ \t]*[@a-z])")


def without_lines(ptx: str) -> str:
    """What ptxas is given, so that lines cannot change the code."""
    return _DEBUG_SECTION.sub("", _FILE.sub("", _LOC.sub("", ptx)))


def with_users_lines(ptx: str, locate: Locate) -> str:
    """Each `.loc` names the innermost call that is in the user's source, or else line 0. Files go by their names."""
    paths, numbers = dict(_FILE.findall(ptx)), dict[str, int]()
    shown: dict[tuple[str, ...], Place | None] = {}

    def simplified(loc: re.Match[str]) -> str:
        own, caller = loc.group(1, 2, 3), loc.group(4, 5, 6)
        shown[own] = (own[1] != "0" and locate(paths.get(own[0], ""), int(own[1]))) or shown.get(caller)
        if own[1] == "0" and not shown[own]:  # The compiler merged several lines. The one before is the best guess.
            return ""
        path, line = shown[own] or ("", 0)
        return f"\t.loc {numbers.setdefault(PurePath(path).name, len(numbers) + 1)} {line} 0\n"

    body = _LOC.sub(simplified, _DEBUG_SECTION.sub("", _FILE.sub("", ptx)))
    body = re.sub(r"(?:\t\.loc .*\n)+(\t\.loc .*\n)", r"\1", body)
    return body + "".join(f'\n.file {number} "{name}"' for name, number in numbers.items()) + "\n"


def with_own_lines(ptx: str, name: str) -> str:
    """For PTX that a user wrote, and that names no other source: its lines are its own."""
    if _LOC.search(ptx):
        return with_users_lines(ptx, lambda path, line: (path, line))
    line, position = 1, 0

    def numbered(gap: re.Match[str]) -> str:
        nonlocal line, position
        line, position = line + ptx.count("\n", position, gap.end()), gap.end()
        return f"{gap[0]}\t.loc 1 {line} 0\n"

    return _LINE_OF_ITS_OWN.sub(numbered, ptx) + f'\n.file 1 "{name}"\n'


def lines_within(source: str, host: str) -> dict[int, int]:
    """Where the lines of a string of C++ stand in the Python file that holds it, for those that can be found."""
    theirs, ours = host.splitlines(), [line.strip() for line in source.splitlines()]
    telling = [(n, line) for n, line in enumerate(ours) if len(line) > 8]
    votes = Counter(m - n for n, line in telling for m, other in enumerate(theirs) if line in other)
    if not votes:
        return {}
    shift, count = votes.most_common(1)[0]
    if 2 * count > len(telling):  # The others are likely lines of an f-string.
        return {n + 1: n + shift + 1 for n in range(len(ours))}
    return {n + 1: n + shift + 1 for n, line in telling if 0 <= n + shift < len(theirs) and line in theirs[n + shift]}
