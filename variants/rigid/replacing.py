"""The checks that every replacement for a kernel of MuJoCo Warp makes before it accepts a launch."""

from collections.abc import Mapping

from lab import Arguments, Unsupported

_RELEASE = "4.2.0"


def require_known_launch(a: Arguments, source_hashes: Mapping[str, str]) -> None:
    """Decline a launch unless its kernels are those that the replacement was written for, on plain arrays.

    `source_hashes` has the `source_hash` of each kernel in the supported release, by name.
    A family that makes its own inputs replaces no launch, and so passes.
    """
    for kernel, launch in a.replaced_launches.items():
        if launch.source_hash != source_hashes.get(kernel):
            raise Unsupported(f"The source of '{kernel}' ({launch.source_hash}) is not that of MuJoCo Warp {_RELEASE}.")
        if launch.irregular_arrays:
            raise Unsupported(f"The argument '{launch.irregular_arrays[0]}' is strided, or not aligned to 16 bytes.")


def decline_if_set(a: Arguments, kernel: str, constant: str, feature: str) -> None:
    """Decline a launch of `kernel` if that was compiled with a flag set. `feature` says what the flag turns on."""
    if kernel in a.replaced_launches and a.replaced_launches[kernel].constants[constant]:
        raise Unsupported(f"It does not support {feature}.")
