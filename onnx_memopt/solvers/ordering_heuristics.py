"""Quick ways to order a dataflow. None is best everywhere, so the caller scores them all."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from onnx_memopt.solvers.dataflow import Dataflow, Memory, depth_first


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
