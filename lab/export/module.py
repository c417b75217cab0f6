"""Writes the source of an exported module: its head, its public functions, the runtime and the data."""

import ast
import builtins
import dataclasses
import functools
import keyword
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import kernel_lab_client
from kernel_lab_client.callers import EXPORT_MARK
from kernel_lab_client.exported.functions import FunctionCase
from kernel_lab_client.exported.launch_guards import ReplacementCase
from lab.export.plans import Blob
from lab.support.text import without_folders

_WIDTH = 120
_INDENT = "    "
_CLIENT = Path(kernel_lab_client.__file__).parent

# The files of the runtime, each after those that it imports.
_COMMON_FILES = ("exported/driver.py", "exported/plans.py", "exported/guards.py")
_FUNCTION_FILES = ("exported/functions.py",)
_WARP_FILES = ("warp/identity.py", "exported/launch_guards.py", "exported/warp_launches.py", "exported/replacing.py")

_REPLACING = '''def replacing():
    """Return a context manager in which this thread's launches go to their replacements, if they were verified.

    It yields an object with the counts in `replaced`, and the reasons in `not_replaced`.
    """
    return replace_launches(_REPLACEMENTS, _LEFT_ALONE)
'''
_HOW_TO_REPLACE = (
    "Launches inside `with replacing():` go to these replacements, also in a graph capture. Any launch that differs "
    "from a verified one runs as it is. Nothing checks the results any more."
)


@dataclass
class Note:
    """A paragraph of a docstring, with a list under it. Any of its text may be the user's."""

    text: str
    items: list[str] = field(default_factory=list)


@dataclass
class ExportedFunction:
    """A variant as a function."""

    name: str
    variant: str
    parameters: list[str]
    cases: list[FunctionCase]
    notes: list[Note]


@dataclass
class Contents:
    """All that goes into a module."""

    replacements: list[ReplacementCase] = field(default_factory=list)
    left_alone: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)
    notes: list[Note] = field(default_factory=list)  # On the replacements.
    functions: list[ExportedFunction] = field(default_factory=list)


def python_name(name: str, taken: Collection[str] = ()) -> str:
    """Return an identifier for one of the user's names. It is no keyword, and not among the names that are taken."""
    identifier = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
    while keyword.iskeyword(identifier) or identifier in taken:
        identifier += "_"
    return identifier


def function_name(family: str) -> str:
    """Return the name of a family's function. It must hide nothing that the runtime uses."""
    return python_name(family.lstrip("_"), {"replacing", *dir(builtins), *_runtime_names()})


def parameter_name(name: str, taken: Collection[str]) -> str:
    """Return the name of the parameter for an input or an output."""
    return python_name(name.lstrip("_"), {"stream", "call_function", *taken})


def module_source(contents: Contents, lab_version: str) -> str:
    """Return the text of a module."""
    files = [*_COMMON_FILES, *_FUNCTION_FILES * bool(contents.functions), *_WARP_FILES * bool(contents.replacements)]
    imports, runtime = _joined(files)
    public = [function.name for function in contents.functions]
    definitions = [_function_source(function) for function in contents.functions]
    data: dict[str, object] = {_cases_name(function): tuple(function.cases) for function in contents.functions}
    if contents.replacements:
        public += ["replacing", "NotReplacedWarning"]
        definitions.insert(0, _REPLACING)
        data |= {"_REPLACEMENTS": tuple(contents.replacements), "_LEFT_ALONE": tuple(sorted(contents.left_alone))}
    blobs: dict[Blob, str] = {}
    assignments = [f"{name} = {_literal(value, blobs, '')}\n" for name, value in data.items()]
    head = _docstring(list(_head(contents, lab_version)), "")
    sections = [
        f"{head}\n\n{imports}\n\n__all__ = {public}\n{EXPORT_MARK} = True\n",
        *definitions,
        *runtime,
        "# Code and tables, which are compressed and in base 64.\n",
        *(f'{name} = """\n{_wrapped(blob)}\n"""\n' for blob, name in blobs.items()),
        "# The plans, each with all that is compared before it runs.\n",
        *assignments,
    ]
    return "\n\n".join(sections)


def is_exported_module(path: Path) -> bool:
    """Return whether `export` has written a file."""
    return f"\n{EXPORT_MARK} = True\n".encode() in path.read_bytes()


def _head(contents: Contents, lab_version: str) -> Iterator[Note]:
    """Yield the paragraphs of the module's docstring."""
    needs = "Python 3.10, Warp and" if contents.replacements else "Python 3.10 and"
    yield Note(
        f"GPU kernels that kernel-lab {lab_version} has verified and exported. To change them, export them again."
    )
    yield Note(f"This module needs only {needs} an NVIDIA driver for CUDA 13.")
    if contents.replacements:
        yield Note(_HOW_TO_REPLACE)
        yield from contents.notes
    if contents.functions:
        items = [f"{function.name} runs the variant '{function.variant}'." for function in contents.functions]
        yield Note("Each of these functions says in its docstring what it takes, and what was checked:", items)


