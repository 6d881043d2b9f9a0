"""The evicting executor: each tensor has memory of its own, which it may lose and get back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.limits import MAX_RANK
from onnx_memopt.ops.families import is_repeatable
from onnx_memopt.ops.record import BLOCKED_LAYOUT
from onnx_memopt.runtime.evicting.policy import (
    Evictor,
    Heuristic,
    Machine,
    OverBudgetError,
    Storage,
    Task,
)
from onnx_memopt.runtime.executor import (
    BudgetError,
    Executor,
    Stats,
    budget_for,
    fixed_bytes,
    usable_bytes,
)
from onnx_memopt.runtime.memory import Device, TensorRef
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.sizing import Sizing, bytes_read
from onnx_memopt.runtime.steps import Stepper
from onnx_memopt.solvers.placement import align

_LARGEST_SHAPE_BYTES = 8 * MAX_RANK
"""Shapes are never dropped: that gains nothing, and many recomputations need them."""


@dataclass
class _EvictionProblem:
    sizing: Sizing
    tasks: list[Task]
    storages: list[Storage] = field(default_factory=list)
    storage_of: dict[ir.Value, int] = field(default_factory=dict)
    """Views are under the storage of their source; those of an input have none."""
    values: dict[int, ir.Value] = field(default_factory=dict)
    """For each storage of a tensor, the graph output in it, or else its first value."""


class EvictingExecutor(Executor[_EvictionProblem]):
    budget_bytes: int

    def __init__(self, program: CutModel, budget_bytes: int, heuristic: Heuristic) -> None:
        super().__init__(program, budget_bytes)
        self._heuristic = heuristic
        self._blocks = _Blocks(program.device)

    def prepare(self, sizing: Sizing) -> _EvictionProblem:
        problem = _describe(self.program, sizing)
        if not self._fits(problem, self._room_bytes(problem)):
            raise self._refusal(problem)
        return problem

    def execute(
        self,
        prepared: _EvictionProblem,
        tensors: dict[ir.Value, TensorRef],
        run_options: ort.RunOptions | None,
    ) -> None:
        room_bytes = self._room_bytes(prepared)
        self._blocks.start(room_bytes)
        machine = _Kernels(self.program, self.stepper, prepared, self._blocks, tensors, run_options)
        evictor = Evictor(prepared.tasks, prepared.storages, room_bytes, self._heuristic, machine)
        try:
            evictor.run()
        except OverBudgetError:  # The dry run could not know the sizes that depend on the data.
            raise self._refusal(prepared, "; sizes that depend on the data may raise it") from None
        tensors.update((value, machine.tensor_of(value)) for value in self.program.liveness.outputs)
        self.stats = Stats(
            len(prepared.tasks),
            peak_bytes=fixed_bytes(self.program, prepared.sizing) + evictor.peak_bytes,
            overwrites=evictor.overwrites,
            evictions=evictor.evictions,
            recomputations=evictor.recomputations,
        )

    def _room_bytes(self, problem: _EvictionProblem) -> int:
        return usable_bytes(self.budget_bytes) - fixed_bytes(self.program, problem.sizing)

    def _fits(self, problem: _EvictionProblem, room_bytes: float) -> bool:
        try:
            Evictor(problem.tasks, problem.storages, room_bytes, self._heuristic, Machine()).run()
        except OverBudgetError:
            return False
        return True

    def _refusal(self, problem: _EvictionProblem, advice: str = "") -> BudgetError:
        """The error that names a budget which works while 1% less does not, found by bisection."""
        unlimited = Evictor(problem.tasks, problem.storages, math.inf, self._heuristic, Machine())
        unlimited.run()
        failing, working = max(self._room_bytes(problem), -1), unlimited.peak_bytes
        while working - failing > max(working // 100, 1):
            middle = (failing + working) // 2
            failing, working = (
                (failing, middle) if self._fits(problem, middle) else (middle, working)
            )
        least_bytes = budget_for(fixed_bytes(self.program, problem.sizing) + working)
        return BudgetError(self.budget_bytes, least_bytes, advice)


def _describe(program: CutModel, sizing: Sizing) -> _EvictionProblem:
    problem = _EvictionProblem(sizing, [Task(seconds) for seconds in sizing.seconds])
    storages, storage_of = problem.storages, problem.storage_of
    for index, (segment, task) in enumerate(zip(program.segments, problem.tasks, strict=True)):
        read = [value for node in segment.nodes for value in bytes_read(node, sizing.viewed)]
        read += segment.inputs if segment.is_python else ()
        roots = (sizing.viewed.get(value, value) for value in read)
        task.needs = sorted({storage_of[root] for root in roots if root in storage_of})
        for storage in task.needs:
            storages[storage].readers.append(index)

        can_repeat = all(is_repeatable(n) or n.domain == BLOCKED_LAYOUT for n in segment.nodes)
        for value in segment.outputs:
            root = sizing.viewed.get(value, value)
            if root not in program.liveness.born:
                continue
            if root not in storage_of:
                is_counted = program.device_of(value) == program.device
                nbytes = align(sizing.nbytes.get(value, 0)) if is_counted else 0
                is_tiny = value in sizing.nbytes and nbytes <= _LARGEST_SHAPE_BYTES
                storage_of[root], problem.values[len(storages)] = len(storages), value
                task.makes.append(len(storages))
                storages.append(Storage(value.name or "", nbytes, index))
                storages[-1].is_pinned = is_tiny or not can_repeat
            storage_of[value] = storage = storage_of[root]
            if value.is_graph_output():
                storages[storage].is_pinned = storages[storage].is_output = True
                problem.values[storage] = value

    _allow_overwrites(program, problem)
    for block in sizing.scratch:
        problem.tasks[block.first_step].makes.append(len(storages))
        storages.append(Storage(block.name, align(block.size_bytes), block.first_step))
        storages[-1].is_pinned, storages[-1].least_life = True, block.last_step
    return problem


def _allow_overwrites(program: CutModel, problem: _EvictionProblem) -> None:
    for pair in problem.sizing.pairs:
        node = program.liveness.order[pair.node]
        source, target = node.inputs[pair.input], node.outputs[pair.output]
        assert source is not None
        if pair.kind == "overwrite" and source in problem.storage_of:
            storage = problem.storages[problem.storage_of[target]]
            if not storage.is_output and program.device_of(target) == program.device:
                overwrites = problem.tasks[storage.maker].overwrites
                overwrites[problem.storage_of[target]] = problem.storage_of[source]


class _Blocks:
    """Keeps released memory for the next tensor of its size, while the budget has room for it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare: list[TensorRef] = []
        self._room_bytes = 0

    def start(self, room_bytes: int) -> None:
        self._room_bytes = room_bytes - sum(block.nbytes for block in self._spare)
        self.claim(0)

    def claim(self, nbytes: int) -> None:
        """Count memory that is, or when negative was, allocated elsewhere."""
        self._room_bytes -= nbytes
        while self._spare and self._room_bytes < 0:
            self._room_bytes += self._spare.pop(0).nbytes

    def take(self, nbytes: int) -> TensorRef:
        for position in reversed(range(len(self._spare))):
            if self._spare[position].shape == (nbytes,):
                return self._spare.pop(position)
        self.claim(nbytes)
        return self._device.allocate(nbytes)

    def give_back(self, block: TensorRef) -> None:
        self._spare.append(block)


