"""A computation as plain integers, and the bytes that an order of it keeps alive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, slots=True)
class FlowStep:
    """One operator. Tensors are numbers; those that no step writes are left out."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    scratch_bytes: int = 0
    overwrites: bool = False
    """Whether the first result takes the buffer of `reads[0]` when that dies in this step."""
    seconds: float = 0.0
    repeatable: bool = True
    repeat_overwrites: bool = True
    """False if only its first run can overwrite."""


@dataclass(frozen=True)
class Dataflow:
    """Steps in a valid order, cut into blocks that run without interruption."""

    steps: Sequence[FlowStep]
    blocks: Sequence[range]
    """Consecutive runs of steps. Other blocks read only what the last step of a block writes."""
    buffer_of: Sequence[int]
    """For each tensor, the one that owns its bytes: itself, unless it is a view."""
    tensor_bytes: Sequence[int]
    """Zero for a view."""
    outputs: frozenset[int] = frozenset()
    """Tensors that stay alive to the end."""

    @cached_property
    def maker(self) -> list[int]:
        """The block that writes each tensor."""
        maker = [0] * len(self.buffer_of)
        for index, block in enumerate(self.blocks):
            for step in block:
                for tensor in self.steps[step].writes:
                    maker[tensor] = index
        return maker

    @cached_property
    def buffers_read(self) -> list[tuple[int, ...]]:
        """The distinct buffers that each step reads."""
        return [tuple({self.buffer_of[tensor] for tensor in step.reads}) for step in self.steps]

    @cached_property
    def reader_counts(self) -> list[int]:
        """How many steps read each buffer; the end of the run counts as a reader of outputs."""
        counts = [0] * len(self.buffer_of)
        for buffers in (*self.buffers_read, [self.buffer_of[tensor] for tensor in self.outputs]):
            for buffer in buffers:
                counts[buffer] += 1
        return counts

    @cached_property
    def producers(self) -> list[list[int]]:
        """For each block, the other blocks that it reads from, in ascending order."""
        return [
            sorted({self.maker[tensor] for i in block for tensor in self.steps[i].reads} - {index})
            for index, block in enumerate(self.blocks)
        ]

    @cached_property
    def consumers(self) -> list[list[int]]:
        """For each block, the other blocks that read from it, in ascending order."""
        consumers: list[list[int]] = [[] for _ in self.blocks]
        for index, producers in enumerate(self.producers):
            for producer in producers:
                consumers[producer].append(index)
        return consumers


class Memory:
    """The bytes alive while blocks are run, and taken back, one at a time."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._readers_left = list(flow.reader_counts)
        self.live_bytes = 0

    def run(self, block: int) -> int:
        """Run the block, and return the most that was alive in it."""
        flow, left, sizes = self._flow, self._readers_left, self._flow.tensor_bytes
        peak_bytes = 0
        for index in flow.blocks[block]:
            step = flow.steps[index]
            during = self.live_bytes + step.scratch_bytes
            for tensor in step.writes:
                during += sizes[tensor]
                if left[tensor]:
                    self.live_bytes += sizes[tensor]
            for buffer in flow.buffers_read[index]:
                left[buffer] -= 1
                if not left[buffer]:
                    self.live_bytes -= sizes[buffer]
            if step.overwrites and not left[source := flow.buffer_of[step.reads[0]]]:
                during -= min(sizes[source], sizes[step.writes[0]])
            peak_bytes = max(peak_bytes, during)
        return peak_bytes

    def undo(self, block: int, live_bytes: int) -> None:
        """Take back the last block that was run; `live_bytes` were alive before it."""
        for index in self._flow.blocks[block]:
            for buffer in self._flow.buffers_read[index]:
                self._readers_left[buffer] += 1
        self.live_bytes = live_bytes

    def preview(self, block: int) -> tuple[int, int]:
        """The peak in the block and the bytes alive after it, if it were run next."""
        before = self.live_bytes
        result = self.run(block), self.live_bytes
        self.undo(block, before)
        return result


def block_peaks(flow: Dataflow, order: Iterable[int]) -> list[int]:
    """The most bytes alive in each block of `order`."""
    memory = Memory(flow)
    return [memory.run(block) for block in order]


def peak_bytes(flow: Dataflow, order: Iterable[int]) -> int:
    """The most bytes alive at once when the blocks run in `order`."""
    return max(block_peaks(flow, order), default=0)


def unavoidable_bytes(flow: Dataflow) -> int:
    """The most bytes that one step needs by itself: a lower bound for any order."""
    sizes = flow.tensor_bytes
    return max(
        (
            step.scratch_bytes + sum(sizes[t] for t in (*buffers, *step.writes[step.overwrites :]))
            for step, buffers in zip(flow.steps, flow.buffers_read, strict=True)
        ),
        default=0,
    )


def depth_first(roots: Iterable[int], producers: Sequence[Sequence[int]]) -> list[int]:
    """Each root after all that it needs, taking roots and producers in the order given."""
    order: list[int] = []
    seen = [False] * len(producers)
    stack = [(-1, iter(roots))]
    while stack:
        for block in stack[-1][1]:
            if not seen[block]:
                seen[block] = True
                stack.append((block, iter(producers[block])))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]
