"""What this machine has, and what a result or a pack was made with."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import resource
import subprocess
import sys
from pathlib import Path

_PACKAGES = ("kernel-lab", "warp-lang", "mujoco-core", "mujoco-warp", "numpy")


def describe() -> dict[str, str]:
    """Versions, and the commit of the working folder."""
    found = {"Python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for label, package in [*zip(_PACKAGES, _PACKAGES, strict=True), ("CUDA toolkit", "nvidia-cuda-nvcc")]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[label] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        found["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return found


def processor() -> str:
    """The host processor's name."""
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return model[1].strip()
    return f"{platform.machine()} CPU"


def installed(module: str) -> bool:
    """Whether a module could be imported, found without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def cores() -> int:
    """The processors that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    """The memory that this process may use: the machine's, or less under `ulimit` or in a container."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.rpartition(":")[2].lstrip("/"))
            for folder in (group, *group.parents):
                for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limit for limit in limits if limit > 0)


def own_command(module: str = "lab.commands") -> list[str]:
    """The words that start a `main` of this copy of the lab in a new process, whatever the working folder holds."""
    root = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-P", "-c", start]
