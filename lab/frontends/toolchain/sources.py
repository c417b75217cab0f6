"""Which source a variant is made of, and how many lines: the cost side of "is it worth it?"."""

import inspect
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lab.support.cache import digest


def count_lines(source: str) -> int:
    """Lines that hold code, in Python or C++."""
    code = re.sub(r'""".*?"""|/\*.*?\*/', "", source, flags=re.DOTALL)
    return sum(bool(line.strip()) and not line.strip().startswith(("# ", "//")) for line in code.splitlines())


def unit_name(path: Path, function: str | None = None) -> str:
    return f"{path.parent.name}/{path.name}" + (f":{function}" if function else "")


def included_files(source: str, folders: Sequence[Path]) -> dict[Path, str]:
    """The text of each header that `source` includes, directly or not, from `folders`."""
    found: dict[Path, str] = {}
    pending = [(source, list(folders))]
    while pending:
        text, search = pending.pop()
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
            path = next(((folder / name).resolve() for folder in search if (folder / name).is_file()), None)
            if path and path not in found:
                found[path] = path.read_text(encoding="utf-8-sig", errors="replace")
                pending.append((found[path], [path.parent, *folders]))
    return found


def python_lines(function: Callable[..., Any]) -> dict[str, int]:
    """The lines of one Python function. Empty for what has no source, such as a library's builtin."""
    try:
        path, source = Path(inspect.getfile(function)), inspect.getsource(function)
    except (OSError, TypeError):
        return {}
    return {unit_name(path, function.__qualname__): count_lines(source)}


def helper_lines(function: Callable[..., Any]) -> dict[str, int]:
    """The lines of a variant's function, and of the plain functions in its folder that it calls."""
    home = Path(inspect.getfile(function)).parent
    lines: dict[str, int] = {}
    pending = [function]
    while pending:
        current = inspect.unwrap(pending.pop())
        if not inspect.isfunction(current) or Path(inspect.getfile(current)).parent != home:
            continue
        own = python_lines(current)
        if own.keys() - lines.keys():
            lines |= own
            pending += [v for name in current.__code__.co_names if callable(v := current.__globals__.get(name))]
    return lines


def file_key(function: Callable[..., Any]) -> str:
    """Stands for the code behind a `Call`: the function's name, and every imported file in or under its folder."""
    try:
        home = Path(inspect.getfile(function)).parent
    except TypeError:
        return digest(getattr(function, "__name__", type(function).__name__))
    imported = {Path(file) for module in list(sys.modules.values()) if (file := getattr(module, "__file__", None))}
    nearby = sorted(f for f in imported if f.is_relative_to(home) and "site-packages" not in f.relative_to(home).parts)
    return digest(getattr(function, "__qualname__", ""), *(file.read_bytes() for file in nearby if file.is_file()))
