"""The rank table: the rows sorted by length, longest first, made in the graph at run time."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.builder import Builder
from onnx_memopt.ops.dims import Dim, ceil_div


@dataclass(frozen=True)
class RankTable:
    order: ir.Value
    """The row at each rank."""
    blocks: ir.Value
    """The same in equal blocks, as a matrix. The shortest row is repeated to fill the last."""
    block_count: Dim
    block_rows: Dim


def build_rank_table(builder: Builder, lengths: ir.Value, rows: Dim, most_rows: Dim) -> RankTable:
    """Sort `rows` int64 lengths, at least one, into blocks of at most `most_rows`."""
    order = builder.ops("TopK", [lengths, builder.dim(rows)], 2)[1]
    count = builder.named(ceil_div(rows, most_rows))
    size = builder.named(ceil_div(rows, count))
    shortest = builder.op("Gather", order, builder.constant([-1]))
    filler = builder.op("Expand", shortest, builder.dim(count * size - rows))
    blocks = builder.reshape(builder.op("Concat", order, filler, axis=0), [count, size])
    return RankTable(order, blocks, count, size)


def rank_of_each_row(builder: Builder, table: RankTable, rows: Dim) -> ir.Value:
    """The inverse of the table's order, which brings results back into the caller's."""
    return builder.op("ScatterElements", table.order, table.order, builder.range(0, rows))
