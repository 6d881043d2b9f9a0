"""Which blocks a depth-first executor must be sent to, in turn, to keep to an order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise

from onnx_memopt.limits import MOST_TRIALS
from onnx_memopt.solvers.dataflow import Dataflow, depth_first, peak_bytes


class Anchoring:
    """Blocks that, each run after all it needs, keep the peak of `order` within `limit_bytes`.

    The executor may take a block's producers from the first or from the last, since fusing nodes
    changes its choice. Blocks in `barred` are never chosen.
    """

    def __init__(
        self, flow: Dataflow, order: Sequence[int], limit_bytes: int, barred: Collection[int] = ()
    ) -> None:
        self._flow, self._limit_bytes = flow, limit_bytes
        self._position = {block: index for index, block in enumerate(order)}.__getitem__
        forwards = [sorted(producers, key=self._position) for producers in flow.producers]
        self._walks = [producers[::-1] for producers in forwards], forwards
        self._leaves = [block for block in order if not flow.consumers[block]]
        # An end of the graph without an anchor could be visited before all the anchors.
        ends = {*self._leaves, *(flow.maker[tensor] for tensor in flow.outputs)}
        self._ends = [block for block in ends if block not in barred]
        # A block that the next one reads from is run on the way to it.
        self._breaks = [
            block
            for block, following in pairwise(order)
            if not (block in ends or block in barred or block in flow.producers[following])
        ]

    def is_possible(self) -> bool:
        return self._holds(self._ends + self._breaks)

    def few_anchors(self) -> list[int]:
        """A small set of anchors, in order. Ever smaller batches are removed, smallest first."""
        if len(self._leaves) == 1 and self._holds([]):
            return []
        kept = set(self._breaks)
        batches = [sorted(self._breaks, key=self._bytes_touched)]
        for _ in range(max(2, MOST_TRIALS // len(self._flow.blocks))):
            if not batches:
                break
            batch = batches.pop(0)
            if self._holds([*self._ends, *kept.difference(batch)]):
                kept.difference_update(batch)
            elif half := len(batch) // 2:
                batches += [batch[:half], batch[half:]]
        return sorted([*self._ends, *kept], key=self._position)

    def _holds(self, anchors: Collection[int]) -> bool:
        roots = [*sorted(anchors, key=self._position), *reversed(self._leaves)]
        return all(
            peak_bytes(self._flow, depth_first(roots, producers)) <= self._limit_bytes
            for producers in self._walks
        )

    def _bytes_touched(self, block: int) -> int:
        flow = self._flow
        steps = [flow.steps[index] for index in flow.blocks[block]]
        tensors = [tensor for step in steps for tensor in (*step.reads, *step.writes)]
        return max((flow.tensor_bytes[flow.buffer_of[tensor]] for tensor in tensors), default=0)
