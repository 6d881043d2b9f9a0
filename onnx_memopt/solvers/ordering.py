"""The order of a dataflow's blocks that keeps the fewest bytes alive at once."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from onnx_memopt.limits import MOST_TRIALS
from onnx_memopt.solvers.dataflow import Dataflow, Memory, block_peaks, depth_first


def best_order(flow: Dataflow, known_orders: Sequence[Sequence[int]] = ()) -> list[int]:
    """A valid order that is no worse than the flow's own or any of `known_orders`.

    The flow is cut wherever all orders agree. Each part takes the best of several heuristics,
    and the parts that then set the peak are searched exactly, within a bounded effort.
    """
    own = range(len(flow.blocks))
    greedy = least_growth(flow)
    orders = [own, *known_orders, when_needed(flow, own), costliest_first(flow)]
    orders += [greedy, when_needed(flow, greedy)]
    profiles = [block_peaks(flow, order) for order in orders]

    result: list[int] = []
    parts = separable_parts(flow)
    peaks: list[int] = []
    for part in parts:
        tops = [max(profile[part.start : part.stop]) for profile in profiles]
        peaks.append(min(tops))
        result += orders[tops.index(peaks[-1])][part.start : part.stop]
    _improve_exactly(flow, result, parts, peaks)
    return result


def separable_parts(flow: Dataflow) -> list[range]:
    """Runs of blocks that fill the same positions in every valid order."""
    count = len(flow.blocks)
    # A block is a cut point if each earlier block leads to it and each later block follows from it.
    first_consumer = (min(consumers, default=count) for consumers in flow.consumers)
    last_producer = (max(producers, default=-1) for producers in reversed(flow.producers))
    reach_ahead = [0, *accumulate(first_consumer, max)]
    reach_back = [count, *accumulate(last_producer, min)][::-1]
    cuts = {0, count}
    for block in range(count):
        if reach_ahead[block] <= block <= reach_back[block + 1]:
            cuts.update((block, block + 1))
    return [range(start, stop) for start, stop in pairwise(sorted(cuts))]


def _improve_exactly(
    flow: Dataflow, order: list[int], parts: list[range], peaks: list[int]
) -> None:
    """Replace the parts of `order` that set its peak with their best orders."""
    # One way through a part can take the square of its length in trials.
    searchable = [1 < len(part) ** 2 <= MOST_TRIALS for part in parts]
    floor_bytes = max((p for p, ok in zip(peaks, searchable, strict=True) if not ok), default=0)
    memory, trials = Memory(flow), MOST_TRIALS
    for part, peak in zip(parts, peaks, strict=True):
        if peak > floor_bytes:
            trials = max(trials, len(part) ** 2)
            search = _BranchAndBound(flow, memory, part, trials)
            for found, found_peak in search.better_orders(peak):
                order[part.start : part.stop], peak = found, found_peak
                if peak <= floor_bytes:
                    break
            trials -= search.trials
            floor_bytes = max(floor_bytes, peak)
        for block in order[part.start : part.stop]:
            memory.run(block)


class _BranchAndBound:
    """Branch and bound over the sets of blocks already run, which fix the bytes alive."""

    def __init__(self, flow: Dataflow, memory: Memory, part: range, most_trials: int) -> None:
        self._memory, self._part, self._most_trials = memory, part, most_trials
        self._needs = [
            sum(1 << (producer - part.start) for producer in flow.producers[b] if producer in part)
            for b in part
        ]
        self._consumers = [[c for c in flow.consumers[b] if c in part] for b in part]
        self._dead_ends: set[int] = set()
        self.trials = 0

    def better_orders(self, peak_bytes: int) -> Iterator[tuple[list[int], int]]:
        """Ever better orders, with their peaks. The last is optimal unless trials run out."""
        ready = [block for block in self._part if not self._needs[block - self._part.start]]
        while found := self._rest_below(peak_bytes, 0, ready):
            peak_bytes = found[1]
            yield found

    def _rest_below(
        self, limit_bytes: int, done: int, ready: list[int]
    ) -> tuple[list[int], int] | None:
        """An order of the blocks whose bits are not in `done`, and its peak."""
        if not ready:
            return [], 0
        memory, start = self._memory, self._part.start
        for block in self._moves(ready, limit_bytes):
            if self.trials >= self._most_trials:
                return None
            if (after := done | 1 << (block - start)) in self._dead_ends:
                continue
            following = [other for other in ready if other != block]
            following += [
                c for c in self._consumers[block - start] if not self._needs[c - start] & ~after
            ]
            before, peak = memory.live_bytes, memory.run(block)
            rest = self._rest_below(limit_bytes, after, following)
            memory.undo(block, before)
            if rest:
                return [block, *rest[0]], max(peak, rest[1])
        self._dead_ends.add(done)  # A set that fails under one limit fails under every lower one.
        return None

    def _moves(self, ready: list[int], limit_bytes: int) -> list[int]:
        """The blocks worth running next, the most promising first."""
        moves = []
        for block in ready:
            self.trials += 1
            peak, after = self._memory.preview(block)
            if peak < limit_bytes:
                if after <= self._memory.live_bytes:
                    return [block]  # It fits and leaves no more alive: waiting cannot help.
                moves.append((after, block))
        return [block for _, block in sorted(moves)]


def least_growth(flow: Dataflow) -> list[int]:
    """Run a block that frees memory as soon as there is one; otherwise keep to the flow's order."""
    memory = Memory(flow)
    waiting = [len(producers) for producers in flow.producers]
    readers = _reading_blocks(flow)
    done = [False] * len(flow.blocks)
    order: list[int] = []
    for first in range(len(flow.blocks)):
        worth_a_look = [first]
        while worth_a_look:
            block = heapq.heappop(worth_a_look)
            if done[block] or waiting[block]:
                continue
            if block != first and memory.preview(block)[1] > memory.live_bytes:
                continue
            memory.run(block)
            done[block] = True
            order.append(block)
            for consumer in flow.consumers[block]:
                waiting[consumer] -= 1
                heapq.heappush(worth_a_look, consumer)
            for buffer in {b for step in flow.blocks[block] for b in flow.buffers_read[step]}:
                readers[buffer].discard(block)
                if len(readers[buffer]) == 1:  # Its last reader would now free it.
                    heapq.heappush(worth_a_look, next(iter(readers[buffer])))
    return order


