"""Rewriting recurrent kernels into a Scan over groups of rows of similar length."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import declare_shape, remove_unused
from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.limits import LEAST_GAIN_BYTES
from onnx_memopt.ops.dims import ZERO, Dim, maximum, minimum
from onnx_memopt.ops.families.recurrent import LENGTHS_INPUT
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.passes.shrink_memory.guarded import GuardedRewrite
from onnx_memopt.passes.shrink_memory.kernels import Grouping, hidden_size, lengths_source
from onnx_memopt.passes.shrink_memory.packing import packed_weights
from onnx_memopt.passes.shrink_memory.prices import fewest_rows
from onnx_memopt.passes.shrink_memory.rank_table import (
    RankTable,
    build_rank_table,
    place_of_each_row,
)
from onnx_memopt.passes.shrink_memory.replica import Replica, move_axis
from onnx_memopt.passes.shrink_memory.routes import Indices, Pick, Route, rows_at
from onnx_memopt.passes.shrink_memory.trace import FEWEST_ROWS_OF_A_PRODUCT, has_lengths

_INT64 = ir.DataType.INT64
_FULL_SPEED_ROWS = 128
"""A step of this many rows, each at least as wide, runs at the speed of a full batch."""
_MOST_BYTES_PACKED_TWICE = LEAST_GAIN_BYTES
"""A fallback spares small batches the sorting, but packs the weights once more. Larger layers
hardly notice the sorting, and get a fallback only if some input needs one."""


def apply_groups(model: ir.Model, plan: Grouping, device: str) -> None:
    """Replace the kernels by a Scan over groups of rows. Small batches may run as before."""
    site, rows = plan.site, plan.rows
    rewrite = GuardedRewrite(model, site, plan.trace, list(plan.results))
    builder = rewrite.shrunk
    lengths = _lengths_by_result_row(builder, plan)
    if plan.guards or _packed_bytes(plan) <= _MOST_BYTES_PACKED_TWICE:
        rewrite.require_above(rows, fewest_rows(device))
        rewrite.require_equal([*plan.guards, *plan.operand_rows])
    elif plan.operand_rows:
        # Operands of different batch sizes must stay an error.
        apart = sum(((a - b) * (a - b) for a, b in dict.fromkeys(plan.operand_rows)), ZERO)
        zero_or_error = builder.op("Gather", builder.constant([0]), builder.dim(apart))
        lengths = builder.op("Add", lengths, zero_or_error)
    table = build_rank_table(builder, lengths, rows, _group_rows(builder, plan, device))
    body = _group_body(builder.nested(), plan, table.block_rows)
    scanned = [table.blocks, _skipped_steps(builder, plan, lengths, table)]
    stacks = builder.ops("Scan", scanned, len(plan.results), body=body, num_scan_inputs=2)
    set_role(stacks[0].producer(), NodeRole.SHRUNK)
    places = place_of_each_row(builder, table, rows)
    outputs = []
    for (value, axis), stack in zip(plan.results.items(), stacks, strict=True):
        in_order = builder.op("GatherND", stack, places)
        outputs.append(move_axis(builder, in_order, len(site.dims(value)), 0, axis))
    rewrite.install(outputs)


def _packed_bytes(plan: Grouping) -> int:
    shapes = plan.site.shapes
    weights = {
        w for route in plan.trace.routes for w in packed_weights(route.node, shapes).values()
    }
    return sum(shapes.nbytes(weight) or 0 for weight in weights)


def _lengths_by_result_row(builder: Builder, plan: Grouping) -> ir.Value:
    lengths = plan.site.node.inputs[LENGTHS_INPUT]
    assert lengths is not None
    everything = {Indices.ROWS: (builder.range(0, plan.rows), plan.rows)}
    selection = (Pick(0, Indices.ROWS, plan.tables),) if plan.tables else ()
    ordered = Replica(builder, plan.site, everything).part(lengths, selection)
    return builder.op("Cast", ordered, to=_INT64)


def _group_rows(builder: Builder, plan: Grouping, device: str) -> Dim:
    """The rows of a group, by the square of how much of the padded batch is real."""
    site = plan.site
    width = max(1, *(hidden_size(site, node) for node in plan.kernels))
    scale = fewest_rows(device) // fewest_rows("cpu")
    most = scale * max(_FULL_SPEED_ROWS, _FULL_SPEED_ROWS**2 // width)
    least = most * FEWEST_ROWS_OF_A_PRODUCT // _FULL_SPEED_ROWS
    # Sample inputs tell the analysis the sum of the lengths only from before they are sorted.
    lengths = lengths_source(site.node, may_sort=True)
    if site.shapes.dtype(lengths) != _INT64:
        lengths = builder.op("Cast", lengths, to=_INT64)
    real_steps = builder.named(builder.reshape(builder.op("ReduceSum", lengths), [1]))
    share = builder.named(real_steps * most // (plan.rows * plan.steps[site.node]))
    rows = builder.named(share * share // most)
    return builder.named(minimum(maximum(rows, least), most))


def _skipped_steps(
    builder: Builder, plan: Grouping, lengths: ir.Value, table: RankTable
) -> ir.Value:
    """The steps after each group's longest row. The analysis takes them for zero: the peak."""
    one_step = builder.op("Expand", builder.constant(1), builder.vector([table.block_count, 1]))
    by_group = builder.op("Concat", builder.op("Gather", lengths, table.blocks), one_step, axis=1)
    longest = builder.reduce("ReduceMax", by_group, [1], keepdims=True)
    return builder.op("Sub", builder.dim(plan.steps[plan.site.node]), longest)


def _group_body(builder: Builder, plan: Grouping, group_rows: Dim) -> ir.Graph:
    site = plan.site
    rows, skipped = builder.input("rows", _INT64, [None]), builder.input("skipped", _INT64, [1])
    builder.without_memory_pattern()
    longest = builder.named(builder.op("Sub", builder.dim(plan.steps[site.node]), skipped))
    # A length beyond the last step is left for the kernel to refuse.
    steps = builder.named(minimum(longest, *plan.steps.values()))
    indices = {Indices.ROWS: (rows, group_rows), Indices.PREFIX: (builder.range(0, steps), steps)}
    replica = Replica(builder, site, indices)
    padded: list[ir.Node] = []
    for route in plan.trace.routes:
        replica.run(route)
        if has_lengths(route.node) and is_used(route.node.outputs[0]):
            padded.append(_pad_steps(replica, route, plan.steps[route.node] - steps))
    results = [
        move_axis(builder, replica.part(value, rows_at(axis)), len(site.dims(value)), axis, 0)
        for value, axis in plan.results.items()
    ]
    body = builder.graph([rows, skipped], results)
    for value, result in zip(plan.results, body.outputs, strict=True):
        declare_shape(result, site.shapes.dtype(value), [None] * len(site.dims(value)))  # for Scan
    remove_unused(padded)
    return body


def _pad_steps(replica: Replica, route: Route, missing: Dim) -> ir.Node:
    """The per-step output at full length too. The kernel itself leaves zeros in the padding."""
    builder, value, trimmed = replica.builder, route.node.outputs[0], route.outputs[0]
    pads = builder.vector([0, 0, 0, 0, missing, 0, 0, 0])
    replica.made[value, trimmed[:1]] = builder.op("Pad", replica.part(value, trimmed), pads)
    return builder.nodes[-1]
