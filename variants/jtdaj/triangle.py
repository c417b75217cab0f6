"""The layouts of H for `staged` and `patches`: in global memory, and in the shared memory of triangle.h.

In global memory, H is the upper triangle of a square whose rows are padded to 16 bytes, as in MuJoCo Warp. Shared
memory holds only those 32-byte sectors of the square that have a part of the triangle, packed without gaps. So each
sector can be written back whole. A "quad" is four floats that are moved as one float4.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lab import Arguments, Buffer, Launch
from variants.launches import ceil_div, round_up, specialized_kernel
from variants.rigid.blocks import WORLDS_PER_BLOCK
from variants.rigid.constraints import mass_coordinates

_WORDS_PER_SECTOR = 8


def padded_hessian(a: Arguments) -> Buffer:
    """Allocate the padded squares. Return a transposed view, whose lower triangle is the upper one in memory."""
    nv = len(a.M_rowadr)
    return a.scratch("padded_H", (len(a.nefc), round_up(nv, 4), round_up(nv, 4)))[:, :nv, :nv].transpose(0, 2, 1)


def deliver_padded_hessian(a: Arguments) -> Buffer:
    """Return `padded_hessian`, and tell the lab to check it in place of the output `H`."""
    H = padded_hessian(a)
    a.deliver("H", H, "the upper triangle, with rows padded to 16 bytes")
    return H


@dataclass
class Triangle:
    """The layout of one world's H in shared memory."""

    pitch: int  # Floats per row of the square in global memory.
    row_offsets: np.ndarray  # Entry (i, j), with i <= j, is word `row_offsets[i] + j` of shared memory.
    global_quads: np.ndarray  # Quad n of shared memory is quad `global_quads[n]` of the square.

    @classmethod
    def for_dofs(cls, nv: int) -> "Triangle":
        """Return the layout for a model with `nv` dofs."""
        pitch = round_up(nv, 4)
        rows, columns = np.triu_indices(nv)
        sectors = np.unique((rows * pitch + columns) // _WORDS_PER_SECTOR)
        global_words = (_WORDS_PER_SECTOR * sectors[:, None] + np.arange(_WORDS_PER_SECTOR)).ravel()
        diagonal_in_shared = np.searchsorted(global_words, np.arange(nv) * (pitch + 1))
        return cls(pitch, diagonal_in_shared - np.arange(nv), global_words[::4] // 4)

    @property
    def nbytes(self) -> int:
        """The shared memory that one world takes."""
        return 16 * len(self.global_quads)

    def launch(
        self,
        a: Arguments,
        python_file: str,
        name: str,
        args: list[Any],
        H: Buffer,
        world_bytes: int,
        warps_per_world: int = 1,
        **macros: int,
    ) -> Launch:
        """Return a launch of the kernel `name`, from the `.cu` file that is named like `python_file`.

        The kernel takes `args`, and then `worlds`, `M`, `mass_words`, `global_quads` and `H`.
        Each world gets `world_bytes` of shared memory. `macros` are defined besides those of triangle.h.
        """
        threads = 32 * warps_per_world
        worlds_per_block = WORLDS_PER_BLOCK if warps_per_world == 1 else 1
        rows, columns = mass_coordinates(a.M_rownnz.host, a.M_colind.host).T
        # M is stored as a lower triangle and H as an upper one, so the row and the column change places.
        mass_words = a.table("mass_words", _interleave(self.row_offsets[columns] + rows, threads), np.uint16)
        global_quads = a.table("global_quads", _interleave(self.global_quads, threads), np.uint16)
        kernel = specialized_kernel(
            python_file,
            name,
            NV=len(self.row_offsets),
            NM=len(rows),
            NJMAX=a.D.shape[1],
            PITCH=self.pitch,
            QUADS=len(self.global_quads),
            TEAM=warps_per_world,
            WORLDS=worlds_per_block,
            **macros,
        )
        return Launch(
            kernel,
            ceil_div(len(H), worlds_per_block),
            [*args, len(H), a.M, mass_words, global_quads, H.transpose(0, 2, 1)],
            tiled=True,
            block_dim=threads * worlds_per_block,
            shared_bytes=worlds_per_block * world_bytes,
        )


def _interleave(values: np.ndarray, threads: int) -> np.ndarray:
    """Reorder a table so that thread t gets values t, t + threads, t + 2 threads and t + 3 threads in one load."""
    padded = np.pad(values, (0, -len(values) % (4 * threads)))
    return padded.reshape(-1, 4, threads).transpose(0, 2, 1).ravel()
