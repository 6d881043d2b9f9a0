"""The rank table: the rows sorted by length, longest first, made in the graph at run time."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.ops.dims import Dim, ceil_div, maximum


@dataclass(frozen=True)
class RankTable:
    order: ir.Value
    """The row at each rank."""
    blocks: ir.Value
    """The same in equal blocks, as a matrix. The shortest row is repeated to fill the last."""
    block_count: Dim
    block_rows: Dim


def build_rank_table(builder: Builder, lengths: ir.Value, rows: Dim, most_rows: Dim) -> RankTable:
    """Sort `rows` int64 lengths into blocks of at most `most_rows`. There is always one block."""
    order = builder.ops("TopK", [lengths, builder.dim(rows)], 2)[1]
    count = builder.named(maximum(ceil_div(rows, most_rows), 1))
    size = builder.named(ceil_div(rows, count))
    firsts = builder.op("Mul", builder.range(0, count), builder.dim(size))
    ranks = builder.op("Add", builder.unsqueeze(firsts, [1]), builder.range(0, size))
    is_real = builder.op("Less", ranks, builder.dim(rows))
    blocks = builder.op("Gather", order, builder.op("Where", is_real, ranks, builder.constant(-1)))
    return RankTable(order, blocks, count, size)


def place_of_each_row(builder: Builder, table: RankTable, rows: Dim) -> ir.Value:
    """Each row's block and its position in it: GatherND's way back to the caller's order."""
    ranks = builder.op("ScatterElements", table.order, table.order, builder.range(0, rows))
    size = builder.dim(maximum(table.block_rows, 1))
    columns = [builder.unsqueeze(builder.op(name, ranks, size), [1]) for name in ("Div", "Mod")]
    return builder.op("Concat", *columns, axis=1)
