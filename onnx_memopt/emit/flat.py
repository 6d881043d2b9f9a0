"""The flat form: a loop of a fixed number of tiles, written out tile after tile.

The search sees such a loop as a Scan over constant indices, which keeps its graphs small and lets
a later round look inside. It is written out when a plan is built.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_memopt.emit.gates import TYPES_WITH_SIZE_KERNEL
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import Builder, SizeName
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import redirect, replace_node, weight_of, working_copy
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_constant, is_opaque_zero
from onnx_memopt.ops.nodes import reads_quantised_matrix
from onnx_memopt.target.control import carried_count, is_flat

MOST_TILES = 32
"""Copies of one node, over nested loops too. Each takes time to load, and runs for any input.

A body of 100 nodes loads in 0.05 s when it is written out 32 times, and in 0.33 s for 128.
"""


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
    """Replace each length of an empty sequence, which only hides a size, by a zero."""
    for node in list(model.graph.all_nodes()):
        if node.graph is not None and is_opaque_zero(node):
            builder = Builder(model)
            replace_node(node, builder, builder.constant(0))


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
    replace_node(loop, builder, *results[:count], *stacks)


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
        if is_constant(node):
            shared[node.outputs[0].name] = builder.op("Constant", **node.attributes)
    return shared


def _after(builder: Builder, index: ir.Value, earlier: Iterable[ir.Value], device: str) -> ir.Value:
    """The index, made to wait for the earlier results, so that no two tiles run at once.

    Size is never folded away, but of a GPU's results only that of Shape is read without a wait.
    """
    for value in earlier:
        if device != "cpu":
            first = builder.op("Concat", index, builder.op("Shape", value), axis=0)
            index = builder.op("Gather", first, builder.constant([0]))
        elif value.dtype in TYPES_WITH_SIZE_KERNEL:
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
    redirect(copy.all_nodes(), given)
    for node in copy.all_nodes():
        node.name = f"{node.name}{suffix}"
        for value in node.outputs:
            _rename(value, suffix)
    copy.outputs.clear()
    copy.remove(nodes)
    for node in nodes:
        builder.add(node)
    return results


def _rename(value: ir.Value, suffix: str) -> None:
    """Rename a value and its lengths. The runtime keeps dead buffers for lengths of one name."""
    if value.name:
        value.name += suffix
    if value.shape is not None:
        value.shape = ir.Shape(
            SizeName(f"{size}{suffix}".replace("/", "_")) if isinstance(size, SizeName) else size
            for size in value.shape
        )
