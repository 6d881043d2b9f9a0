"""The flat form: a loop of a fixed number of tiles, written out tile after tile.

The search sees such a loop as a Scan over constant indices, which keeps its graphs small and lets
a later round look inside. It is written out when a plan is built.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import Builder, declared_size_name, is_built
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import remove_unused, replace_value, weight_of, working_copy
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import reads_quantised_matrix
from onnx_memopt.target.control import carried_count, is_flat

MOST_TILES = 32
"""Copies of one node, over nested loops too. Each takes time to load, and runs for any input."""
_LACK_SIZE_KERNEL = (None, ir.DataType.STRING, ir.DataType.BFLOAT16)


def can_write_out(node: ir.Node, shapes: Shapes) -> bool:
    """Whether each tile may have a copy of the node."""
    has_bodies = any(subgraphs(node)) and not is_flat(node)
    inner = (each for body in subgraphs(node) for each in body)
    return not (has_bodies or reads_quantised_matrix(node, shapes)) and all(
        can_write_out(each, shapes) for each in inner
    )


def written_out(model: ir.Model, goal: Goal) -> ir.Model:
    """A copy as the file will hold it, or the model itself if that is no different."""
    if not (goal.flat or any(map(is_flat, model.graph.all_nodes()))):
        return model
    model = working_copy(model)
    if goal.flat:
        _drop_sequences(model)
    # Inner loops come later in a walk, and go first.
    for loop in reversed([node for node in model.graph.all_nodes() if is_flat(node)]):
        _write_out(model, loop, goal.device)
    model.graph.sort()
    return model


def _drop_sequences(model: ir.Model) -> None:
    """Passes take the length of an empty one as a zero that hides a size from the runtime."""
    for node in list(model.graph.all_nodes()):
        if node.op_type == "SequenceLength" and is_built(node) and node.graph is not None:
            builder = Builder(model)
            replace_value(node.outputs[0], builder.constant(0))
            node.graph.insert_before(node, builder.nodes)
            remove_unused([node, *builder.nodes])


def _write_out(model: ir.Model, loop: ir.Node, device: str) -> None:
    builder, graph, (body,) = Builder(model), loop.graph, subgraphs(loop)
    indices = weight_of(loop.inputs[-1]) if loop.inputs[-1] else None
    assert graph is not None and indices is not None
    shared = _shared_constants(builder, body, graph)
    count = carried_count(loop)
    states, trips = list(loop.inputs[:count]), list[Sequence[ir.Value]]()
    results: Sequence[ir.Value] = ()
    for index in indices.numpy():
        inputs = [*states, _after(builder, builder.constant(index), results, device)]
        results = _trip(builder, body, inputs, shared)
        states[:] = results[:count]
        trips.append(results[count:])
    stacks = [
        builder.op("Concat", *(builder.unsqueeze(piece, [0]) for piece in pieces), axis=0)
        for pieces in zip(*trips, strict=True)
    ]
    graph.insert_before(loop, builder.nodes)
    for old, new in zip(loop.outputs, [*results[:count], *stacks], strict=True):
        replace_value(old, new)
    remove_unused([loop, *builder.nodes])


def _shared_constants(
    builder: Builder, body: ir.Graph, graph: ir.Graph
) -> dict[str | None, ir.Value]:
    """For each constant of the body, by name: the one in `graph` that all trips read."""
    held = {id(v.const_value): v for v in graph.initializers.values() if not v.is_graph_input()}
    shared: dict[str | None, ir.Value] = {}
    for name, value in body.initializers.items():
        if (tensor := value.const_value) is not None and value.uses():
            if id(tensor) not in held:
                held[id(tensor)] = builder.weight(tensor, name)
                graph.register_initializer(held[id(tensor)])
            shared[name] = held[id(tensor)]
    for node in body:
        if node.op_type == "Constant":
            shared[node.outputs[0].name] = builder.op("Constant", **node.attributes)
    return shared


def _after(builder: Builder, index: ir.Value, earlier: Iterable[ir.Value], device: str) -> ir.Value:
    """The index, once a trip has all its results. No runtime can then run two tiles at once.

    Size is never folded away, but of a GPU's results only that of Shape is read without a wait.
    """
    for value in earlier:
        if device != "cpu":
            first = builder.op("Concat", index, builder.op("Shape", value), axis=0)
            index = builder.op("Gather", first, builder.constant([0]))
        elif value.dtype not in _LACK_SIZE_KERNEL:
            zero = builder.op("Mul", builder.op("Size", value), builder.constant(0))
            index = builder.op("Add", index, zero)
    return index


def _trip(
    builder: Builder,
    body: ir.Graph,
    inputs: Sequence[ir.Value | None],
    shared: Mapping[str | None, ir.Value],
) -> list[ir.Value]:
    """Adds a copy of the body's nodes, and returns its results."""
    copy, suffix = body.clone(allow_outer_scope_values=True), builder.name("")
    given = dict(zip(copy.inputs, inputs, strict=True))
    own = [*copy.initializers.values(), *(value for node in copy for value in node.outputs)]
    given.update((value, shared[value.name]) for value in own if value.name in shared)
    results = [given.get(value) or value for value in copy.outputs]
    nodes = [node for node in copy if node.outputs[0] not in given]
    for inner in (each for node in nodes for each in subgraphs(node)):
        for each in (inner, *inner.subgraphs()):
            for value in (*each.inputs, *each.initializers.values()):
                _rename(value, suffix)
    for node in copy.all_nodes():
        node.name = f"{node.name}{suffix}"
        for position, source in enumerate(node.inputs):
            if source is not None and source in given:
                node.replace_input_with(position, given[source])
        for value in node.outputs:
            _rename(value, suffix)
    copy.outputs.clear()
    copy.remove(nodes)
    for node in nodes:
        builder.add(node)
    return results


def _rename(value: ir.Value, suffix: str) -> None:
    """Its lengths too: under one name, the runtime would keep a dead buffer for the next tile."""
    if value.name:
        value.name += suffix
    if value.shape is not None:
        value.shape = ir.Shape(
            name + suffix.replace("/", "_") if (name := declared_size_name(value, axis)) else size
            for axis, size in enumerate(value.shape)
        )