def when_needed(flow: Dataflow, order: Sequence[int]) -> list[int]:
    """`order`, with each block that leaves more alive put off until its result is needed."""
    memory = Memory(flow)
    position = {block: index for index, block in enumerate(order)}
    roots = []
    for block in order:
        before = memory.live_bytes
        memory.run(block)
        if memory.live_bytes < before or not flow.consumers[block]:
            roots.append(block)
    return depth_first(roots, [sorted(p, key=position.__getitem__) for p in flow.producers])


def costliest_first(flow: Dataflow) -> list[int]:
    """Finish one branch at a time, first the one that needs most and leaves least.

    This is Sethi and Ullman's rule, with bytes for registers.
    """
    result_bytes: list[int] = []
    released_bytes: list[int] = []  # What a block's ancestors need at most, less its result.
    producers = []
    for block, unsorted in zip(flow.blocks, flow.producers, strict=True):
        producers.append(sorted(unsorted, key=lambda producer: -released_bytes[producer]))
        need = held = 0
        for producer in producers[-1]:
            held += result_bytes[producer]
            need = max(need, held + released_bytes[producer])
        steps = [flow.steps[index] for index in block]
        sizes = [sum(flow.tensor_bytes[flow.buffer_of[t]] for t in s.writes) for s in steps]
        need = max(need, held + max(sizes) + max(step.scratch_bytes for step in steps))
        result_bytes.append(sizes[-1])
        released_bytes.append(need - sizes[-1])
    leaves = [block for block, consumers in enumerate(flow.consumers) if not consumers]
    return depth_first(sorted(leaves, key=lambda leaf: -released_bytes[leaf]), producers)


def _reading_blocks(flow: Dataflow) -> list[set[int]]:
    readers: list[set[int]] = [set() for _ in flow.buffer_of]
    for index, block in enumerate(flow.blocks):
        for step in block:
            for buffer in flow.buffers_read[step]:
                readers[buffer].add(index)
    return readers
