"""The wrap: a whole graph in the branch of an If that is always taken."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.emit.local_weights import LocalWeights
from onnx_memopt.emit.reserving import after_reserving, reserve_first
from onnx_memopt.emit.widening import widen_convolutions
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.graph.dependencies import reads
from onnx_memopt.graph.editing import drop_unproven_sizes, remove_unused_weights, weight_of
from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.target.estimate import Wrap


def apply_wrap(model: ir.Model, shapes: Shapes, goal: Goal, chosen: Wrap) -> None:
    if goal.device == "cpu":
        wrap(model, shapes, moves_filters=True, reserved_bytes=chosen.reserved_bytes)
        return
    if chosen.reserved_bytes:
        reserve_first(model, shapes, chosen.reserved_bytes)
    wrap(model, infer_shapes(model, goal.sizes), moves_filters=False)


def can_wrap(model: ir.Model, shapes: Shapes) -> bool:
    """Whether every output can leave a branch."""
    made = (value for value in model.graph.outputs if value.producer())
    return all(shapes.dtype(v) in PLAIN_TYPES and shapes.nbytes(v) is not None for v in made)


def wrap(model: ir.Model, shapes: Shapes, *, moves_filters: bool, reserved_bytes: int = 0) -> bool:
    """Move the graph into a branch. False, with nothing changed, if an output cannot leave one."""
    if not can_wrap(model, shapes):
        return False
    drop_unproven_sizes(model.graph, shapes)
    if moves_filters:
        widen_convolutions(model, model.graph, shapes)
    graph, outer = model.graph, Builder(model)
    branch, unused = outer.nested(), outer.nested()
    weights = LocalWeights(branch, shapes, moves_filters=moves_filters)
    branch.without_memory_pattern()
    # What is folded into a weight moves too: outside, it would stay beside its packed copy.
    moved = [node for node in graph if not node.outputs or weight_of(node.outputs[0]) is None]
    sources = {value for node in moved for value in reads(node)}
    places = {i: v for i, v in enumerate(graph.outputs) if v.producer() and weight_of(v) is None}
    results = list(dict.fromkeys(places.values()))
    blanks = [_blank(unused, shapes, value) for value in results]

    is_empty = outer.op(
        "Equal", outer.op("SequenceLength", outer.empty_sequence()), outer.constant(0)
    )
    if reserved_bytes:
        is_empty = after_reserving(outer, shapes, graph.inputs, reserved_bytes, is_empty)
    outputs = [
        ir.Value(name=v.name, type=v.type, shape=v.shape, doc_string=v.doc_string) for v in results
    ]
    for inner, value in zip(results, outputs, strict=True):
        value.metadata_props.update(inner.metadata_props)
        inner.name, inner.shape = outer.name(inner.name), None
    for index, inner in places.items():
        graph.outputs[index] = outputs[results.index(inner)]
    graph.remove(moved)
    for node in moved:
        for index, source in enumerate(node.inputs):
            if source is not None:
                node.replace_input_with(index, weights.local(node, source))
        branch.add(node)
    branches = {"then_branch": branch.graph([], results), "else_branch": unused.graph([], blanks)}
    holder = ir.node("If", [is_empty], branches, outputs=outputs, name=outer.name("If"))
    set_role(outer.add(holder), NodeRole.CONTROL)
    graph.extend(outer.nodes)
    remove_unused_weights(value for value in sources if value in shapes.fixed)
    return True


def _blank(builder: Builder, shapes: Shapes, value: ir.Value) -> ir.Value:
    """A result for the branch that never runs, of which the runtime can infer only the type."""
    dtype = shapes.dtype(value)
    assert dtype is not None
    lengths = builder.range(0, builder.unsqueeze(builder.without_memory_pattern(), [0]))
    blank = builder.op("Reshape", builder.constant([0], np.float32), lengths)
    blank = builder.op("Cast", blank, to=int(dtype))
    blank.dtype = dtype
    return blank
