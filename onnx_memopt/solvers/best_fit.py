"""Allocating by best fit, on plain integers."""

from __future__ import annotations

from bisect import bisect_left, insort


class Gaps:
    """Free address ranges. Neighbours merge, and a request takes the smallest that fits."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def add(self, start: int, nbytes: int) -> None:
        if start + nbytes in self._size_at:
            nbytes += self._remove(start + nbytes)
        before = self.take_before(start)
        start, nbytes = start - before, nbytes + before
        insort(self._by_size, (nbytes, start))
        self._size_at[start] = nbytes
        self._start_before[start + nbytes] = start

    def take_best(self, nbytes: int) -> tuple[int, int] | None:
        """Remove a whole gap, and give its start and size."""
        index = bisect_left(self._by_size, (nbytes,))
        if index == len(self._by_size):
            return None
        start = self._by_size[index][1]
        return start, self._remove(start)

    def take_before(self, end: int) -> int:
        """Remove the gap that ends at an address, if there is one, and give its size."""
        return self._remove(self._start_before[end]) if end in self._start_before else 0

    def _remove(self, start: int) -> int:
        nbytes = self._size_at.pop(start)
        del self._start_before[start + nbytes]
        del self._by_size[bisect_left(self._by_size, (nbytes, start))]
        return nbytes


class GrowingBlock:
    """One block, which grows at its end when no gap in it is large enough."""

    def __init__(self) -> None:
        self.block_bytes = 0
        self._gaps = Gaps()

    def place(self, nbytes: int) -> int:
        if gap := self._gaps.take_best(nbytes):
            offset, size = gap
            if size > nbytes:
                self._gaps.add(offset + nbytes, size - nbytes)
            return offset
        offset = self.block_bytes - self._gaps.take_before(self.block_bytes)
        self.block_bytes = offset + nbytes
        return offset

    def release(self, offset: int, nbytes: int) -> None:
        self._gaps.add(offset, nbytes)
