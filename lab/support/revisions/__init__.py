"""A git revision of the user's project, checked out beside the working tree without touching it."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lab.errors import UsageError

_LONGEST_PATH = 4000
_MOST_BYTES, _MOST_FILES = 1 << 26, 2000  # Of one file or folder that is copied for the base. A larger one is linked.


def in_revision(path: Path) -> Path:
    """Where a file of the working tree is, for a process that runs another revision."""
    tree, checkout = os.environ.get("LAB_TREE"), os.environ.get("LAB_CHECKOUT")
    if tree and checkout and path.is_relative_to(tree) and not path.is_relative_to(sys.prefix):
        return checkout / path.relative_to(tree)
    return path


def _git(folder: Path, *words: str, **variables: str) -> str:
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | variables  # Or else asking may rewrite the index.
    try:
        done = subprocess.run(["git", *words], cwd=folder, env=environment, capture_output=True)
    except FileNotFoundError as error:
        raise UsageError("`review` needs git on PATH.") from error
    if done.returncode:
        raise UsageError(f"git {words[0]}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


@dataclass
class Revision:
    """A process runs it in `folder` with these `variables`. It has `borrowed` the named files that it lacks."""

    name: str
    folder: Path
    variables: dict[str, str]
    borrowed: Sequence[str] = ()


def working_tree() -> Revision:
    """As it is now. Its name is its commit's."""
    here = Path.cwd()
    name = _git(here, "rev-parse", "--short=12", "HEAD")
    if _git(here, "status", "--porcelain", "--untracked-files=no"):
        name += " with uncommitted changes"
    return Revision(name, here, os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})


def from_here(word: str) -> str:
    """A path that means the same in another revision: relative within the working tree, and absolute outside it."""
    if not word.startswith(("/", "../")) or len(word) > _LONGEST_PATH:
        return word
    tree, path = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel")), Path(word).resolve()
    if path.is_relative_to(tree):
        return os.path.relpath(path)
    return word if Path(word).is_absolute() else str(path)


@contextlib.contextmanager
def checked_out(revision: str, named: Sequence[str]) -> Iterator[Revision]:
    """A copy of a revision. What is `named` on the command line and is newer comes from the working tree."""
    here = Path.cwd()
    tree = Path(_git(here, "rev-parse", "--show-toplevel"))
    try:
        commit = _git(tree, "rev-parse", "--verify", "--short=12", "--end-of-options", f"{revision}^{{commit}}")
    except UsageError as error:
        raise UsageError(f"git knows no commit '{revision}' here. In a shallow clone, fetch it first.") from error
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Path(scratch).resolve() / tree.name
        _write_out(tree, commit, checkout)
        borrowed = _lend(tree, checkout, _endings(named))
        (folder := checkout / here.relative_to(tree)).mkdir(parents=True, exist_ok=True)
        places = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        own = {"LAB_TREE": str(tree), "LAB_CHECKOUT": str(checkout), "PYTHONPATH": places, "PWD": str(folder)}
        name = commit if commit.startswith(revision) else f"{revision} ({commit})"
        yield Revision(name, folder, working_tree().variables | own, borrowed)


def _write_out(repository: Path, commit: str, checkout: Path) -> None:
    """Through an index of its own, so the repository is only read. Submodules follow."""
    with tempfile.TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
        _git(repository, "read-tree", commit, **index)
        _git(repository, "checkout-index", "--all", f"--prefix={checkout}/", **index)
    for entry in _git(repository, "ls-tree", "-r", "-z", commit).split("\0"):
        facts, _, path = entry.partition("\t")
        if facts.startswith("160000") and (repository / path / ".git").exists():
            _write_out(repository / path, facts.split()[2], checkout / path)


def _endings(words: Sequence[str]) -> tuple[str, ...]:
    """How the paths end of the files that a command line names, the module after `-m` among them."""
    files = [str(Path(word).resolve()) for word in words if os.path.isfile(word)]  # noqa: PTH113
    modules = [name.replace(".", "/") for flag, name in itertools.pairwise(words) if flag == "-m"]
    return (*files, *(f"/{module}{ending}" for module in modules for ending in (".py", "/__main__.py")))


def _is_small(path: Path) -> bool:
    """Whether a file or folder is quickly copied."""
    inside = list(itertools.islice(path.rglob("*"), _MOST_FILES + 1))
    return len(inside) <= _MOST_FILES and sum(each.lstat().st_size for each in [path, *inside]) <= _MOST_BYTES


def _lend(tree: Path, checkout: Path, named: tuple[str, ...]) -> list[str]:
    """Give the checkout what git ignores, new data files, and new Python that is named or lies beside such a file.

    Other new Python stays out, since it could take the place of the revision's own.
    """

    def missing(*options: str) -> list[Path]:
        paths = map(Path, filter(None, _git(tree, "ls-files", "-z", "--exclude-standard", *options).split("\0")))
        return [path for path in paths if (tree / path).exists() and not os.path.lexists(checkout / path)]

    new, ignored = missing("--cached", "--others"), missing("--others", "--ignored", "--directory")
    borrowed = [path for path in new + ignored if str(tree / path).endswith(named)]
    beside = {path.parent for path in borrowed}
    wanted = [path for path in new if path.suffix != ".py" or path.parent in beside]
    for path in wanted + [path for path in ignored if path.name != "__pycache__"]:
        with contextlib.suppress(FileExistsError, NotADirectoryError):  # The revision has a file of that name.
            (checkout / path).parent.mkdir(parents=True, exist_ok=True)
            if not _is_small(tree / path):
                (checkout / path).symlink_to(tree / path)
            elif (tree / path).is_dir():
                shutil.copytree(tree / path, checkout / path, symlinks=True)
            else:
                shutil.copy(tree / path, checkout / path)
    return [str(path) for path in borrowed]
