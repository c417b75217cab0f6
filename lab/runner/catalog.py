"""Finds and loads families and experiments.

A family is identified by its origin, which is a string that a worker process can load it from. An origin is the name
of a built-in family, the absolute path of a Python file, or a name from `register_family_object`.
"""

import ast
import functools
import importlib
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from lab.errors import MissingExtra, UsageError, describe_error, unknown
from lab.model.experiment import FamilyInfo
from lab.model.family import Family, axes_of, baseline_of, sweep_of, variants_of
from lab.support import source_tracker
from lab.support.cache import digest
from lab.support.environment import EXTRAS
from lab.support.revisions import in_revision

_FAMILIES_FOLDER = in_revision(Path(__file__).parents[2] / "variants")
_EXPERIMENTS_FOLDER = in_revision(Path(__file__).parents[2] / "experiments")
_FAMILY_OBJECTS: WeakValueDictionary[str, Family] = WeakValueDictionary()  # By origin.


def builtin_experiments() -> dict[str, Path]:
    """Return the file of each built-in experiment, by name."""
    return {path.stem: path for path in sorted(_EXPERIMENTS_FOLDER.glob("*.toml"))}


@functools.cache
def builtin_families() -> list[str]:
    """Return the names of the built-in families."""
    return sorted(path.parent.name for path in _FAMILIES_FOLDER.glob("*/problem.py"))


@functools.cache
def builtin_swap_sets() -> list[str]:
    """Return the names of the built-in sets of replacements, which `capture --swap` takes."""
    return sorted(path.parent.name for path in _FAMILIES_FOLDER.glob("*/swaps.py"))


def is_builtin(origin: str) -> bool:
    """Return whether an origin is a built-in family or set of replacements."""
    return origin in builtin_families() or origin in builtin_swap_sets()


def builtin_variants(family: str) -> list[str]:
    """Return the names of a built-in family's variants. They are read from its source, as importing takes seconds."""
    return [
        node.name
        for path in sorted((_FAMILIES_FOLDER / family).glob("*.py"))
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(decorator).startswith("family.variant") for decorator in node.decorator_list)
    ]


def installed_folders() -> list[Path]:
    """Return the folders of the lab and of its built-in families. Every machine of a cluster has these installed."""
    return [Path(__file__).parents[1], _FAMILIES_FOLDER]


def register_family_object(family: Family) -> str:
    """Return an origin for a `Family` object of this process. Only a forked worker can load it from that."""
    origin = f"<family '{family.name}' at {id(family):#x}>"
    _FAMILY_OBJECTS[origin] = family
    return origin


def is_family_object(origin: str) -> bool:
    """Return whether an origin came from `register_family_object`."""
    return origin in _FAMILY_OBJECTS


def import_scope(origin: str) -> str:
    """Return the `Job.import_scope` for an origin. Built-in families share workers, and any other has its own."""
    return "" if is_builtin(origin) else origin


def families_in(origin: str) -> dict[str, Family]:
    """Return the families at an origin, by name. The first call for a Python file runs that file."""
    if family := _FAMILY_OBJECTS.get(origin):
        return {family.name: family}
    return _import_families(origin)


def family_in(origin: str, name: str) -> Family:
    """Return the family with the given name at an origin."""
    families = families_in(origin)
    if name not in families:
        raise UsageError(f"{origin}: {unknown('family', name, families)}")
    return families[name]


def swaps_in(origin: str) -> list[tuple[Family, str]]:
    """Return the set of replacements at an origin. Its global `swaps` lists each family with the name of a variant."""
    swaps = _listed_swaps(_import_origin(origin))
    if not swaps:
        raise UsageError(
            f"{origin} lists no replacements. Name one as {origin}:VARIANT, or define "
            '`swaps = [(family, "VARIANT"), ...]`.'
        )
    for family, variant in swaps:
        if variant not in variants_of(family):
            raise UsageError(f"`swaps` of {origin}: {unknown('variant', variant, variants_of(family))}")
    return swaps


