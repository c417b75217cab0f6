"""A lab for GPU kernel variants. The names exported here are the whole public Python interface."""

from lab.api import check, run
from lab.errors import Unsupported, UsageError, unknown
from lab.model.buffers import Buffer
from lab.model.family import Batch, Family
from lab.model.plan import Arguments
from lab.model.steps import Call, Copy, CudaKernel, Fill, Launch, Record, Repeat, Step

__all__ = [
    "Arguments",
    "Batch",
    "Buffer",
    "Call",
    "Copy",
    "CudaKernel",
    "Family",
    "Fill",
    "Launch",
    "Record",
    "Repeat",
    "Step",
    "Unsupported",
    "UsageError",
    "check",
    "run",
    "unknown",
]
