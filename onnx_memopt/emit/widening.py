"""Float16 convolutions restated in the float32 in which the CPU runs them.

In the main graph the runtime casts such filters while it loads, and then takes its blocked layout.
In a subgraph it casts them at every call, unless the graph itself says float32.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnx_memopt.emit.edges import Edges
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_value
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import is_cast, is_convolution
from onnx_memopt.ops.nodes import is_dequantiser, operator_name
from onnx_memopt.ops.record import Trait
from onnx_memopt.target.layout import BLOCKED_OPERATORS

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_convolutions(model: ir.Model, graph: ir.Graph, shapes: Shapes) -> bool:
    """Restate them in float32, with their neighbours: a Cast would end the blocked layout."""
    outer = Builder(model)
    edges = Edges(outer, shapes, "cpu")
    nodes = [node for node in graph if _can_widen(node, shapes) and edges.runs_wide(node)]
    if not any(is_convolution(node) and node.inputs[1] in shapes.fixed for node in nodes):
        return False
    members, wide = set(nodes), dict[ir.Value | None, ir.Value]()
    added: dict[ir.Node, list[ir.Node]] = {}
    results: dict[ir.Value, ir.Value] = {}

    def record(value: ir.Value, new: ir.Value, dtype: ir.DataType) -> ir.Value:
        shapes.record(new, dataclasses.replace(shapes.fact(value), dtype=dtype))
        shapes.fixed.update([new] * (value in shapes.fixed))
        return new

    for node in nodes:
        count, old = len(outer.nodes), node.outputs[0]
        for value in node.inputs:
            if value is not None and value not in wide and shapes.dtype(value) == _HALF:
                new = edges.widened(outer, value, value)
                new = outer.op("Cast", value, to=int(_SINGLE)) if new is value else new
                wide[value] = record(value, new, _SINGLE)
        new = copy_node(outer, node, [wide.get(value, value) for value in node.inputs]).outputs[0]
        wide[old], new.shape = record(old, new, _SINGLE), old.shape
        new.dtype = _SINGLE
        readers = [reader for reader in old.consumers() if reader not in members]
        if readers or old.is_graph_output():
            narrow = record(old, outer.op("Cast", new, to=int(_HALF)), _HALF)
            results[old] = record(old, edges.handed(outer, old, narrow, *readers), _HALF)
        added[node] = outer.nodes[count:]
    for node, new_nodes in added.items():
        graph.insert_after(node, new_nodes)
    for old, new in results.items():
        replace_value(old, new)
    remove_unused(nodes)
    return True


def _can_widen(node: ir.Node, shapes: Shapes) -> bool:
    is_alike = has_trait(node, Trait.ELEMENTWISE) and not has_trait(node, Trait.DROPPED_IF_IDLE)
    makers = (value.producer() for value in node.inputs if value is not None)
    return (
        (is_alike or operator_name(node) in BLOCKED_OPERATORS)
        and not is_cast(node)
        and len(node.outputs) == 1
        and shapes.dtype(node.outputs[0]) == _HALF
        and node.outputs[0] not in shapes.fixed
        and not any(maker and is_dequantiser(maker) for maker in makers)
    )
