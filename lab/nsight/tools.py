"""Finds ncu and nsys, and runs their exporters."""

import os
import shutil
import subprocess
from pathlib import Path

from lab.errors import UsageError

REMEDY = "Install Nsight Compute, which brings both tools (conda-forge has it as nsight-compute), and put ncu on PATH."


def find(tool: str) -> Path | None:
    """Nsight Compute carries an nsys that is not on PATH."""
    if found := shutil.which(tool):
        return Path(found)
    if tool == "nsys" and (ncu := find("ncu")):
        folders = ncu.resolve().parent, *ncu.parent.parent.glob("nsight-compute*")
        return next((path for folder in folders for path in folder.glob("host/target-linux-*/nsys")), None)
    return None


def require(tool: str) -> Path:
    """The tool's path, or an error with the remedy."""
    if path := find(tool):
        return path
    raise UsageError(f"{tool} is not on PATH. {REMEDY}")


def in_c_locale() -> dict[str, str]:
    """An environment in which the tools print plain numbers."""
    return {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "1"}


def export(tool: str, source: Path, *arguments: object) -> str:
    """What the tool prints when asked to read `source`."""
    command = [str(part) for part in (require(tool), *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=in_c_locale(), check=False)
    if done.returncode:
        raise UsageError(f"{tool} cannot read {source}: {(done.stdout + done.stderr).strip()[-400:]}")
    return done.stdout