def _listed_swaps(module: ModuleType) -> list[tuple[Family, str]]:
    """Return a module's `swaps`, or an empty list if it has no such global that is a list of replacements."""
    swaps = vars(module).get("swaps")
    if not isinstance(swaps, list | tuple):
        return []
    are_pairs = all(isinstance(each, tuple) and [*map(type, each)] == [Family, str] for each in swaps)
    return list(swaps) if are_pairs else []


def describe_families(origin: str) -> list[FamilyInfo]:
    """Return plain data about each family at an origin, so that the parent process need not import it."""
    return [_describe_family(family) for family in families_in(origin).values()]


def _describe_family(family: Family) -> FamilyInfo:
    """Return plain data about a family. It counts as built in if a user's file only imports and extends one."""
    variants = variants_of(family)
    builtin_package = sys.modules.get(f"{_FAMILIES_FOLDER.name}.{family.name}")
    is_builtin = getattr(builtin_package, "family", None) is family
    return FamilyInfo(
        name=family.name,
        axes=axes_of(family),
        variants=list(variants),
        baseline=baseline_of(family),
        builtin=is_builtin,
        added=[name for name in variants if is_builtin and name not in builtin_variants(family.name)],
        sweep=sweep_of(family),
        defaults={name: variant.space.default for name, variant in variants.items() if variant.space},
    )


@functools.cache
def _import_families(origin: str) -> dict[str, Family]:
    """Import a built-in family or a user's file, and return the families among its globals and in its `swaps`."""
    module = _import_origin(origin)
    candidates = [*vars(module).values(), *(family for family, _ in _listed_swaps(module))]
    families = {value.name: value for value in candidates if isinstance(value, Family)}
    if not families:
        raise UsageError(f"{origin} defines no family. Add `family = Family(...)`, or import a built-in one.")
    return families


@functools.cache
def _import_origin(origin: str) -> ModuleType:
    """Import a built-in package or a user's file."""
    from lab.warp_adapter.early_queries import track_device_queries

    sys.meta_path.insert(0, _VariantsPackageFinder(origin))
    try:
        with track_device_queries(origin):
            if is_builtin(origin):
                module = importlib.import_module(f"{_FAMILIES_FOLDER.name}.{origin}")
            else:
                module = _import_file(Path(origin))
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            extra, _ = EXTRAS[error.name]
            remedy = f"Install the lab with its `{extra}` extra: `pip install '.[{extra}]'` in its repository."
            raise MissingExtra(f"{origin} needs the module `{error.name}`. {remedy}") from error
        cause = describe_error(error)
        raise UsageError(cause if cause.startswith(origin) else f"Cannot load {origin}: {cause}") from error
    source_tracker.track_imports()
    return module


def _import_file(path: Path) -> ModuleType:
    """Run a user's file as a module that can import the files beside it.

    It is compiled from source and leaves no bytecode, so an edit is never hidden by a stale `.pyc` file.
    """
    name = path.stem
    if not name.isidentifier() or name in sys.modules or importlib.util.find_spec(name):
        name = f"{name}_{digest(str(path))[:6]}"  # It must not replace another module.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    sys.path.append(str(Path.cwd()))  # `python -m lab` has this already, and `kernel-lab` must behave the same.
    sys.dont_write_bytecode = True
    source_tracker.track(path)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


class _VariantsPackageFinder(MetaPathFinder):
    """Makes `import variants.NAME` find the built-in families, even if the user has a module named `variants`.

    In that case `import variants` gives the user's module, with the built-in families added as its submodules.
    """

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return where to load `variants` from, and leave every other module to the other finders."""
        if name != _FAMILIES_FOLDER.name:
            return None
        user_spec = None if is_builtin(self.origin) else PathFinder.find_spec(name)
        if user_spec is None or user_spec.origin == self.origin:
            return PathFinder.find_spec(name, [str(_FAMILIES_FOLDER.parent)])
        user_spec.submodule_search_locations = [
            *(user_spec.submodule_search_locations or ()),
            str(_FAMILIES_FOLDER),
        ]
        return user_spec
