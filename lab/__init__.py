"""A lab for GPU kernel variants. The names exported here are the whole public Python interface."""

from lab.buffers import Buffer
from lab.errors import Unsupported
from lab.family import Batch, Family
from lab.plan import Arguments
from lab.steps import Call, Copy, CudaKernel, Fill, Launch, Record, Repeat, Step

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
]
