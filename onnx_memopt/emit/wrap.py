"""The wrap: a whole graph in one branch of an If. The other has the original, for small inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.emit.local_weights import LocalWeights
from onnx_memopt.emit.reserving import reserve_first, reserved
from onnx_memopt.emit.widening import widen_convolutions
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.graph.dependencies import inner_nodes, reads
from onnx_memopt.graph.editing import (
    drop_unproven_sizes,
    redirect,
    remove_unused_weights,
    stored_weights,
    weight_of,
    working_copy,
)
from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.target.estimate import Wrap
from onnx_memopt.target.small_inputs import SmallInputs


def apply_wrap(
    model: ir.Model, goal: Goal, chosen: Wrap, small: SmallInputs, original: ir.Model
) -> None:
    nbytes, on_cpu = chosen.reserved_bytes, goal.device == "cpu"
    if nbytes and not on_cpu:
        reserve_first(model, infer_shapes(model, goal.sizes), nbytes, small)
    copy = working_copy(original) if chosen.has_small_path else None
    wrap(
        model,
        infer_shapes(model, goal.sizes),
        moves_filters=on_cpu,
        reserved_bytes=nbytes if on_cpu else 0,
        small=small,
        small_path=(copy, infer_shapes(copy, goal.sizes)) if copy else None,
    )


def can_wrap(model: ir.Model, shapes: Shapes) -> bool:
    """Whether every output can leave a branch."""
    made = (value for value in model.graph.outputs if value.producer())
    return all(shapes.dtype(v) in PLAIN_TYPES and shapes.nbytes(v) is not None for v in made)


def result_places(graph: ir.Graph) -> list[list[int]]:
    """For each value that would leave a branch: where it stands among the graph's outputs."""
    places: dict[ir.Value, list[int]] = {}
    for index, value in enumerate(graph.outputs):
        if value.producer() and weight_of(value) is None:
            places.setdefault(value, []).append(index)
    return list(places.values())


def wrap(
    model: ir.Model,
    shapes: Shapes,
    *,
    moves_filters: bool,
    reserved_bytes: int = 0,
    small: SmallInputs | None = None,
    small_path: tuple[ir.Model, Shapes] | None = None,
) -> bool:
    """Move the graph into a branch. False, with nothing changed, if an output cannot leave one.

    The least of the `small` inputs reserve nothing. All run the `small_path`, if there is one: a
    model with the same results, which is used up.
    """
    if not can_wrap(model, shapes):
        return False
    graph, outer = model.graph, Builder(model)
    large, other = outer.nested(), outer.nested()
    sources = _move_into(large, model, shapes, moves_filters)
    places = result_places(graph)
    results = [graph.outputs[first] for first, *_ in places]
    outputs = [
        ir.Value(name=v.name, type=v.type, shape=v.shape, doc_string=v.doc_string) for v in results
    ]
    for inner, value, indices in zip(results, outputs, places, strict=True):
        value.metadata_props.update(inner.metadata_props)
        inner.name, inner.shape = outer.name(inner.name), None
        for index in indices:
            graph.outputs[index] = value

    live_bytes = small.live_bytes_in(graph) if small else 0
    if small_path and small:
        condition = outer.is_less(small.most_bytes, live_bytes)
        others = _adopted(other, *small_path)
    else:
        condition, others = outer.is_less(0, 1), [_blank(other, shapes, v) for v in results]
    if reserved_bytes:
        is_large = outer.is_less(small.most_unreserved_bytes, live_bytes) if small else condition
        large.op("Size", reserved(outer, reserved_bytes, is_large))  # the If then waits for it
    branches = {"then_branch": large.graph([], results), "else_branch": other.graph([], others)}
    holder = ir.node("If", [condition], branches, outputs=outputs, name=outer.name("If"))
    set_role(outer.add(holder), NodeRole.SMALL_PATH if small_path else NodeRole.CONTROL)
    graph.extend(outer.nodes)
    remove_unused_weights(value for value in sources if value in shapes.fixed)
    return True


def _move_into(
    branch: Builder, model: ir.Model, shapes: Shapes, moves_filters: bool
) -> set[ir.Value]:
    """Move all of the model's nodes but its weights, and return what they read before."""
    graph = model.graph
    drop_unproven_sizes(graph, shapes)
    if moves_filters:
        widen_convolutions(model, graph, shapes)
    weights = LocalWeights(branch, shapes, moves_filters=moves_filters)
    branch.without_memory_pattern()
    # What is folded into a weight moves too: outside, it would stay beside its packed copy.
    moved = [node for node in graph if not node.outputs or weight_of(node.outputs[0]) is None]
    sources = {value for node in moved for value in reads(node)}
    graph.remove(moved)
    for node in moved:
        for index, source in enumerate(node.inputs):
            if source is not None:
                node.replace_input_with(index, weights.local(node, source))
        branch.add(node)
    return sources


def _adopted(branch: Builder, copy: ir.Model, shapes: Shapes) -> Sequence[ir.Value]:
    """Moves in the nodes of a copy, to read the inputs and weights of the branch's own model."""
    graph = branch.model.graph
    copy.meta.update(branch.model.meta)
    own = [
        value
        for body in copy.graph.subgraphs()
        for value in (*body.inputs, *body.initializers.values())
    ]
    _move_into(branch, copy, shapes, moves_filters=True)
    results = [copy.graph.outputs[first] for first, *_ in result_places(copy.graph)]
    copy.graph.outputs.clear()
    nodes = [*branch.nodes, *(inner for node in branch.nodes for inner in inner_nodes(node))]

    inputs = {value.name: value for value in graph.inputs}
    stand_ins = {value: inputs[value.name] for value in copy.graph.inputs}
    stored = {id(tensor): value for value, tensor in stored_weights(graph) if value.graph is graph}
    for value, tensor in stored_weights(copy.graph):
        if value.uses():
            if id(tensor) not in stored:
                stored[id(tensor)] = Builder(branch.model).weight(tensor, value.name)
                graph.register_initializer(stored[id(tensor)])
            stand_ins[value] = stored[id(tensor)]
    redirect(nodes, stand_ins)
    for node in nodes:
        node.name = branch.name(node.name)
    for value in (*own, *(value for node in nodes for value in node.outputs if value.name)):
        value.name = branch.name(value.name)
    for value in results:
        value.shape = None
    return results


def _blank(builder: Builder, shapes: Shapes, value: ir.Value) -> ir.Value:
    """A result for the branch that never runs, of which the runtime can infer only the type."""
    dtype = shapes.dtype(value)
    assert dtype is not None
    lengths = builder.range(0, builder.unsqueeze(builder.without_memory_pattern(), [0]))
    blank = builder.op("Reshape", builder.constant([0], np.float32), lengths)
    blank = builder.op("Cast", blank, to=int(dtype))
    blank.dtype = dtype
    return blank
