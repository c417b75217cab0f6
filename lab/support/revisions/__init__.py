"""A git revision of the user's project, checked out beside the working tree without touching it."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.errors import UsageError


def in_revision(path: Path) -> Path:
    """Where a file of the working tree is, for a process that runs another revision."""
    tree, checkout = os.environ.get("LAB_TREE"), os.environ.get("LAB_CHECKOUT")
    if tree and checkout and path.is_relative_to(tree) and not path.is_relative_to(sys.prefix):
        return checkout / path.relative_to(tree)
    return path
