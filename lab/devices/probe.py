"""Which devices this machine has, found without importing CuPy or Warp."""

import ctypes
import importlib.util
import re

from lab.devices.base import Device
from lab.errors import UsageError, unknown

KINDS = ("cuda", "cpu", "ptx")
DRIVER_NEEDED = 13000
_NO_DEVICE = 100


def why_not(label: str) -> str | None:
    """What keeps a device from being used, with the remedy."""
    kind, _, ordinal = label.partition(":")
    if kind == "cpu" and not installed("warp"):
        return "Warp is not installed. Install the lab with pip."
    if kind != "cuda":
        return None
    lacking = [_gpu_problem(int(ordinal or 0))]
    if not installed("cupy"):
        lacking.append("CuPy is not installed. Install the lab with the extra `cuda12` or `cuda13`.")
    return " ".join(filter(None, lacking)) or None


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _gpu_problem(ordinal: int) -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "No NVIDIA driver was found, so there is no GPU to use. --device ptx runs the GPU code without one."
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < DRIVER_NEEDED:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        return (
            f"The NVIDIA driver is too old: it supports CUDA {found}, and the kernels need 13.0. Install R580 or later."
        )
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        return f"The NVIDIA driver does not start (error {status}). See what nvidia-smi says."
    if ordinal >= count.value:
        return f"There is no GPU {ordinal}: the driver sees {count.value}. Check CUDA_VISIBLE_DEVICES."
    return None


def choose(requested: list[str]) -> list[str]:
    """The devices asked for, all usable. By default, the best one that gives times, and `ptx`."""
    labels = list(dict.fromkeys(label.lower() for label in requested))
    for label in labels:
        if not re.fullmatch(r"cpu|ptx|cuda(:\d+)?", label):
            raise UsageError(unknown("device", label, KINDS))
        if reason := why_not(label):
            raise UsageError(f"Cannot use --device {label}. {reason}")
    return labels or [*[kind for kind in ("cuda", "cpu") if not why_not(kind)][:1], "ptx"]


def open_device(label: str, arch: int) -> Device:
    kind, _, ordinal = label.partition(":")
    if kind == "cuda":
        from lab.devices.cuda.device import Cuda

        return Cuda(int(ordinal or 0))
    if kind == "cpu":
        from lab.devices.cpu import Cpu

        return Cpu()
    from lab.devices.ptx import Ptx

    return Ptx(arch)
