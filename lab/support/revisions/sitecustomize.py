"""Makes a Python process import another revision of a project, however the project is installed.

Python runs this file as it starts, if its folder is on PYTHONPATH. So it imports nothing of the lab's.
"""

import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any


class OtherRevision(importlib.abc.MetaPathFinder):
    """What would be found in the working `tree` is looked for in the `checkout`. The lab itself is not."""

    def __init__(self, tree: Path, checkout: Path) -> None:
        self.tree, self.checkout = tree, checkout
        self.installed = [Path(prefix).resolve() for prefix in {sys.prefix, sys.base_prefix}]
        self.installed = [prefix for prefix in self.installed if prefix.is_relative_to(tree)]
        self.lab = Path(__file__).resolve().parents[2]

    def moved(self, place: str) -> str:
        """The same place in the checkout, if it is one of the project's."""
        path = Path(place).resolve()
        if not path.is_relative_to(self.tree) or any(map(path.is_relative_to, [*self.installed, self.checkout])):
            return place
        return str(self.checkout / path.relative_to(self.tree))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Ask the other finders, which know of editable installs, and follow their answer into the checkout."""
        if name.partition(".")[0] == "lab":
            return PathFinder.find_spec(name, path or [str(self.lab.parent)])
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        folders = [self.moved(folder) for folder in path or sys.path]
        if spec is None:  # Only the other revision may have it.
            return PathFinder.find_spec(name, folders)
        if not spec.has_location or not spec.origin or (origin := self.moved(spec.origin)) == spec.origin:
            return spec
        if Path(origin).exists():
            return importlib.util.spec_from_file_location(name, origin)
        if found := PathFinder.find_spec(name, folders):
            return found
        raise ModuleNotFoundError(f"No module named '{name}' in the base revision", name=name)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, OtherRevision(Path(os.environ["LAB_TREE"]), Path(os.environ["LAB_CHECKOUT"])))
