"""Works out the GPU descriptions' measured figures from the microbenchmarks, and from nothing else.

python -m validation.fit TIMINGS
"""

import csv
import statistics
import sys
from pathlib import Path

import numpy as np

# For each built-in description: the card that its memory, launches and atomics were measured on, and for the first of
# those its multiprocessors, clock in MHz, DRAM bandwidth in GB/s and L2 in MiB.
MEASURED_ON = {
    "a100": ("A100-80GB", "A40", "A100-PCIe-40GB", 108, 1410, 2039, 40),
    "h100": ("GH200", "GH200", "A100-PCIe-40GB", 132, 1980, 4020, 60),
    "rtx_a6000": ("A40", "A40", "RTX-4090", 84, 1740, 696, 6),
    "l40": ("L40", "L40", "RTX-4090", 142, 2490, 864, 96),
}
_CLOCKS = {"A40": 1740, "GH200": 1980, "L40": 2490}
# Multiprocessors of the cards with atomics, and the card whose L2 is theirs but for its number of those.
_ATOMIC_CARDS = {"A100-PCIe-40GB": (108, "a100"), "RTX-4090": (128, "l40")}


def rows(folder: Path, name: str, **wanted: object) -> list[dict[str, str]]:
    """Those of one file that have these values."""
    with (folder / f"{name}.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if all(row[key] == str(value) for key, value in wanted.items())]


def _plateau(found: list[dict[str, str]], column: str, low_kib: float, high_kib: float) -> float:
    return statistics.median(float(row[column]) for row in found if low_kib <= float(row["buffer_kib"]) <= high_kib)


def _l2_bytes_per_cycle(folder: Path, name: str) -> float:
    card, _, _, _, mhz, _, l2_mib = MEASURED_ON[name]
    found = rows(folder, "cache_l2", gpu=card) or rows(folder, "cache_l1", gpu=card)
    return _plateau(found, "bandwidth_gb_s", 256 * l2_mib, 512 * l2_mib) * 1e3 / mhz


def figures(folder: Path, name: str) -> dict[str, float]:
    """For one of `MEASURED_ON`."""
    card, launching, atomics, multiprocessors, mhz, dram, l2_mib = MEASURED_ON[name]
    chase = rows(folder, "latency", gpu=card)
    l1, l2, far = (_plateau(chase, "latency_cycles", *kib) for kib in ((2, 32), (512, 2048), (3e5, 3e6)))
    halfway = min(float(row["buffer_kib"]) for row in chase if float(row["latency_cycles"]) > (l2 + far) / 2)
    streams = {kernel: rows(folder, "stream", gpu=card, kernel=kernel) for kernel in ("init", "read", "scale")}
    best = {kernel: max(float(row["bandwidth_gb_s"]) for row in found) for kernel, found in streams.items()}
    alone = streams["read"][0]  # One small block on each multiprocessor, so its time is a load and the block's own.
    block = 8 * int(alone["block_threads"]) * multiprocessors / float(alone["bandwidth_gb_s"]) * mhz / 1e3 - far
    return {
        "l1_cycles": l1,
        "l2_cycles": l2,
        "dram_ns": (far - l2) / mhz * 1e3,
        "l2_useful_share": min(halfway / 1024 / l2_mib, 1),
        "l2_bytes_per_cycle": _l2_bytes_per_cycle(folder, name),
        "dram_reading_share": max(best["init"], best["read"]) / dram,
        "dram_copying_share": min(_copying(folder, card, best["scale"]) / dram, max(best["init"], best["read"]) / dram),
        "sharpness": _sharpness(folder, card, max(best["init"], best["read"])),
        "block_cycles": block,
        **_launching(folder, launching, (block + l2) / mhz),
        **_atomics(folder, atomics),
    }


def _copying(folder: Path, card: str, streamed: float) -> float:
    """A thread for each element does not fill every card's DRAM, and three streams come nearer."""
    return max([streamed, *(float(row["bandwidth_gb_s"]) for row in rows(folder, "stream", gpu=card, kernel="triad3"))])


def _launching(folder: Path, card: str, one_block_us: float) -> dict[str, float]:
    smallest = min(float(row["time_per_launch_us"]) for row in rows(folder, "small_kernels", gpu=card, launch="graph"))
    narrow = rows(folder, "small_kernels", gpu=card, launch="graph", block_threads=32)
    blocks, times = zip(
        *(
            (int(r["elements"]) / 32, float(r["time_per_launch_us"]))
            for r in narrow
            if 1e5 < int(r["elements"]) < 3.5e5
        ),
        strict=True,
    )
    return {"launch_us": smallest - one_block_us, "block_start_cycles": np.polyfit(blocks, times, 1)[0] * _CLOCKS[card]}


def _atomics(folder: Path, card: str) -> dict[str, float]:
    multiprocessors, like = _ATOMIC_CARDS[card]

    def cycles(dtype: str, stride: int) -> float:
        wanted = {"gpu": card, "dtype": dtype, "stride_elems": stride, "blocks": multiprocessors, "block_threads": 1024}
        return float(rows(folder, "atomic_add", **wanted)[0]["cycles_per_op"]) / (1024 * multiprocessors)

    sectors_per_cycle = _l2_bytes_per_cycle(folder, like) / 32 * multiprocessors / MEASURED_ON[like][3]
    shares = {"atomic_share": 1 / (8 * cycles("f32", 1)) / sectors_per_cycle}
    return shares | {"atomic_cycles": 32 * cycles("i32", 0), "same_word_cycles": cycles("f32", 0)}


def _sharpness(folder: Path, card: str, most: float) -> float:
    """The exponent with which a smooth maximum of latency and bandwidth best gives the curve of a streaming read."""
    found = rows(folder, "stream", gpu=card, kernel="read")
    threads = np.array([int(row["block_threads"]) * int(row["blocks_per_sm"]) for row in found])
    reached = np.array([float(row["bandwidth_gb_s"]) for row in found])
    unloaded = threads * reached[0] / threads[0]

    def error(power: float) -> float:
        return float(np.sum(np.log((unloaded**-power + most**-power) ** (-1 / power) / reached) ** 2))

    return min((tenths / 10 for tenths in range(10, 100)), key=error)


if __name__ == "__main__":
    for each in MEASURED_ON:
        print(
            f"[{each}]", *(f"{key} = {value:.3g}" for key, value in figures(Path(sys.argv[1]), each).items()), sep="\n"
        )
