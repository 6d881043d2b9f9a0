"""The static executor: every tensor between segments at its offset in one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.passes.buffer_share import join_buffers
from onnx_memopt.plan.records import ArenaScratch
from onnx_memopt.runtime.executor import (
    BudgetError,
    Executor,
    Stats,
    budget_for,
    fixed_bytes,
    usable_bytes,
)
from onnx_memopt.runtime.memory import Device, Shape, TensorRef
from onnx_memopt.runtime.program import CutModel
from onnx_memopt.runtime.sizing import Sizing
from onnx_memopt.solvers.placement import Block, place


@dataclass(frozen=True)
class ArenaLayout:
    """Where each tensor lives. One with neither offset nor host is allocated when it is made."""

    shapes: Mapping[ir.Value, Shape]
    offsets: Mapping[ir.Value, int]
    hosts: Mapping[ir.Value, ir.Value]
    """Values that live at the address of an input or an output, which each run has anew."""
    scratch: list[ArenaScratch]
    arena_bytes: int
    lower_bound_bytes: int


def lay_out(program: CutModel, sizing: Sizing) -> ArenaLayout:
    liveness, last_segment = program.liveness, len(program.segments) - 1
    hosts: dict[ir.Value, ir.Value] = {}
    members: list[list[ir.Value]] = []
    blocks: list[Block] = []
    for root, values in join_buffers(liveness, sizing.pairs).items():
        bound = [value for value in values if value in sizing.shapes]
        if not bound:
            continue
        outside = [root] if root not in liveness.born else [v for v in bound if v.is_graph_output()]
        if outside:
            hosts.update(dict.fromkeys(bound, outside[0]))
        elif program.device_of(bound[0]) == program.device:
            first = program.segment_of[liveness.order[liveness.born[bound[0]]]]
            ends = (liveness.order[liveness.end(value)] for value in values)
            last = max(program.segment_of.get(node, last_segment) for node in ends)
            members.append(bound)
            blocks.append(Block(sizing.nbytes[bound[0]], first, last))
    blocks += [Block(s.size_bytes, s.first_step, s.last_step) for s in sizing.scratch]
    placement = place(blocks)
    offsets = {v: at for bound, at in zip(members, placement.offsets, strict=False) for v in bound}
    scratch = [
        replace(request, offset=offset)
        for request, offset in zip(sizing.scratch, placement.offsets[len(members) :], strict=True)
    ]
    return ArenaLayout(
        sizing.shapes, offsets, hosts, scratch, placement.height, placement.lower_bound
    )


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
