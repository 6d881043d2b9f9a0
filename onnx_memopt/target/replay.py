"""A run's allocations, played through the runtime's arena and memory patterns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.arena import Arena, PatternRecorder
from onnx_memopt.target.buffers import Lifetime, buffers
from onnx_memopt.target.control import (
    held_bytes,
    stacked_bytes,
    trip_count,
)
from onnx_memopt.target.program import Kernel, Program, Tensor

_MOST_PIECES = 64
"""A Loop's results from each trip are played as this many pieces at most."""


class _Schedule:
    """A program's buffers by the steps at which they come and go, and its pattern once known."""

    def __init__(self, program: Program) -> None:
        self.starting: dict[int, list[Lifetime]] = defaultdict(list)
        self.ending: dict[int, list[Lifetime]] = defaultdict(list)
        for buffer in buffers(program):
            if buffer.tensor.nbytes:
                self.starting[buffer.first_step].append(buffer)
                if not buffer.is_output:
                    self.ending[buffer.last_step].append(buffer)
        self.offsets: dict[Lifetime, int] = {}
        self.block_bytes: int | None = None
        self.has_run = False


class Replay:
    """One inference session."""

    def __init__(self, shapes: Shapes) -> None:
        self.arena = Arena()
        self._shapes = shapes
        self._schedules: dict[Program, _Schedule] = {}

    def run(self, program: Program, reserved_bytes: Sequence[int] = ()) -> None:
        """One call of `run`, whose results the caller then drops."""
        for nbytes in reserved_bytes:
            self.arena.free(self.arena.allocate(nbytes))
        for address in self._execute(program, {}):
            self.arena.free(address)

    def _take(self, nbytes: int) -> int:
        address = self.arena.allocate(nbytes)
        self.arena.write(address, nbytes)
        return address

    def _execute(self, program: Program, lent: Mapping[Tensor, Callable[[], None]]) -> list[int]:
        """Run a graph once, and give the addresses of its outputs.

        An output in `lent` is written to the memory of the node that holds the graph, which the
        function allocates.
        """
        schedule = self._schedules.get(program) or _Schedule(program)
        self._schedules[program] = schedule
        block = self.arena.allocate(schedule.block_bytes) if schedule.block_bytes else None
        recorder = PatternRecorder() if program.has_pattern and not schedule.has_run else None
        addresses: dict[Lifetime, int] = {}
        placed: set[Lifetime] = set()

        def place(buffer: Lifetime) -> None:
            if buffer in placed:
                return
            placed.add(buffer)
            if buffer.tensor in lent:
                lent[buffer.tensor]()
            elif block is not None and not buffer.is_output:
                self.arena.write(block + schedule.offsets[buffer], buffer.tensor.nbytes)
            else:
                addresses[buffer] = self._take(buffer.tensor.nbytes)
                if recorder and not buffer.is_output:
                    schedule.offsets[buffer] = recorder.place(buffer.tensor.nbytes)

        for step, kernel in enumerate(program.kernels):
            starting = schedule.starting.get(step, [])
            if kernel.body:
                self._run_body(kernel, starting, place)
            for buffer in starting:
                place(buffer)
            if kernel.unwritten_bytes:
                self.arena.free(self.arena.allocate(kernel.unwritten_bytes))
            for address in [self._take(nbytes) for nbytes in kernel.scratch_bytes]:
                self.arena.free(address)
            for buffer in schedule.ending.get(step, ()):
                if buffer in addresses:
                    self.arena.free(addresses.pop(buffer))
                    if recorder:
                        recorder.release(schedule.offsets[buffer], buffer.tensor.nbytes)
        if recorder:
            schedule.block_bytes = recorder.block_bytes
        schedule.has_run = True
        if block is not None:
            self.arena.free(block)
        return list(addresses.values())

    def _run_body(
        self, kernel: Kernel, starting: list[Lifetime], place: Callable[[Lifetime], None]
    ) -> None:
        body, trips = kernel.body, trip_count(kernel.node, self._shapes)
        if body is None or trips < 1:
            return
        held = [self._take(nbytes) for nbytes in held_bytes(kernel.node, self._shapes) if nbytes]
        lent: dict[Tensor, Callable[[], None]] = {}
        if kernel.node.op_type != "Loop":
            own = {buffer.tensor: buffer for buffer in starting}
            for inner, outer in zip(body.outputs, kernel.outputs, strict=False):
                lent[inner] = partial(place, own[outer]) if outer in own else lambda: None
        # Two trips show all that a body does: the first records its pattern, the second uses it.
        is_new = body not in self._schedules
        for _ in range(min(trips, 2 if is_new else 1)):
            for address in self._execute(body, lent):
                self.arena.free(address)
        pieces = min(trips, _MOST_PIECES)
        for nbytes in stacked_bytes(kernel.node, self._shapes):
            held += [self._take(nbytes // pieces) for _ in range(pieces)]
        for buffer in starting:
            place(buffer)
        for address in held:
            self.arena.free(address)
