"""What a result or a pack was made with."""

import contextlib
import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

_PACKAGES = ("kernel-lab", "warp-lang", "mujoco-core", "mujoco-warp", "numpy")


def describe() -> dict[str, str]:
    found = {"Python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}
    for label, package in [*zip(_PACKAGES, _PACKAGES, strict=True), ("CUDA toolkit", "nvidia-cuda-nvcc")]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[label] = importlib.metadata.version(package)
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        found["commit"] = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return found


def processor() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return model[1].strip()
    return f"{platform.machine()} CPU"
