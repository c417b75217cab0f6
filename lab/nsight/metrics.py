"""The quantities that the lab takes from a profiler, and the launches that carry them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_GLOBAL = "l1tex__t_{}_pipe_lsu_mem_global_op_{}.sum"

# Each quantity's label, and its ncu metric.
QUANTITIES = {
    "duration_us": ("µs", "gpu__time_duration.sum"),
    "threads_per_warp": ("threads per warp", "smsp__average_thread_inst_executed_per_inst_executed.ratio"),
    "warp_instructions": ("warp instructions", "smsp__inst_executed.sum"),
    "eligible": ("eligible cycles %", "smsp__issue_active.avg.pct_of_peak_sustained_active"),
    "no_instruction": (
        "no-instruction stalls",
        "smsp__average_warps_issue_stalled_no_instruction_per_issue_active.ratio",
    ),
    "occupancy": ("occupancy %", "sm__warps_active.avg.pct_of_peak_sustained_active"),
    "load_sectors": ("load sectors", _GLOBAL.format("sectors", "ld")),
    "load_requests": ("load requests", _GLOBAL.format("requests", "ld")),
    "store_sectors": ("store sectors", _GLOBAL.format("sectors", "st")),
    "dram_bytes": ("DRAM bytes", "dram__bytes.sum"),
    "atomics": ("atomics", _GLOBAL.format("requests", "atom")),
    "reductions": ("reductions", _GLOBAL.format("requests", "red")),
    "registers": ("registers", "launch__registers_per_thread"),
}
LABELS = {name: label for name, (label, _) in QUANTITIES.items()}
COLLECTED = [metric for _, metric in QUANTITIES.values()]

# Metrics that add up to a quantity in exports that the lab did not make.
# The default page gives titles in place of names.
ALTERNATIVES = {
    "duration_us": [["Duration"]],
    "threads_per_warp": [["smsp__thread_inst_executed_per_inst_executed.ratio"], ["Avg. Active Threads Per Warp"]],
    "warp_instructions": [["Executed Instructions"]],
    "eligible": [["One or More Eligible"], ["smsp__issue_active.avg.pct"]],
    "occupancy": [["Achieved Occupancy"]],
    "registers": [["Registers Per Thread"]],
    "dram_bytes": [
        ["dram__bytes_read.sum", "dram__bytes_write.sum"],
        ["dram__bytes_op_read.sum", "dram__bytes_op_write.sum"],
    ],
}
_WEIGHTS = {"threads_per_warp": "warp_instructions", "no_instruction": "warp_instructions"}
_WEIGHTS |= {"eligible": "duration_us", "occupancy": "duration_us"}


@dataclass
class Launched:
    """`calls` launches of a kernel. `ranges` are the NVTX ranges around them, outermost first, as (domain, name)."""

    kernel: str
    metrics: dict[str, float]
    ranges: list[tuple[str, str]] = field(default_factory=list)
    calls: int = 1


def combined(launches: Sequence[dict[str, float]]) -> dict[str, float]:
    """Counters add up, and rates are averaged by the instructions or the time that they are rates of."""
    total = {}
    for name in LABELS:
        values = [metrics[name] for metrics in launches if name in metrics]
        if values and len(values) == len(launches):
            if name in _WEIGHTS:
                weights = [metrics.get(_WEIGHTS[name]) or 1 for metrics in launches]
                total[name] = sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
            else:
                total[name] = max(values) if name == "registers" else sum(values)
    return total
