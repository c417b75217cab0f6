"""An NVIDIA GPU."""

from lab.devices.base import Device, Kind
from lab.devices.cuda.probe import why_not
from lab.model.platform import Gpu


def _open(ordinal: str, gpu: Gpu) -> Device:
    from lab.devices.cuda.device import Cuda

    return Cuda(int(ordinal or 0))


KIND = Kind("cuda", "check, GPU time, Nsight", 0, _open, why_not, r"\d+", on_gpu=True, times=True, drift=1.05)
