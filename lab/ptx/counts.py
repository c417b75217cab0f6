"""What a launch does, counted for warps of 32 and waves of 64 threads at once."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from lab.model.counts import Counts
from lab.ptx.threads import WAVES, Group

if TYPE_CHECKING:
    from lab.ptx.memory import Region

Array = np.ndarray
_BATCH = 1 << 16


class Footprint:
    """Who touched each word of a region during a launch, and whether the first touch was a read."""

    def __init__(self, words: int) -> None:
        self.first = np.full(words, -1, np.int64)
        self.read_first, self.written, self.shared = np.zeros((3, words), bool)

    def add(self, words: Array, threads: Array, reads: Array, writes: Array) -> None:
        fresh = np.flatnonzero(self.first[words] < 0)[::-1]  # Backwards, so that the earliest is assigned last.
        self.first[words[fresh]], self.read_first[words[fresh]] = threads[fresh], reads[fresh]
        self.shared[words[self.first[words] != threads]] = True
        self.written[words[writes]] = True


class Tally:
    """Accesses are logged and worked off in batches, since most are too small to be worth a sort each."""

    def __init__(self, watch: bool) -> None:
        self.totals: dict[int, Counter[str]] = {width: Counter(launches=1) for width in WAVES}
        self.footprints: dict[Region, Footprint] | None = {} if watch else None
        self._log: dict[Region, list[tuple[str, int, Array, Array]]] = {}
        self._logged = 0
        self._hits: dict[Region, Array] = {}

    def add(self, name: str, amount: int) -> None:
        for total in self.totals.values():
            total[name] += amount

    def access(self, kind: str, size: int, group: Group, region: "Region", offsets: Array) -> None:
        self._log.setdefault(region, []).append((kind, size, group.index, offsets))
        self._threads = group.threads
        self._logged += group.size + 16
        if self._logged > _BATCH:
            self.flush()

    def flush(self) -> None:
        for region, entries in self._log.items():
            kinds, sizes, indices, parts = zip(*entries, strict=True)
            request = np.repeat(np.arange(len(entries)), [len(part) for part in parts])
            index, offsets = np.concatenate(indices), np.concatenate(parts)
            kind = np.array([("load", "store", "atomic").index(k) for k in kinds], np.int8)[request]
            self._count_sectors(request, index, offsets, kind)
            if "atomic" in kinds:
                hits = self._hits.setdefault(region, np.zeros(len(region.words), np.int64))
                np.add.at(hits, offsets[kind == 2] >> 2, 1)
            if self.footprints is not None:
                self._trace(region, np.array(sizes)[request], index, offsets, kind)
        self._log.clear()
        self._logged = 0

    def _count_sectors(self, request: Array, index: Array, offsets: Array, kind: Array) -> None:
        """One sort serves both widths: the last bit of a key says which half of the wave the thread is in."""
        threads = self._threads
        keys = (request << 16 | threads.wave[64][index]) << 32 | offsets >> 5 << 1 | threads.tid[index] >> 5 & 1
        for code, name in enumerate(("load", "store", "atomic")):
            if len(chosen := keys[kind == code]):
                requests = chosen >> 32 << 1 | chosen & 1
                chosen.sort()
                for total, half in zip(self.totals.values(), (0, 1), strict=True):
                    total[f"{name}_requests"] += 1 + int(np.count_nonzero(np.diff(requests >> half)))
                    total[f"{name}_sectors"] += 1 + int(np.count_nonzero(np.diff(chosen >> half)))

    def _trace(self, region: "Region", sizes: Array, index: Array, offsets: Array, kind: Array) -> None:
        assert self.footprints is not None
        if region not in self.footprints:
            self.footprints[region] = Footprint(len(region.words))
        words, reads = offsets >> 2, (kind != 1) | (sizes < 4)  # Storing part of a word keeps the rest of it.
        access: Array | slice = slice(None)
        if sizes.max() > 4:
            access, extra = np.nonzero(np.arange(8) * 4 < sizes[:, None])
            words = words[access] + extra
        self.footprints[region].add(words, self._threads.serial[index][access], reads[access], (kind != 0)[access])

    @property
    def private(self) -> bool:
        """Whether no thread wrote what another touched. Then no order of threads can change the result."""
        return self.footprints is not None and not any((f.shared & f.written).any() for f in self.footprints.values())

    def result(self) -> dict[int, Counts]:
        contention = max((hits.max() for hits in self._hits.values()), default=0)
        totals = {width: {**total, "contention": contention} for width, total in self.totals.items()}
        return {width: Counts(**{name: int(n) for name, n in total.items()}) for width, total in totals.items()}
