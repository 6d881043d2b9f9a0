"""The runtime's two allocators, on plain integers: its arena and its memory pattern."""

from __future__ import annotations

from onnx_memopt.solvers.best_fit import Gaps, GrowingBlock
from onnx_memopt.units import GIB, MIB

MOST_RESERVED_BYTES = 4 * GIB + 1
"""The largest request that reserves a region. The next, of 8 GiB, overflows a 32-bit count."""

_CHUNK_BYTES = 256
_HANDLE_BYTES = 8
"""Bookkeeping for each chunk-sized piece of a region, written when the region is made."""
_FIRST_REGION_BYTES = MIB
_LARGEST_DOUBLING_BYTES = GIB
_MOST_WASTED_BYTES = 128 * MIB
_PATTERN_ALIGNMENT = 64


def _round_up(nbytes: int, multiple: int) -> int:
    return max(1, -(-nbytes // multiple)) * multiple


class Arena:
    """Best fit within regions of doubling size, which are never given back."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self._gaps = Gaps()
        self._next_region_bytes = _FIRST_REGION_BYTES
        self._lowest_address = 0
        self._chunk_bytes: dict[int, int] = {}
        self._written: dict[int, int] = {}

    def allocate(self, nbytes: int) -> int:
        """An address for `nbytes`. They count as resident only once they are written."""
        wanted = _round_up(nbytes, _CHUNK_BYTES)
        address, size = self._gaps.take_best(wanted) or self._add_region(wanted)
        if size >= 2 * wanted or size - wanted >= _MOST_WASTED_BYTES:
            self._gaps.add(address + wanted, size - wanted)
            size = wanted
        self._chunk_bytes[address] = size
        return address

    def free(self, address: int) -> None:
        self._gaps.add(address, self._chunk_bytes.pop(address))

    def write(self, address: int, nbytes: int) -> None:
        self._written[address] = max(nbytes, self._written.get(address, 0))

    def resident_bytes(self) -> int:
        """What the operating system had to provide: every byte that was ever written."""
        total, reached = 0, self._lowest_address
        for start, nbytes in sorted(self._written.items()):
            total += max(0, start + nbytes - max(start, reached))
            reached = max(reached, start + nbytes)
        return total + self.reserved_bytes // _CHUNK_BYTES * _HANDLE_BYTES

    def _add_region(self, wanted: int) -> tuple[int, int]:
        size = self._next_region_bytes
        if size >= wanted:
            self._next_region_bytes = min(2 * size, _LARGEST_DOUBLING_BYTES)
        else:
            size = self._next_region_bytes = 1 << (wanted - 1).bit_length()
        self.reserved_bytes += size
        # Later mappings lie lower, which decides between equal gaps. Regions never merge.
        self._lowest_address -= size + _CHUNK_BYTES
        return self._lowest_address, size


class PatternRecorder(GrowingBlock):
    """Gives each allocation of a graph's first run an offset in the block that later runs use."""

    def place(self, nbytes: int) -> int:
        return super().place(_round_up(nbytes, _PATTERN_ALIGNMENT))

    def release(self, offset: int, nbytes: int) -> None:
        super().release(offset, _round_up(nbytes, _PATTERN_ALIGNMENT))