class _Kernels(Machine):
    def __init__(
        self,
        program: CutModel,
        stepper: Stepper,
        problem: _EvictionProblem,
        blocks: _Blocks,
        given: dict[ir.Value, TensorRef],
        run_options: ort.RunOptions | None,
    ) -> None:
        self._program, self._stepper, self._problem = program, stepper, problem
        self._blocks, self._given, self._run_options = blocks, given, run_options
        self._shapes = dict(problem.sizing.shapes)
        self._memory: dict[int, TensorRef] = {}
        self._own: dict[int, TensorRef] = {}
        """Storages outside the blocks: outputs, those on the host, and those of unknown size."""
        self._nowhere = program.device.allocate(0)._replace(shape=())

    def allocate(self, storage: int) -> None:
        program, value = self._program, self._problem.values.get(storage)
        nbytes = self._problem.storages[storage].nbytes
        if value is None or (
            value in self._problem.sizing.shapes
            and not value.is_graph_output()
            and program.device_of(value) == program.device
        ):
            self._memory[storage] = self._blocks.take(nbytes)
            return
        self._blocks.claim(nbytes)
        if value in self._given:
            self._own[storage] = self._given[value]
        elif value in self._problem.sizing.shapes:
            shape, dtype = self._shapes[value], program.dtypes[value]
            self._own[storage] = program.device_of(value).empty(shape, dtype)

    def release(self, storage: int) -> None:
        if storage in self._memory:
            self._blocks.give_back(self._memory.pop(storage))
        else:
            del self._own[storage]
            self._blocks.claim(-self._problem.storages[storage].nbytes)

    def hand_over(self, source: int, target: int) -> None:
        self._memory[target] = self._memory[source]  # The source's entry goes after the kernel ran.

    def tensor_of(self, value: ir.Value) -> TensorRef:
        """The value's memory. An evicted one, of which only the shape is read, has no bytes."""
        storage = self._problem.storage_of.get(value)
        if storage is None:
            home = self._given[self._problem.sizing.viewed.get(value, value)]
        else:
            nowhere = self._nowhere._replace(device=self._program.device_of(value))
            home = self._own.get(storage) or self._memory.get(storage, nowhere)
        shape = self._shapes.get(value, home.shape)
        return home._replace(shape=shape, dtype=self._program.dtypes[value])

    def execute(self, task: int) -> dict[int, int]:
        program, problem = self._program, self._problem
        segment, plan = program.segments[task], problem.tasks[task]
        is_placed = [
            v in problem.sizing.shapes or problem.storage_of[v] in self._own
            for v in segment.outputs
        ]
        outputs = [
            self.tensor_of(value) if placed else program.device_of(value)
            for value, placed in zip(segment.outputs, is_placed, strict=True)
        ]
        scratch = {
            problem.storages[storage].name: self._memory[storage]
            for storage in plan.makes
            if storage not in problem.values
        }
        inputs = [self.tensor_of(value) for value in segment.inputs]
        made = self._stepper.run(task, inputs, outputs, scratch, self._run_options)

        for target, source in plan.overwrites.items():
            if self._memory.get(source) is self._memory[target]:
                del self._memory[source]
        found = {}
        for value, tensor, placed in zip(segment.outputs, made, is_placed, strict=True):
            if not placed:
                storage = problem.storage_of[value]
                self._own[storage], self._shapes[value] = tensor, tensor.shape
                found[storage] = align(tensor.nbytes) if tensor.device == program.device else 0
                self._blocks.claim(found[storage] - problem.storages[storage].nbytes)
        return found
