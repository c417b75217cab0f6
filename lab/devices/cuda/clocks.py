"""A GPU's clock and throttling, from NVML. Where that is not to be had, the report says so."""

import contextlib
from typing import Any

# Slowdown by the software power cap, by the hardware, by temperature (software and hardware) and by the power brake.
_THROTTLED = 0x04 | 0x08 | 0x20 | 0x40 | 0x80
_LOWEST_SHARE = 0.75


class Clocks:
    """The clock of the GPU on that bus."""

    def __init__(self, pci_bus_id: str) -> None:
        self.handle: Any = None
        self.highest = 0
        with contextlib.suppress(ImportError):
            import pynvml

            self.nvml = pynvml
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self.handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)

    def read(self) -> tuple[int, bool] | None:
        """The SM clock in MHz, and whether it is throttled or far under the highest seen so far."""
        if self.handle is not None:
            with contextlib.suppress(self.nvml.NVMLError):
                mhz = self.nvml.nvmlDeviceGetClockInfo(self.handle, self.nvml.NVML_CLOCK_SM)
                reasons = self.nvml.nvmlDeviceGetCurrentClocksEventReasons(self.handle)
                self.highest = max(self.highest, mhz)
                return mhz, bool(reasons & _THROTTLED) or mhz < _LOWEST_SHARE * self.highest
        return None

    def describe(self) -> dict[str, str]:
        """Details for the results."""
        if self.read() is None:
            return {"clocks": "not recorded: NVML (nvidia-ml-py) is absent or refuses"}
        return {"driver": self.nvml.nvmlSystemGetDriverVersion()}
