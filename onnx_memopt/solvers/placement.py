"""Give blocks with lifetimes their offsets in one arena, as low as can be found."""

from __future__ import annotations

import bisect
import heapq
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

ALIGNMENT_BYTES = 64
DEFAULT_SEARCH_SECONDS = 3.0

# First fit costs time for each pair of blocks that live together; past this, sweep instead.
_MAX_CONFLICTS = 1_000_000
_MAX_SEARCHED_BLOCKS = 3000
# A gap to the lower bound that is not worth a search.
_NEGLIGIBLE_SHARE = 0.005
_NEGLIGIBLE_BYTES = 4096


class Block(NamedTuple):
    """Bytes that are alive from one step to another, both included."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Placement:
    offsets: tuple[int, ...]
    height: int
    lower_bound: int


_ORDERINGS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (-block.size, -block.last),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (block.size * (block.first - block.last - 1), block.first),
    lambda block: (-block.last, -block.size),
    lambda block: (block.first, -block.size),
)


def align(size: int, alignment: int = ALIGNMENT_BYTES) -> int:
    return -(-size // alignment) * alignment


def lower_bound(blocks: Sequence[Block]) -> int:
    """The most bytes alive at one step."""
    changes = sorted(
        change for size, first, last in blocks for change in ((first, size), (last + 1, -size))
    )
    return max(itertools.accumulate(size for _, size in changes), default=0)


def place(
    blocks: Sequence[Block],
    *,
    alignment: int = ALIGNMENT_BYTES,
    search_seconds: float = DEFAULT_SEARCH_SECONDS,
) -> Placement:
    """Offsets, multiples of `alignment`, at which no two blocks that live together overlap.

    First fit in a few orders meets the lower bound on most graphs. Where it does not, a search
    follows, which counts its steps, so that only a slow machine meets the time limit.
    """
    deadline = time.monotonic() + search_seconds
    filled = [index for index, block in enumerate(blocks) if block.size]
    padded = [blocks[i]._replace(size=align(blocks[i].size, alignment)) for i in filled]
    bound = lower_bound(padded)
    good_enough = bound + int(bound * _NEGLIGIBLE_SHARE)
    best = _place_greedily(padded, bound)
    worth_searching = _height(padded, best) > max(good_enough, bound + _NEGLIGIBLE_BYTES)
    if worth_searching and search_seconds > 0 and len(padded) <= _MAX_SEARCHED_BLOCKS:
        # Imported late: the solver's package takes longer to load than most placements take.
        from onnx_memopt.solvers.placement_search import search_below

        height = _height(padded, best)
        best = search_below(padded, height, bound, good_enough, deadline) or best
    offsets = [0] * len(blocks)
    for index, offset in zip(filled, best, strict=True):
        offsets[index] = offset
    return Placement(tuple(offsets), _height(padded, best), bound)


def _height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((at + block.size for block, at in zip(blocks, offsets, strict=True)), default=0)


def _place_greedily(blocks: Sequence[Block], bound: int) -> list[int]:
    best = _sweep(blocks)
    conflicts = None if _height(blocks, best) == bound else _conflicts(blocks)
    if conflicts is None:
        return best
    for ordering in _ORDERINGS:
        order = sorted(range(len(blocks)), key=list(map(ordering, blocks)).__getitem__)
        offsets = _first_fit(blocks, conflicts, order)
        best = min(best, offsets, key=lambda found: _height(blocks, found))
        if _height(blocks, best) == bound:
            break
    return best


def _conflicts(blocks: Sequence[Block]) -> list[list[int]] | None:
    """For each block those that live with it, or None if that is too many pairs."""
    conflicts: list[list[int]] = [[] for _ in blocks]
    alive: list[tuple[int, int]] = []
    pairs = 0
    for index in sorted(range(len(blocks)), key=lambda i: blocks[i].first):
        while alive and alive[0][0] < blocks[index].first:
            heapq.heappop(alive)
        pairs += len(alive)
        if pairs > _MAX_CONFLICTS:
            return None
        for _, other in alive:
            conflicts[index].append(other)
            conflicts[other].append(index)
        heapq.heappush(alive, (blocks[index].last, index))
    return conflicts


def _first_fit(
    blocks: Sequence[Block], conflicts: Sequence[Sequence[int]], order: Sequence[int]
) -> list[int]:
    spans = [(0, 0)] * len(blocks)
    for index in order:
        size, offset = blocks[index].size, 0
        for start, end in sorted(map(spans.__getitem__, conflicts[index])):
            if start - offset >= size:
                break
            offset = max(offset, end)
        spans[index] = (offset, offset + size)
    return [start for start, _ in spans]


class _Heap:
    """A best-fit allocator whose holes are kept by size, and joined when they touch."""

    def __init__(self) -> None:
        self._top = 0
        self._holes: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        position = bisect.bisect_left(self._holes, (size, 0))
        if position == len(self._holes):
            self._top += size
            return self._top - size
        start = self._holes[position][1]
        self.release(start + size, self._remove(start))
        return start

    def release(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        if end in self._end_of:
            end = self._remove(end)
        if end == self._top:
            self._top = start
            return
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._holes, (end - start, start))

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end


def _sweep(blocks: Sequence[Block]) -> list[int]:
    """Allocate and free in the order of time, which stays quick however many live together."""
    heap, offsets = _Heap(), [0] * len(blocks)
    alive: list[tuple[int, int]] = []
    for index in sorted(range(len(blocks)), key=lambda i: (blocks[i].first, -blocks[i].last)):
        while alive and alive[0][0] < blocks[index].first:
            _, dead = heapq.heappop(alive)
            heap.release(offsets[dead], offsets[dead] + blocks[dead].size)
        offsets[index] = heap.take(blocks[index].size)
        heapq.heappush(alive, (blocks[index].last, index))
    return offsets
