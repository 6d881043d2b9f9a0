"""Keeping weights packed in deeply nested graphs.

The runtime packs a matrix for its kernel once, at load, only if the matrix belongs to the kernel's
graph or to the one around it. Otherwise it packs on every call, which doubles the time of a product
of few rows. It folds a Reshape of a weight into a weight of the Reshape's own graph.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import record_of
from onnx_memopt.ops.nodes import operand
from onnx_memopt.ops.record import WorkKind
from onnx_memopt.units import PAGE_BYTES


def packed_weights(node: ir.Node, shapes: Shapes) -> dict[int, ir.Value]:
    """The inputs that the runtime packs, by position."""
    record = record_of(node)
    indices = () if record.work is WorkKind.CONVOLUTION else record.matrices
    inputs = {index: operand(node, index) for index in indices}
    return {
        index: value
        for index, value in inputs.items()
        if value is not None and value in shapes.fixed and (shapes.nbytes(value) or 0) >= PAGE_BYTES
    }


def keep_weights_packed(
    model: ir.Model, shapes: Shapes, graph: ir.Graph, holders: Iterable[ir.Node]
) -> None:
    """Give `graph` a view of each weight from further out that its `holders`' bodies pack."""
    views: dict[ir.Value, ir.Value] = {}
    for holder in holders:
        for body in subgraphs(holder):
            keep_weights_packed(model, shapes, body, list(body))
            for node in body:
                for index, weight in packed_weights(node, shapes).items():
                    if weight.graph is graph or weight.graph is body:
                        continue
                    if weight not in views:
                        builder = Builder(model)
                        views[weight] = builder.reshape(weight, shapes.concrete(weight) or ())
                        graph.insert_before(holder, builder.nodes)
                    node.replace_input_with(index, views[weight])