def _cases_name(function: ExportedFunction) -> str:
    return f"_CASES_OF_{function.name}"


def _function_source(function: ExportedFunction) -> str:
    """Return a definition with a keyword parameter for each input and output."""
    parameters = [f"{name}=None," for name in (*function.parameters, "stream")]
    arguments = [f'"{name}": {name},' for name in function.parameters]
    lines = [
        f"def {function.name}(",
        *(_INDENT + line for line in ("*,", *parameters)),
        "):",
        _INDENT + _docstring(function.notes, _INDENT),
        f"{_INDENT}call_function(",
        f'{_INDENT * 2}"{function.name}",',
        f"{_INDENT * 2}{_cases_name(function)},",
        f"{_INDENT * 2}{{",
        *(_INDENT * 3 + line for line in arguments),
        f"{_INDENT * 2}}},",
        f"{_INDENT * 2}stream,",
        f"{_INDENT})",
    ]
    return "\n".join(lines) + "\n"


def _docstring(notes: Sequence[Note], indent: str) -> str:
    """Return a docstring in which no text can end the string, nor show a folder."""

    def fill(text: str, first: str, others: str) -> str:
        printable = "".join(each if each.isprintable() else " " for each in without_folders(text))
        escaped = printable.replace("\\", "\\\\").replace('"', '\\"')
        wrapper = textwrap.TextWrapper(_WIDTH - 3, indent + first, indent + others, break_long_words=False)
        return wrapper.fill(escaped)

    paragraphs = [
        "\n".join([fill(note.text, "", ""), *(fill(item, "- ", "  ") for item in note.items)]) for note in notes
    ]
    return '"""' + "\n\n".join(paragraphs).lstrip() + f'\n{indent}"""'


def _wrapped(blob: str) -> str:
    return "\n".join(blob[start : start + _WIDTH] for start in range(0, len(blob), _WIDTH))


@functools.cache
def _parsed(file: str) -> tuple[list[str], ast.Module]:
    text = (_CLIENT / file).read_text()
    return text.splitlines(keepends=True), ast.parse(text)


def _joined(files: Sequence[str]) -> tuple[str, list[str]]:
    """Return what some files of the runtime import from elsewhere, and each one's code with a comment as its title."""
    modules: set[str] = set()
    members: dict[str, set[str]] = {}
    bodies = []
    for file in files:
        lines, tree = _parsed(file)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                modules.add(ast.unparse(node))
            elif node.module and not node.module.startswith(kernel_lab_client.__name__):
                members.setdefault(node.module, set()).update(alias.name for alias in node.names)
        title = (ast.get_docstring(tree) or "").partition("\n")[0]
        bodies.append(f"# Runtime: {title}\n\n" + "".join(lines[imports[-1].end_lineno :]).lstrip())
    from_imports = [f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(members.items())]
    return "\n".join([*sorted(modules), *from_imports]), bodies


def _runtime_names() -> set[str]:
    """Return the globals that the runtime defines or imports."""
    names = set()
    for file in (*_COMMON_FILES, *_FUNCTION_FILES, *_WARP_FILES):
        for node in _parsed(file)[1].body:
            match node:
                case ast.Import() | ast.ImportFrom():
                    names |= {alias.asname or alias.name for alias in node.names}
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(name)]):
                    names.add(name)
    return names


def _literal(value: Any, blobs: dict[Blob, str], indent: str) -> str:
    """Return the expression for plain data, on one line if it fits. Each blob is added to `blobs`, with a name."""
    inner = indent + _INDENT
    if isinstance(value, Blob):
        return blobs.setdefault(value, f"_BLOB_{len(blobs) + 1}")
    if isinstance(value, bytes):
        return f'bytes.fromhex("{value.hex()}")' if any(value) else f"bytes({len(value)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, tuple):
        opening, closing = "(", ")"
        items = [_literal(item, blobs, inner) for item in value]
    elif isinstance(value, dict):
        opening, closing = "{", "}"
        items = [f"{key!r}: {_literal(item, blobs, inner)}" for key, item in value.items()]
    elif dataclasses.is_dataclass(value):
        opening, closing = f"{type(value).__name__}(", ")"
        items = [f"{name}={_literal(item, blobs, inner)}" for name, item in _fields_to_write(value)]
    else:
        return repr(value)
    line = opening + ", ".join(items) + "," * (isinstance(value, tuple) and len(items) == 1) + closing
    if "\n" not in line and len(inner) + len(line) <= _WIDTH:
        return line
    return f"{opening}\n" + "".join(f"{inner}{item},\n" for item in items) + indent + closing


def _fields_to_write(record: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each field of a dataclass that does not have its default."""
    for each in dataclasses.fields(record):
        default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
        if (value := getattr(record, each.name)) != default:
            yield each.name, value
