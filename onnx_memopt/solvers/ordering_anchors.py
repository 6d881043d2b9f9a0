"""Which blocks a depth-first executor must be sent to, in turn, to keep to an order."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnx_memopt.solvers.dataflow import Dataflow, depth_first, peak_bytes

_SIMULATED_BLOCKS = 150_000  # The effort spent on doing with fewer anchors.


def choose_anchors(
    flow: Dataflow, order: Sequence[int], limit_bytes: int, barred: Collection[int] = ()
) -> list[int] | None:
    """Few blocks that, each run after all it needs, keep the peak within `limit_bytes`.

    The executor may take a block's producers from the first or from the last, since fusing nodes
    changes its choice. Blocks in `barred` are never chosen. None if the limit cannot be kept.
    """
    position = {block: index for index, block in enumerate(order)}
    forwards = [sorted(producers, key=position.__getitem__) for producers in flow.producers]
    backwards = [producers[::-1] for producers in forwards]
    leaves = [block for block in order if not flow.consumers[block]]

    def holds(anchors: Collection[int]) -> bool:
        roots = [*sorted(anchors, key=position.__getitem__), *reversed(leaves)]
        return all(
            peak_bytes(flow, depth_first(roots, producers)) <= limit_bytes
            for producers in (backwards, forwards)
        )

    if len(leaves) == 1 and holds([]):
        return []
    # An end of the graph without an anchor could be visited before all the anchors.
    ends = {*leaves, *(flow.maker[tensor] for tensor in flow.outputs)}
    fixed = [block for block in ends if block not in barred]
    # A block that the next one reads from is run on the way to it.
    optional = [
        block
        for block in order
        if block not in ends
        and block not in barred
        and block not in flow.producers[order[position[block] + 1]]
    ]
    if not holds(fixed + optional):
        return None

    optional.sort(key=lambda block: _bytes_touched(flow, block))
    kept = set(optional)
    batches = [optional] if optional else []
    for _ in range(max(4, _SIMULATED_BLOCKS // len(order))):
        if not batches:
            break
        batch = batches.pop(0)
        if holds([*fixed, *kept.difference(batch)]):
            kept.difference_update(batch)
        elif half := len(batch) // 2:
            batches += [batch[:half], batch[half:]]
    return sorted([*fixed, *kept], key=position.__getitem__)


def _bytes_touched(flow: Dataflow, block: int) -> int:
    steps = [flow.steps[index] for index in flow.blocks[block]]
    tensors = [tensor for step in steps for tensor in (*step.reads, *step.writes)]
    return max((flow.tensor_bytes[flow.buffer_of[tensor]] for tensor in tensors), default=0)
