"""H as MuJoCo Warp keeps it, the upper triangle of a padded square, and the copy that triangle.h holds on chip."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lab import Arguments, Buffer, Launch
from variants.jtdaj.hessian import mass_places
from variants.rigid.blocks import WORLDS_PER_BLOCK, sized_kernel

LAYOUT = "the upper triangle, with rows padded to 16 bytes"
_SECTOR_WORDS = 8


def padded_hessian(a: Arguments) -> Buffer:
    """A view whose lower triangle is the upper one in memory."""
    nv = len(a.M_rowadr)
    pitch = Triangle.of(nv).pitch
    return a.scratch("padded_H", (len(a.nefc), pitch, pitch))[:, :nv, :nv].transpose(0, 2, 1)


@dataclass
class Triangle:
    """Those sectors of the square that hold a part of the triangle, side by side, so that each is written whole.

    Entry (i, j) is at word `row_at[i] + j`, and the n-th quad goes to quad `quad_at[n]` of the square.
    """

    pitch: int
    row_at: np.ndarray
    quad_at: np.ndarray

    @classmethod
    def of(cls, nv: int) -> "Triangle":
        pitch, dofs = -(-nv // 4) * 4, np.arange(nv)
        rows, columns = np.triu_indices(nv)
        sectors = np.unique((rows * pitch + columns) // _SECTOR_WORDS)
        words = (_SECTOR_WORDS * sectors[:, None] + np.arange(_SECTOR_WORDS)).ravel()
        return cls(pitch, np.searchsorted(words, dofs * pitch + dofs) - dofs, words[::4] // 4)

    @property
    def nbytes(self) -> int:
        return 16 * len(self.quad_at)

    def launch(self, a: Arguments, source: Path, name: str, args: list[Any], H: Buffer, team: int = 1) -> Launch:
        """`team` warps for each world. The kernel takes `args`, then the worlds, M, the two tables and H."""
        lower_row, lower_column = mass_places(a).T
        mass_at = a.table("mass_at", _dealt(self.row_at[lower_column] + lower_row, 32 * team), np.uint16)
        quad_at = a.table("quad_at", _dealt(self.quad_at, 32 * team), np.uint16)
        worlds = WORLDS_PER_BLOCK if team == 1 else 1
        sizes = {"NV": len(self.row_at), "NM": len(lower_row), "NJMAX": a.D.shape[1], "PITCH": self.pitch}
        constants = sizes | {"QUADS": len(self.quad_at), "TEAM": team, "WORLDS": worlds}
        return Launch(
            sized_kernel(source, name, constants),
            -(-len(H) // worlds),
            [*args, len(H), a.M, mass_at, quad_at, H.transpose(0, 2, 1)],
            tiled=True,
            block_dim=32 * team * worlds,
            shared_bytes=worlds * self.nbytes,
        )


def _dealt(values: np.ndarray, threads: int) -> np.ndarray:
    """Thread t gets values t, t + threads and so on, and finds each four of them together."""
    padded = np.pad(values, (0, -len(values) % (4 * threads)))
    return padded.reshape(-1, 4, threads).transpose(0, 2, 1).ravel()
