"""A body's index arithmetic, done once for all trips before the loop.

Each tile pushes the runtime's own tables out of the cache, so even a node on one integer costs
microseconds in a body. A loop that carries rows has hundreds of them.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.graph.editing import copy_node, weight_of
from onnx_memopt.ops.arithmetic import ARITHMETIC
from onnx_memopt.passes.tile.tiles import Tiles


def hoist_bounds(tiles: Tiles, indices: ir.Value) -> dict[ir.Value, ir.Value]:
    """Returns the body's new inputs, each with the table whose rows it takes."""
    body, outer = tiles.body, tiles.outer
    tables = {tiles.index_input: indices}
    inner = set(body.nodes)

    def outside(value: ir.Value | None) -> ir.Value | None:
        if value is None or value in tables:
            return value and tables[value]
        if value.producer() not in inner:
            return value
        tensor = weight_of(value)
        return None if tensor is None else outer.constant(tensor.numpy(), tensor.dtype.numpy())

    moved = []
    for node in body.nodes:
        is_bound = node.op_type in ARITHMETIC and not tables.keys().isdisjoint(node.inputs)
        if is_bound and all(inputs := list(map(outside, node.inputs))):
            tables[node.outputs[0]] = copy_node(outer, node, inputs).outputs[0]
            moved.append(node)
    body.nodes[:] = [node for node in body.nodes if node.outputs[0] not in tables]
    for node in moved:
        node.resize_inputs(0)
    scanned = {}
    for result in (node.outputs[0] for node in moved if node.outputs[0].uses()):
        bound = body.input("bound", ir.DataType.INT64, [1])
        result.replace_all_uses_with(bound)
        scanned[bound] = tables[result]
    return scanned
