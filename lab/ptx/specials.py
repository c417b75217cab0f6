"""Special registers, such as `%tid.x`."""

from typing import TYPE_CHECKING

from lab.errors import Unsupported
from lab.ptx.inline import DYNAMIC
from lab.ptx.rules import NEWER

if TYPE_CHECKING:
    from lab.ptx.emitter import Emitter, Register

_COORDINATES = {
    f"%{name}.{axis}": (name, n) for name in ("tid", "ntid", "ctaid", "nctaid") for n, axis in enumerate("xyz")
}
_OPS = _COORDINATES | {"%laneid": ("laneid", 0), "%warpid": ("warpid", 0)}
# Each is this number shifted left by the lane, and then perhaps inverted.
_LANE_MASKS = {"eq": (1, False), "ge": (-1, False), "gt": (-2, False), "lt": (-1, True), "le": (-2, True)}


def read(name: str, out: "Emitter") -> "Register":
    """The value of a special register."""
    if name in _OPS:
        op, axis = _OPS[name]
        return out.op(op, value=axis)
    if name.removeprefix("%lanemask_") in _LANE_MASKS:
        bits, inverted = _LANE_MASKS[name.removeprefix("%lanemask_")]
        mask = out.op("shl.b32", out.constant(bits), out.op("laneid"))
        return out.inverted(mask) if inverted else mask
    if name == "%dynamic_smem_size":
        return out.op("array_size", value=out.flat.arrays[DYNAMIC])
    if name == "%total_smem_size":
        return out.op("array_size", value=0)
    if name == "WARP_SZ":
        return out.constant(32)
    raise Unsupported(f"the operand '{name}'{NEWER if 'cluster' in name else ''}")
