"""Where families and experiments are found: the built-in ones by their folders, and users' by their files."""

import ast
import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from lab.errors import UsageError, explain, unknown
from lab.model.experiment import Description
from lab.model.family import Family, axes_of, baseline_of, variants_of
from lab.support.cache import digest

_FAMILIES = Path(__file__).parents[2] / "variants"
_EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def builtin_experiments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_EXPERIMENTS.glob("*.toml"))}


def builtin_families() -> list[str]:
    return sorted(path.parent.name for path in _FAMILIES.glob("*/problem.py"))


def builtin_variants(family: str) -> list[str]:
    """Read from the source, because importing a family takes seconds."""
    trees = (ast.parse(path.read_bytes()) for path in sorted((_FAMILIES / family).glob("*.py")))
    functions = (node for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef))
    return [f.name for f in functions if any(ast.unparse(d).startswith("family.variant") for d in f.decorator_list)]


@functools.cache
def families_in(origin: str) -> dict[str, Family]:
    """The families of a built-in name or of a Python file. This runs the file."""
    from lab.frontends.warp import kernels as warp_kernels

    warp_kernels.start()
    try:
        builtin = origin in builtin_families()
        module = importlib.import_module(f"{_FAMILIES.name}.{origin}") if builtin else _import_file(Path(origin))
    except (Exception, SystemExit) as error:
        cause = explain(error)
        raise UsageError(cause if cause.startswith(origin) else f"Cannot load {origin}: {cause}") from error
    found = {value.name: value for value in vars(module).values() if isinstance(value, Family)}
    if not found:
        raise UsageError(f"{origin} defines no family. Add `family = Family(...)`, or import a built-in one.")
    return found


def family_in(origin: str, name: str) -> Family:
    families = families_in(origin)
    if name not in families:
        raise UsageError(f"{origin}: {unknown('family', name, families)}")
    return families[name]


def describe(origin: str) -> list[Description]:
    descriptions = []
    for family in families_in(origin).values():
        package = sys.modules.get(f"{_FAMILIES.name}.{family.name}")
        builtin, names = getattr(package, "family", None) is family, list(variants_of(family))
        added = [name for name in names if name not in builtin_variants(family.name)] if builtin else []
        descriptions.append(Description(family.name, axes_of(family), names, baseline_of(family), builtin, added))
    return descriptions


def _import_file(path: Path) -> ModuleType:
    """As `python FILE` would see it: its neighbours can be imported. It is compiled from source, so edits count."""
    taken = not path.stem.isidentifier() or path.stem in sys.modules or importlib.util.find_spec(path.stem)
    module = ModuleType(f"{path.stem}_{digest(str(path))[:6]}" if taken else path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module
