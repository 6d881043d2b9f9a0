"""When each buffer is used, and what it would cost to compute it again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_memopt.limits import MOST_TRIALS
from onnx_memopt.solvers.dataflow import Dataflow


@dataclass(frozen=True, slots=True)
class Recomputation:
    """A way to get a dropped buffer back."""

    seconds: float
    saved_bytes: int
    sources: tuple[int, ...]
    """Buffers that it starts from, and that are wanted at that time anyway."""
    held: tuple[int, ...]
    """Smaller buffers that it starts from, and that must be kept longer for it."""


class Uses:
    """What the blocks of a dataflow read, make and cost when they run in `order`.

    Buffers of at most `negligible_bytes`, such as shapes, are taken to be there at all times.
    """

    def __init__(self, flow: Dataflow, order: Sequence[int], negligible_bytes: int = 0) -> None:
        self.flow, self.order = flow, order
        self.position = {block: index for index, block in enumerate(order)}
        steps = [[flow.steps[index] for index in block] for block in flow.blocks]
        self.seconds = [sum(step.seconds for step in block) for block in steps]
        self.repeatable = [all(step.repeatable for step in block) for block in steps]

        def counts(tensor: int) -> bool:
            return flow.tensor_bytes[flow.buffer_of[tensor]] > negligible_bytes

        self.results = [[t for t in block[-1].writes if counts(t)] for block in steps]
        self.inputs = [
            {t for step in block for t in step.reads if flow.maker[t] != index and counts(t)}
            for index, block in enumerate(steps)
        ]
        self.input_buffers = [{flow.buffer_of[t] for t in inputs} for inputs in self.inputs]
        self.stages = [
            _stages(flow, block, inputs)
            for block, inputs in zip(flow.blocks, self.input_buffers, strict=True)
        ]

        self.times: list[list[int]] = [[] for _ in flow.buffer_of]
        for time, block in enumerate(order):
            for buffer in self.input_buffers[block]:
                self.times[buffer].append(time)
        self.last_use = [times[-1] if times else -1 for times in self.times]
        self._pinned = {flow.buffer_of[tensor] for tensor in flow.outputs}
        for buffer in self._pinned:
            self.last_use[buffer] = len(order)
        self._ways: dict[tuple[int, int], list[Recomputation]] = {}

    def is_droppable(self, buffer: int) -> bool:
        """Whether the buffer is no output, and its block may run again."""
        return buffer not in self._pinned and self.repeatable[self.flow.maker[buffer]]

    def recomputations(self, buffer: int, time: int) -> list[Recomputation]:
        """The ways to get the buffer back at `time`: holding nothing for it, or holding little."""
        if (buffer, time) not in self._ways:
            sizes = (0, self.flow.tensor_bytes[buffer] // 2)
            found = (self._recomputation(buffer, time, most_held) for most_held in sizes)
            self._ways[buffer, time] = [way for way in found if way]
        return self._ways[buffer, time]

    def _recomputation(self, buffer: int, time: int, most_held_bytes: int) -> Recomputation | None:
        sizes = self.flow.tensor_bytes
        blocks = [self.flow.maker[buffer]]
        seen: set[int] = set()
        sources, held, held_bytes = [], [], 0
        for block in blocks:
            if not self.repeatable[block] or len(blocks) ** 2 > MOST_TRIALS:
                return None
            for source in self.input_buffers[block] - seen:
                seen.add(source)
                if self.last_use[source] >= time:
                    sources.append(source)
                elif held_bytes + sizes[source] <= most_held_bytes:
                    held.append(source)
                    held_bytes += sizes[source]
                elif self.flow.maker[source] not in blocks:
                    blocks.append(self.flow.maker[source])
        seconds = sum(self.seconds[block] for block in blocks)
        return Recomputation(seconds, sizes[buffer] - held_bytes, tuple(sources), tuple(held))


@dataclass(slots=True, eq=False)
class _Neighbourhood:
    seconds: float
    joined: _Neighbourhood | None = None

    def root(self) -> _Neighbourhood:
        root = self
        while root.joined:
            root.joined = root.joined.joined or root.joined
            root = root.joined
        return root


class DroppedCosts:
    """The cost of each connected group of dropped buffers. Groups join, and never split."""

    def __init__(self) -> None:
        self._dropped: dict[int, tuple[Recomputation, _Neighbourhood]] = {}
        self._dependants: dict[int, set[int]] = {}

    def cost_of(self, buffer: int, way: Recomputation) -> float:
        """The seconds for the buffer and for the dropped ones that it needs or that need it."""
        return way.seconds + sum(group.seconds for group in self._around(buffer, way))

    def add(self, buffer: int, way: Recomputation) -> None:
        joined = _Neighbourhood(self.cost_of(buffer, way))
        for group in self._around(buffer, way):
            group.joined = joined
        self._dropped[buffer] = way, joined
        for source in way.sources:
            self._dependants.setdefault(source, set()).add(buffer)

    def remove(self, buffer: int) -> None:
        if buffer in self._dropped:
            way, group = self._dropped.pop(buffer)
            group.root().seconds -= way.seconds
            for source in way.sources:
                self._dependants[source].discard(buffer)

    def _around(self, buffer: int, way: Recomputation) -> list[_Neighbourhood]:
        neighbours = (*way.sources, *self._dependants.get(buffer, ()))
        groups = (self._dropped[other][1].root() for other in neighbours if other in self._dropped)
        return list(dict.fromkeys(groups))


def _stages(flow: Dataflow, block: range, inputs: set[int]) -> list[tuple[int, frozenset[int]]]:
    """For each step: the bytes that the block has allocated, and the inputs it is done with."""
    last_read = {buffer: index for index in block for buffer in flow.buffers_read[index]}
    alive: dict[int, int] = {}
    done: frozenset[int] = frozenset()
    stages = []
    for index in block:
        step = flow.steps[index]
        if step.overwrites and last_read[source := flow.buffer_of[step.reads[0]]] == index:
            done |= {source} & inputs
            alive.pop(source, None)
        alive.update((tensor, flow.tensor_bytes[tensor]) for tensor in step.writes)
        stages.append((sum(alive.values()) + step.scratch_bytes, done))
        done |= {b for b in flow.buffers_read[index] if b in inputs and last_read[b] == index}
        alive = {buffer: size for buffer, size in alive.items() if last_read.get(buffer, 0) > index}
    return stages
