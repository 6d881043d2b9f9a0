"""What the executors share: the budget, a bounded cache by input sizes, and retrying."""

from __future__ import annotations

import abc
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.errors import InputError, MemoptError
from onnx_memopt.runtime.lowering import return_freed_memory
from onnx_memopt.runtime.memory import Shape, TensorRef
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.sizing import Sizing, size_program
from onnx_memopt.runtime.steps import Stepper, WrongShapeError
from onnx_memopt.units import MIB, format_bytes

CACHED_SIZES = 16
# The runtime's records of a segment, on the host. A budget's reserve covers the first few.
_SEGMENT_BYTES = 150_000
_SEGMENTS_IN_RESERVE = 64
_Prepared = TypeVar("_Prepared")


# Held back for what no plan shows: the runtime's own records, its threads, and gaps in its pool.
_RESERVE_PARTS = 16
_MAX_RESERVE_BYTES = 64 * MIB


class BudgetError(MemoptError, MemoryError):
    """These inputs cannot be run within the budget."""

    def __init__(self, budget_bytes: int, least_bytes: int, advice: str = "") -> None:
        super().__init__(budget_bytes, least_bytes, advice)
        self.least_bytes = least_bytes
        """The least budget that would do."""

    def __str__(self) -> str:
        budget_bytes, least_bytes, advice = self.args
        return (
            f"a budget of {format_bytes(budget_bytes)} cannot be met at these input sizes: the "
            f"least that would do is {least_bytes} bytes ({format_bytes(least_bytes)}){advice}"
        )


def usable_bytes(budget_bytes: int) -> int:
    return budget_bytes - min(budget_bytes // _RESERVE_PARTS, _MAX_RESERVE_BYTES)


def budget_for(needed_bytes: int) -> int:
    """The least budget of which `needed_bytes` are usable."""
    reserve = max(needed_bytes - 1, 0) // (_RESERVE_PARTS - 1)
    return needed_bytes + min(reserve, _MAX_RESERVE_BYTES)


@dataclass(frozen=True)
class Stats:
    """What the last run did. The sizes are planned, not measured."""

    segments: int = 1
    arena_bytes: int = 0
    lower_bound_bytes: int = 0
    """Of the arena."""
    peak_bytes: int = 0
    """The whole peak on the provider's device: weights, tensors, scratch and outputs."""
    overwrites: int = 0
    evictions: int = 0
    recomputations: int = 0
    unplanned: str | None = None
    """Why the model runs as one segment, in the runtime's own memory."""


@dataclass(frozen=True)
class CallerMemory:
    """The caller's memory for one run, already checked."""

    inputs: Mapping[str, TensorRef]
    outputs: Mapping[int, TensorRef] = field(default_factory=dict)
    """By position; the others are allocated."""
    donated: frozenset[str] = frozenset()


def fixed_bytes(program: CutModel, sizing: Sizing) -> int:
    """The bytes on the device besides the tensors between segments."""
    beyond_reserve = max(len(program.segments) - _SEGMENTS_IN_RESERVE, 0) * program.device.is_host
    return program.weight_bytes + sizing.pool_bytes + beyond_reserve * _SEGMENT_BYTES


class Executor(abc.ABC, Generic[_Prepared]):
    """Runs a model in segments. Runs take turns, since they share its memory."""

    def __init__(self, program: CutModel, budget_bytes: int | None) -> None:
        self.program, self.budget_bytes = program, budget_bytes
        self.stats = Stats(len(program.segments))
        self.stepper = Stepper(program)
        self._inputs = {value.name: value for value in program.model.graph.inputs}
        self._turn = threading.Lock()
        self._distrusted: set[int] = set()
        self._cache: dict[object, _Prepared] = {}
        self._last_key: object = None

    @abc.abstractmethod
    def prepare(self, sizing: Sizing) -> _Prepared:
        """The executor's plan for one set of input sizes, which is cached."""

    @abc.abstractmethod
    def execute(
        self,
        prepared: _Prepared,
        tensors: dict[ir.Value, TensorRef],
        run_options: ort.RunOptions | None,
    ) -> None:
        """Add the graph's outputs to `tensors`, which has the inputs and the bound outputs."""

    def run(self, call: CallerMemory, run_options: ort.RunOptions | None) -> list[TensorRef]:
        program, outputs = self.program, self.program.model.graph.outputs
        given = dict(program.constants)
        for name, tensor in call.inputs.items():
            if (value := self._inputs.get(name)) in program.dtypes and value is not None:
                given[value] = program.device_of(value).upload(tensor)
        given.update((outputs[position], tensor) for position, tensor in call.outputs.items())
        with self._turn:
            while True:
                tensors = dict(given)
                try:
                    self.execute(self._prepared(call), tensors, run_options)
                    return [tensors[value] for value in outputs]
                except WrongShapeError as error:
                    self._distrust(error, call)
                finally:
                    self.stepper.kept_scratch.clear()

    def _prepared(self, call: CallerMemory) -> _Prepared:
        shapes: dict[str, Shape] = {name: tensor.shape for name, tensor in call.inputs.items()}
        key = tuple(sorted(shapes.items())), call.donated
        if key != self._last_key:
            self.program.dispatcher.shrink_pool()
        self._last_key = key
        prepared = self._cache.pop(key, None)
        if prepared is None:
            donated = [value for name, value in self._inputs.items() if name in call.donated]
            prepared = self.prepare(size_program(self.program, shapes, donated, self._distrusted))
            return_freed_memory()  # What other sizes left on the heap would add to the peak.
        self._cache[key] = prepared
        if len(self._cache) > CACHED_SIZES:
            del self._cache[next(iter(self._cache))]
        return prepared

    def _distrust(self, error: WrongShapeError, call: CallerMemory) -> None:
        """Leave the sizes of that segment's outputs, and of later values, to the runtime."""
        if error.segment in self._distrusted and not call.outputs:
            raise error
        if error.segment in self._distrusted:
            raise InputError(f"an output is bound to memory of the wrong shape: {error}") from error
        self._distrusted.add(error.segment)
        self._cache.clear()
        if call.donated:
            raise InputError(
                "a size turned out to depend on the data, after a donated input may have been "
                "overwritten: fill it again and repeat the run"
            ) from error
