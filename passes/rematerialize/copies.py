"""Writing repeated blocks into the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_memopt.emit.gates import gate
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import inner_nodes
from onnx_memopt.graph.editing import copy_node, declare_shape
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.passes.schedule.anchors import anchor_value, impose
from onnx_memopt.passes.schedule.scope import Scope
from onnx_memopt.solvers.eviction import UnrolledRuns
from onnx_memopt.solvers.ordering_anchors import Anchoring


def write_replay(
    model: ir.Model, scope: Scope, shapes: Shapes, played: UnrolledRuns, anchoring: Anchoring
) -> None:
    """Add a copy for each repeat, hand it the later readers, and force the order."""
    builder = Builder(model)
    newest: dict[ir.Value, ir.Value] = {}
    rewiring: list[tuple[ir.Node, int, ir.Value]] = []  # Left to the end: copies read originals.
    written: list[ir.Value] = []  # by tensor of `played.flow`
    anchors = set(anchoring.few_anchors())
    anchored: list[ir.Value] = []
    for block, (run, steps) in enumerate(zip(played.runs, played.flow.blocks, strict=True)):
        nodes, in_run_order = scope.groups[run.block], scope.run_groups[run.block]
        made: dict[ir.Value, ir.Value] = {}
        if run.renews is None:
            builder.nodes += nodes
            rewiring += [
                (reader, index, newest[value])
                for node in nodes
                for reader in (node, *inner_nodes(node))
                for index, value in enumerate(reader.inputs)
                if value in newest
            ]
        else:
            triggers = {
                _entrance(node, nodes, shapes): written[played.triggers[step]]
                for node, step in zip(in_run_order, steps, strict=True)
                if step in played.triggers
            }
            made = _copy_group(builder, nodes, shapes, newest, triggers)
            newest.update((scope.values[t], made[scope.values[t]]) for t in run.renews)
        written += [made.get(value, value) for node in in_run_order for value in node.outputs]
        if block in anchors:
            result = anchor_value(nodes[-1], shapes)
            assert result is not None
            anchored.append(made.get(result, result))

    for reader, index, value in rewiring:
        reader.replace_input_with(index, value)
    impose(model, scope.graph, builder.nodes, anchored)


def _entrance(node: ir.Node, group: Sequence[ir.Node], shapes: Shapes) -> ir.Value:
    """A value from outside the group that `node` depends on: a gate there splits no fusion."""
    while True:
        inputs = [v for v in node.inputs if v is not None and v not in shapes.fixed]
        for value in inputs:
            if (producer := value.producer()) is None or producer not in group:
                return value
            node = producer


def _copy_group(
    builder: Builder,
    nodes: Sequence[ir.Node],
    shapes: Shapes,
    newest: Mapping[ir.Value, ir.Value],
    triggers: Mapping[ir.Value, ir.Value],
) -> dict[ir.Value, ir.Value]:
    """Copy the nodes behind their gates, and return what stands in for each value."""
    made = {
        value: gate(builder, newest.get(value, value), len(shapes.dims(value) or ()), trigger)
        for value, trigger in triggers.items()
    }
    for node in nodes:
        inputs = [None if v is None else made.get(v, newest.get(v, v)) for v in node.inputs]
        for old, new in zip(node.outputs, copy_node(builder, node, inputs).outputs, strict=True):
            made[old] = new
            _declare_fixed_shape(new, old, shapes)
    return made


def _declare_fixed_shape(copy: ir.Value, original: ir.Value, shapes: Shapes) -> None:
    """The runtime cannot infer shapes past a gate, and reuses buffers only where it knows them."""
    dims, dtype = shapes.dims(original), shapes.dtype(original)
    if dims is not None and dtype is not None and all(size.value is not None for size in dims):
        declare_shape(copy, dtype, [size.value for size in dims])
