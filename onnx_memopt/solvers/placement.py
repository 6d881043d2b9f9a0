"""Give blocks with lifetimes their offsets in one arena, as low as can be found."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_memopt.limits import RESOLUTION
from onnx_memopt.solvers.best_fit import GrowingBlock

ALIGNMENT_BYTES = 64

_MOST_PAIR_VISITS = 1_000_000
"""The pairs of blocks that all attempts may visit. Unlike seconds, a count is the same everywhere.
On 300 blocks it gives 1.13 of the bound in 0.6 s; a tenth gives 1.18, ten times as much 1.12."""


class Block(NamedTuple):
    """Bytes that are alive from one step to another, both included."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class PlacedBlocks:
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


def align(size: int) -> int:
    return -(-size // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def lower_bound(blocks: Sequence[Block]) -> int:
    """The most bytes alive at one step."""
    changes = sorted(
        change for size, first, last in blocks for change in ((first, size), (last + 1, -size))
    )
    return max(itertools.accumulate(size for _, size in changes), default=0)


def place(blocks: Sequence[Block]) -> PlacedBlocks:
    """Aligned offsets at which no two blocks that live together overlap."""
    filled = [index for index, block in enumerate(blocks) if block.size]
    padded = [blocks[i]._replace(size=align(blocks[i].size)) for i in filled]
    bound, best = lower_bound(padded), _sweep(padded)
    if _height(padded, best) > bound and (conflicts := _conflicts(padded)):
        visits = sum(map(len, conflicts)) // 2 + len(padded)
        most = max(1, min(_MOST_PAIR_VISITS // visits, 2 * len(_ORDERINGS) + len(padded)))
        for count, found in enumerate(itertools.islice(_attempts(padded, conflicts), most), 1):
            best = min(best, found, key=lambda offsets: _height(padded, offsets))
            is_out_of_orderings = count >= 2 * len(_ORDERINGS)
            if _height(padded, best) <= bound * (1 + RESOLUTION * is_out_of_orderings):
                break
    offsets = [0] * len(blocks)
    for index, offset in zip(filled, best, strict=True):
        offsets[index] = offset
    return PlacedBlocks(tuple(offsets), _height(padded, best), bound)


def _height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((at + block.size for block, at in zip(blocks, offsets, strict=True)), default=0)


def _attempts(blocks: Sequence[Block], conflicts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """Two greedy rules in each ordering; then the best again, with its highest blocks earlier."""
    stacked = []
    for ordering in _ORDERINGS:
        order = sorted(range(len(blocks)), key=list(map(ordering, blocks)).__getitem__)
        yield _first_fit(blocks, conflicts, order)
        yield (offsets := _lowest_first(blocks, conflicts, order))
        stacked.append((_height(blocks, offsets), order, offsets))
    least, order, offsets = min(stacked)
    while True:
        ranks = {
            index: rank / 2 - 1 if offsets[index] + blocks[index].size >= least else rank
            for rank, index in enumerate(order)
        }
        order = sorted(order, key=ranks.__getitem__)
        yield (offsets := _lowest_first(blocks, conflicts, order))
        least = min(least, _height(blocks, offsets))


def _conflicts(blocks: Sequence[Block]) -> list[list[int]] | None:
    """For each block those that live with it, or None if that is too many pairs."""
    conflicts: list[list[int]] = [[] for _ in blocks]
    alive: list[tuple[int, int]] = []
    pairs = 0
    for index in sorted(range(len(blocks)), key=lambda i: blocks[i].first):
        while alive and alive[0][0] < blocks[index].first:
            heapq.heappop(alive)
        pairs += len(alive)
        if pairs > _MOST_PAIR_VISITS:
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


def _lowest_first(
    blocks: Sequence[Block], conflicts: Sequence[Sequence[int]], order: Sequence[int]
) -> list[int]:
    """Always place the block that can lie lowest on those placed so far; `order` breaks ties."""
    floors, waiting = [0] * len(blocks), set(order)
    queue = [(0, rank, index) for rank, index in enumerate(order)]
    while queue:
        floor, rank, index = heapq.heappop(queue)
        if floor < floors[index]:
            heapq.heappush(queue, (floors[index], rank, index))
            continue
        waiting.remove(index)
        for other in waiting.intersection(conflicts[index]):
            floors[other] = max(floors[other], floor + blocks[index].size)
    return floors


def _sweep(blocks: Sequence[Block]) -> list[int]:
    """Allocate and free in the order of time, which stays quick however many live together."""
    heap, offsets = GrowingBlock(), [0] * len(blocks)
    alive: list[tuple[int, int]] = []
    for index in sorted(range(len(blocks)), key=lambda i: (blocks[i].first, -blocks[i].last)):
        while alive and alive[0][0] < blocks[index].first:
            _, dead = heapq.heappop(alive)
            heap.release(offsets[dead], blocks[dead].size)
        offsets[index] = heap.place(blocks[index].size)
        heapq.heappush(alive, (blocks[index].last, index))
    return offsets
