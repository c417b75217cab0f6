"""Kernel Tuner's strategies on the published times, through its own simulation mode."""

import contextlib
import io
import json
import random
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lab.model.space import Space

Times = Mapping[tuple[int, ...], float | None]
# All that search a space of one objective, and need no further package. `minimize` and `mls` are local searches that
# `basinhopping` and `greedy_mls` improve on.
STRATEGIES = (
    *("random_sample", "genetic_algorithm", "diff_evo", "pso", "firefly_algorithm", "simulated_annealing"),
    *("dual_annealing", "basinhopping", "greedy_ils", "greedy_mls", "bayes_opt", "hybrid_vndx"),
    "adaptive_tabu_greywolf",
)
# The `where` of the variant, as Kernel Tuner takes it. Its simulation refuses any setting that was not published.
_RULES = (
    "block_x * block_y <= 1024",
    "padded == 0 or (staged == 1 and block_x % 32 != 0)",
    "staged == 0 or (block_x * tile_x + 14) * (block_y * tile_y + 14) < 12 * 1024",
)


class _Reached(BaseException):
    """Ends a strategy early, past any `except Exception` of its own."""


def _parameters(space: Space) -> dict[str, list[int]]:
    return {name: [int(value) for value in values] for name, values in space.values.items()}


def write_cache(space: Space, times: Times, path: Path) -> None:
    """The file that its simulation reads."""
    entries = {}
    for setting, time in times.items():
        entry = {**dict(zip(space.values, setting, strict=True)), "time": time or "RuntimeFailedConfig"}
        entries[",".join(map(str, setting))] = entry
    heading = {"device_name": "replay", "kernel_name": "convolve", "problem_size": 1, "objective": "time"}
    contents = {**heading, "tune_params_keys": list(space.values), "tune_params": _parameters(space), "cache": entries}
    path.write_text(json.dumps(contents))


def measurements(space: Space, cache: Path, strategy: str, seed: int, goal: float, most: int) -> int | None:
    """How many distinct settings it measures until one takes at most `goal`. Those that fail do not count."""
    import kernel_tuner

    seen = set()

    def count(result: dict) -> int:
        seen.add(tuple(result[name] for name in space.values))
        if result["time"] <= goal:
            raise _Reached
        return len(seen)

    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        try:
            kernel_tuner.tune_kernel(
                "convolve", "__global__ void convolve() {}", 1, [], _parameters(space), lang="CUDA",
                restrictions=list(_RULES), metrics={"count": count}, cache=str(cache), simulation_mode=True,
                strategy=strategy, strategy_options={"max_fevals": most}, seed=seed, quiet=True,
            )  # fmt: skip
        except _Reached:
            return len(seen)
    return None
