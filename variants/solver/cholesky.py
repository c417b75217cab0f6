"""The Newton direction, by a Cholesky factorisation in place. It never touches the upper triangle."""

from typing import Any

import warp as wp

from variants.rigid.blocks import sync

# A pivot that rounding has cancelled is raised to this, as MuJoCo does.
_LEAST_PIVOT = 1e-15


@wp.func
def _alone() -> None:
    return


def _direction(wait: Any) -> Any:
    @wp.func
    def direction(H: wp.array2d[float], grad: wp.array[float], search: wp.array[float], lane: int, lanes: int) -> None:
        """H = L D Lᵀ, leaving L D in H. A thread has rows lane, lane + lanes and so on, and skips zeros."""
        nv = H.shape[0]
        for i in range(lane, nv, lanes):
            search[i] = -grad[i]
        for k in range(nv):
            wait()
            inverse, solved = 1.0 / wp.max(H[k, k], _LEAST_PIVOT), search[k]
            for i in range(k + 1 + lane, nv, lanes):
                factor = H[i, k] * inverse
                if factor != 0.0:
                    search[i] = search[i] - factor * solved
                    for j in range(k + 1, i + 1):
                        H[i, j] = H[i, j] - factor * H[j, k]
        for back in range(nv):
            wait()
            k = nv - 1 - back
            value = search[k] / wp.max(H[k, k], _LEAST_PIVOT)
            for i in range(lane, k, lanes):
                search[i] = search[i] - H[k, i] * value
        wait()
        for i in range(lane, nv, lanes):
            search[i] = search[i] / wp.max(H[i, i], _LEAST_PIVOT)

    return direction


direction_by_thread, direction_by_block = _direction(_alone), _direction(sync)
