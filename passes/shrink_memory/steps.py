"""The pieces of which the bodies of a shrunk loop are made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.ops.dims import ONE, Dim
from onnx_memopt.passes.shrink_memory.loop_view import LoopState
from onnx_memopt.passes.shrink_memory.masked import Shrinking
from onnx_memopt.passes.shrink_memory.replica import Replica, move_axis
from onnx_memopt.passes.shrink_memory.routes import Indices


@dataclass(frozen=True)
class ActiveRows:
    """The live rows, and the builder of the graph in which they are worked out."""

    builder: Builder
    indices: ir.Value
    count: Dim

    @classmethod
    def leading(cls, builder: Builder, order: ir.Value, total: Dim, idle: ir.Value) -> ActiveRows:
        count = builder.named(builder.op("Sub", builder.dim(total), idle))
        return cls(builder, builder.slice(order, 0, 0, count), count)

    def take(self, whole: ir.Value, axis: int) -> ir.Value:
        return self.builder.op("Gather", whole, self.indices, axis=axis)

    def put(self, whole: ir.Value, part: ir.Value, axis: int, rank: int) -> ir.Value:
        """`whole`, with the live rows replaced by `part`."""
        builder = self.builder
        whole, part = (move_axis(builder, value, rank, axis, 0) for value in (whole, part))
        joined = builder.op("ScatterND", whole, builder.unsqueeze(self.indices, [1]), part)
        return move_axis(builder, joined, rank, 0, axis)


def loop_inputs(builder: Builder) -> tuple[ir.Value, ir.Value]:
    """The trip number and the condition of a Loop's body."""
    return builder.input("trip", ir.DataType.INT64, []), builder.input("on", ir.DataType.BOOL, [])


def state_input(builder: Builder, plan: Shrinking, state: LoopState) -> ir.Value:
    value = builder.input("state", plan.site.shapes.dtype(state.current) or ir.DataType.FLOAT, None)
    if plan.site.shapes.dtype(state.current) is None:  # a sequence, say
        value.type = state.current.type
    return value


def step_replica(
    builder: Builder,
    plan: Shrinking,
    step: ir.Value,
    states: Mapping[LoopState, ir.Value],
    rows: ActiveRows | None = None,
) -> Replica:
    """The original body at the scalar `step`, with whole values for the given states."""
    loop, site = plan.loop, plan.site
    indices = {} if rows is None else {Indices.ROWS: (rows.indices, rows.count)}
    if loop.scan_steps is not None:
        indices[Indices.STEP] = (builder.reshape(step, [1]), ONE)
    replica = Replica(builder, site, indices, loop.aliases, rows.builder if rows else None)
    replica.made.update({(state.current, ()): value for state, value in states.items()})
    if loop.scan_steps is None:
        trip, going = loop.body.inputs[:2]
        is_vector = [bool(site.shapes.dims(value)) for value in (trip, going)]
        replica.made[trip, ()] = builder.reshape(step, [1]) if is_vector[0] else step
        if going.uses() or going.is_graph_output():
            replica.made[going, ()] = builder.constant([True] if is_vector[1] else True, bool)
    for value in loop.body.initializers.values():
        assert value.const_value is not None
        replica.made[value, ()] = builder.op("Constant", value=value.const_value)
    return replica


def run_cell(replica: Replica, plan: Shrinking) -> None:
    """Compute the live rows of everything that is masked."""
    body = plan.loop.body
    replica.copy_whole(node for node in body if node in plan.trace.kept)
    for route in plan.trace.routes:
        replica.run(route)
