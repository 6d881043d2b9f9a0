"""The static executor: every tensor between segments at its offset in one arena."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.runtime.budget import BudgetError, budget_for, usable_bytes
from onnx_memopt.runtime.executor import Executor, Stats, fixed_bytes
from onnx_memopt.runtime.memory import Device, Shape, TensorRef
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.sizing import Sizing
from onnx_memopt.runtime.static.layout import ArenaLayout, lay_out


class StaticExecutor(Executor[tuple[ArenaLayout, Stats]]):
    def __init__(self, program: CutModel, budget_bytes: int | None) -> None:
        super().__init__(program, budget_bytes)
        self.arena: TensorRef | None = None

    def prepare(self, sizing: Sizing) -> tuple[ArenaLayout, Stats]:
        program = self.program
        layout = lay_out(program, sizing)
        peak_bytes = (
            fixed_bytes(program, sizing)
            + layout.arena_bytes
            + sum(
                sizing.nbytes.get(value, 0)
                for value in program.liveness.outputs
                if program.device_of(value) == program.device
            )
        )
        if self.budget_bytes is not None and peak_bytes > usable_bytes(self.budget_bytes):
            advice = "; with evict=True less may do"
            raise BudgetError(self.budget_bytes, budget_for(peak_bytes), advice)
        overwrites = sum(pair.kind == "overwrite" for pair in sizing.pairs)
        sizes = layout.arena_bytes, layout.lower_bound_bytes, peak_bytes
        return layout, Stats(len(program.segments), *sizes, overwrites)

    def execute(
        self,
        prepared: tuple[ArenaLayout, Stats],
        tensors: dict[ir.Value, TensorRef],
        run_options: ort.RunOptions | None,
    ) -> None:
        layout, self.stats = prepared
        if self.arena is None or self.arena.nbytes < layout.arena_bytes:
            self.arena = None  # First, so that the two are never held together.
            self.arena = self.program.device.allocate(layout.arena_bytes)
        program, arena = self.program, self.arena

        def in_arena(offset: int, shape: Shape, dtype: ir.DataType) -> TensorRef:
            return arena._replace(address=arena.address + offset, shape=shape, dtype=dtype)

        def home_of(value: ir.Value) -> TensorRef | Device:
            if value in layout.offsets:
                return in_arena(layout.offsets[value], layout.shapes[value], program.dtypes[value])
            host = layout.hosts.get(value)
            if host is None:
                return tensors.get(value) or program.device_of(value)
            if host not in tensors:
                device = program.device_of(host)
                tensors[host] = device.empty(layout.shapes[host], program.dtypes[host])
            return tensors[host]._replace(shape=layout.shapes[value], dtype=program.dtypes[value])

        scratch: dict[int, dict[str, TensorRef]] = defaultdict(dict)
        for block in layout.scratch:
            view = in_arena(block.offset, (block.size_bytes,), ir.DataType.UINT8)
            scratch[block.first_step][block.name] = view
        lasting = {*program.liveness.outputs, *layout.hosts.values()}
        for index, segment in enumerate(program.segments):
            inputs = [tensors[value] for value in segment.inputs]
            outputs = [home_of(value) for value in segment.outputs]
            made = self.stepper.run(index, inputs, outputs, scratch[index], run_options)
            tensors.update(zip(segment.outputs, made, strict=True))
            del inputs, outputs, made
            for value in (*segment.inputs, *segment.outputs):
                if program.last_use[value] == index and value not in lasting:
                    del tensors[value]
