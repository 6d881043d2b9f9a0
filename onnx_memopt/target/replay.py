"""A run's allocations, played through the runtime's arena and memory patterns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.arena import Arena, PatternRecorder
from onnx_memopt.target.buffers import Lifetime, buffers
from onnx_memopt.target.control import held_bytes, is_flat, stacked_bytes, trip_count
from onnx_memopt.target.program import Kernel, Program, Tensor

_MOST_PIECES = 64
"""A Loop's results from each trip are played as this many pieces at most."""


class _BufferSteps:
    """A program's buffers by the steps at which they come and go, and its pattern once known."""

    def __init__(self, program: Program) -> None:
        self.starting: dict[int, list[Lifetime]] = defaultdict(list)
        self.ending: dict[int, list[Lifetime]] = defaultdict(list)
        for buffer in buffers(program):
            if buffer.tensor.nbytes:
                self.starting[buffer.first_step].append(buffer)
                if not buffer.is_output:
                    self.ending[buffer.last_step].append(buffer)
        self.offsets: list[int] = []
        self.block_bytes: int | None = None


_Release = Callable[[], None]


def _take(arena: Arena, nbytes: int) -> _Release:
    address = arena.allocate(nbytes)
    arena.write(address, nbytes)
    return partial(arena.free, address)


class _Frame:
    """The tensors of one run of a graph. The first records a pattern, and later ones follow it."""

    def __init__(self, arena: Arena, schedule: _BufferSteps, has_pattern: bool) -> None:
        self._arena, self._schedule, self._offsets = arena, schedule, iter(schedule.offsets)
        self._block = arena.allocate(schedule.block_bytes) if schedule.block_bytes else None
        self._recorder = PatternRecorder() if has_pattern and schedule.block_bytes is None else None

    def take(self, nbytes: int) -> _Release:
        if self._block is not None:
            self._arena.write(self._block + next(self._offsets), nbytes)
            return lambda: None
        free = _take(self._arena, nbytes)
        if (recorder := self._recorder) is None:
            return free
        self._schedule.offsets.append(offset := recorder.place(nbytes))

        def release() -> None:
            free()
            recorder.release(offset, nbytes)

        return release

    def close(self) -> None:
        if self._recorder:
            self._schedule.block_bytes = self._recorder.block_bytes
        if self._block is not None:
            self._arena.free(self._block)


class Replay:
    """One inference session."""

    def __init__(self, shapes: Shapes) -> None:
        self.arena = Arena()
        self._shapes = shapes
        self._schedules: dict[Program, _BufferSteps] = {}

    def run(self, program: Program, reserved_bytes: int = 0) -> None:
        """One call of `run`, whose results the caller then drops."""
        if reserved_bytes:
            self.arena.free(self.arena.allocate(reserved_bytes))
        self._execute(program, {})

    def _execute(
        self,
        program: Program,
        lent: Mapping[Tensor, Callable[[], None]],
        outer: _Frame | None = None,
    ) -> None:
        """Run a graph once, and drop its outputs. A flat tile runs in the `outer` frame.

        An output in `lent` is written to the memory of the node that holds the graph, which the
        function allocates.
        """
        schedule = self._schedules.get(program) or _BufferSteps(program)
        self._schedules[program] = schedule
        frame = outer or _Frame(self.arena, schedule, program.has_pattern)
        held: dict[Lifetime, _Release] = {}
        placed: set[Lifetime] = set()

        def place(buffer: Lifetime) -> None:
            if buffer in placed:
                return
            placed.add(buffer)
            if buffer.tensor in lent:
                lent[buffer.tensor]()
            elif buffer.is_output:
                held[buffer] = _take(self.arena, buffer.tensor.nbytes)
            else:
                held[buffer] = frame.take(buffer.tensor.nbytes)

        for step, kernel in enumerate(program.kernels):
            starting = schedule.starting.get(step, [])
            if kernel.body:
                self._run_body(kernel, starting, place, frame if is_flat(kernel.node) else None)
            for buffer in starting:
                place(buffer)
            if kernel.unwritten_bytes:
                self.arena.free(self.arena.allocate(kernel.unwritten_bytes))
            for release in [_take(self.arena, nbytes) for nbytes in kernel.scratch_bytes]:
                release()
            for buffer in schedule.ending.get(step, ()):
                if buffer in held:
                    held.pop(buffer)()
        if outer is None:
            frame.close()
        for release in held.values():
            release()

    def _run_body(
        self,
        kernel: Kernel,
        starting: list[Lifetime],
        place: Callable[[Lifetime], None],
        outer: _Frame | None,
    ) -> None:
        body, trips = kernel.body, trip_count(kernel.node, self._shapes)
        if body is None or trips < 1:
            return
        take = outer.take if outer else partial(_take, self.arena)
        held = [take(nbytes) for nbytes in held_bytes(kernel.node, self._shapes) if nbytes]
        lent: dict[Tensor, Callable[[], None]] = {}
        if kernel.node.op_type != "Loop":
            own = {buffer.tensor: buffer for buffer in starting}
            for inner, tensor in zip(body.outputs, kernel.outputs, strict=False):
                lent[inner] = partial(place, own[tensor]) if tensor in own else lambda: None
        # Two trips show all that a body does: the first records its pattern, the second uses it.
        is_new = body not in self._schedules and outer is None
        for _ in range(min(trips, 2 if is_new else 1)):
            self._execute(body, lent, outer)
        pieces = min(trips, _MOST_PIECES)
        for nbytes in stacked_bytes(kernel.node, self._shapes):
            held += [take(nbytes // pieces) for _ in range(pieces)]
        for buffer in starting:
            place(buffer)
        for release in held:
            release()
