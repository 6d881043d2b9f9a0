"""Working out, once and before the loop runs, how many rows are live at each step."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.ops.dims import Dim, ceil_div, maximum
from onnx_memopt.passes.shrink_memory.masked import Shrinking, control_cone
from onnx_memopt.passes.shrink_memory.masks import Mask
from onnx_memopt.passes.shrink_memory.rank_table import RankTable, build_rank_table
from onnx_memopt.passes.shrink_memory.steps import loop_inputs, state_input, step_replica

_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL
# Rows leave in blocks, so that shapes change a few times and not at every step.
_MOST_BLOCKS = round(1 / RESOLUTION)
_FEWEST_ROWS_OF_A_BLOCK = 2  # a product of two rows takes only 1.1 times as long as one of one


@dataclass(frozen=True)
class LiveRows:
    order: ir.Value
    """The rows, those that run longest first."""
    steps: Dim
    idle: ir.Value
    """For each step, how many rows at the end of `order` need not run. One always does."""


def count_live_rows(builder: Builder, plan: Shrinking) -> LiveRows:
    """The live rows of each step. A row is live from its first unmasked step to its last."""
    steps, first, end = _spans(builder, plan)
    most_rows = builder.named(maximum(ceil_div(plan.rows, _MOST_BLOCKS), _FEWEST_ROWS_OF_A_BLOCK))
    table = build_rank_table(builder, builder.op("Sub", end, first), plan.rows, most_rows)
    live = builder.op(
        "Mul", _live_blocks(builder, table, steps, first, end), builder.dim(table.block_rows)
    )
    idle = builder.op("Sub", builder.dim(plan.rows), live)
    zero = builder.constant(0)
    idle = builder.op("Where", builder.op("Less", idle, zero), zero, idle)
    if any(rejoin.settled.is_blend for rejoin in plan.rejoins.values()):
        idle = builder.op("Where", _any_not_finite(builder, plan), zero, idle)
    return LiveRows(table.order, steps, idle)


def _spans(builder: Builder, plan: Shrinking) -> tuple[Dim, ir.Value, ir.Value]:
    """Run the masks alone, for the trip count and the steps at which each row starts and ends."""
    loop, inner = plan.loop, builder.nested()
    nodes, states, _ = control_cone(plan.site, loop, plan.masks)
    step, going = loop_inputs(inner)
    carried = [inner.input(stem, _INT64, None) for stem in ("steps", "first", "end")]
    currents = [state_input(inner, plan, state) for state in states]
    replica = step_replica(inner, plan, step, dict(zip(states, currents, strict=True)))
    replica.copy_whole(nodes)

    running = [_is_running(inner, plan, mask, replica.whole(mask.value)) for mask in plan.masks]
    done = inner.op("Add", carried[0], inner.constant([1]))
    end = inner.op("Where", inner.fold("Or", running), done, carried[2])
    is_waiting = inner.op("Less", end, inner.constant(1))
    first = inner.op("Add", carried[1], inner.op("Cast", is_waiting, to=_INT64))
    goes_on = going if loop.condition is None else replica.whole(loop.condition)
    following = [replica.whole(state.next) for state in states]
    body = inner.graph([step, going, *carried, *currents], [goes_on, done, first, end, *following])

    limits = loop.node.inputs[:2]
    if loop.scan_steps is not None:
        limits = (builder.scalar(loop.scan_steps), builder.constant(True, bool))
    zeros = builder.op("Expand", builder.constant(0), builder.dim(plan.rows))
    initials = [builder.constant([0]), zeros, zeros, *(state.initial for state in states)]
    results = builder.ops("Loop", [*limits, *initials], len(initials), body=body)
    return builder.named(results[0]), results[1], results[2]


def _is_running(builder: Builder, plan: Shrinking, mask: Mask, value: ir.Value) -> ir.Value:
    dtype = plan.site.shapes.dtype(mask.value)
    if len(plan.site.dims(mask.value)) > 1:
        value = builder.reshape(value, [-1])
    if dtype == _BOOL:
        return builder.op("Not", value) if mask.finished else value
    if mask.finished:
        value = builder.op("Sub", value, builder.op("Cast", builder.constant(1), to=dtype))
    return builder.op("Cast", value, to=_BOOL)


def _live_blocks(
    builder: Builder, table: RankTable, steps: Dim, first: ir.Value, end: ir.Value
) -> ir.Value:
    """For each step, the number of leading blocks that hold all its live rows."""
    block_first = builder.reduce("ReduceMin", builder.op("Gather", first, table.blocks), [1])
    block_end = builder.reduce("ReduceMax", builder.op("Gather", end, table.blocks), [1])
    step = builder.unsqueeze(builder.range(0, steps), [1])
    has_begun = builder.op("Not", builder.op("Less", step, block_first))
    is_live = builder.op("And", has_begun, builder.op("Less", step, block_end))
    counts = builder.op(
        "Where", is_live, builder.range(1, table.block_count + 1), builder.constant(1)
    )
    return builder.reduce("ReduceMax", counts, [1])


def _any_not_finite(builder: Builder, plan: Shrinking) -> ir.Value:
    """Whether an input holds NaN or infinity, which a product with a zero mask lets through."""
    shapes, loop = plan.site.shapes, plan.loop
    whole_reads = [v for n in loop.body if n in plan.trace.kept for v in plan.site.needs(n)]
    route_reads = [
        value
        for route in plan.trace.routes
        if not route.only_selects
        for value, selection in zip(route.node.inputs, route.inputs, strict=True)
        if value is not None and not selection
    ]
    read = [*(value for value, _ in plan.trace.leaves), *whole_reads, *route_reads]
    read += [state.initial for state in loop.states]
    flags = [builder.constant([False], bool)]
    for value in dict.fromkeys(loop.aliases.get(value, (value,))[0] for value in read):
        dtype = shapes.dtype(value)
        is_input = value.graph is not loop.body and value not in shapes.fixed
        if is_input and dtype is not None and dtype.is_floating_point():
            mean = builder.op("ReduceMean", value, keepdims=0)
            flags.append(builder.op("Cast", builder.op("Sub", mean, mean), to=_BOOL))
    return builder.fold("Or", flags)
