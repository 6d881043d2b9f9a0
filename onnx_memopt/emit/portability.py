"""The last edit of a rewritten model: ways around the runtime's faults with subgraphs.

It adds only views and empty tensors, and spells out padding, so a search need not see it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.emit.gates import has_size
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import inner_nodes, reads, reads_bytes, subgraphs
from onnx_memopt.graph.editing import redirect, remove_unused
from onnx_memopt.graph.roles import NodeRole, has_role, is_added, set_role
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.families.convolution import misinferred_pads
from onnx_memopt.ops.kinds import (
    folds_into_convolution,
    is_convolution,
    is_convolution_or_pool,
    is_quantiser,
    is_reshape,
    is_size,
    needs_local_constants,
)
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.ops.record import Trait

_MOST_SERIALS_OF_A_NODE = 6  # a filter, a bias, a result, and the reorderings on both sides
_FIRST_OPSET_OF_COUNTED_SPLIT = 18


def needs_portability(model: ir.Model, shapes: Shapes) -> bool:
    """Whether the model holds anything that those faults concern: windows, or float16."""
    has_windows = any(map(is_convolution_or_pool, model.graph.all_nodes()))
    types = (fact.dtype for fact in shapes.facts.values())
    return has_windows or bool(model.functions) or ir.DataType.FLOAT16 in types


def make_portable(model: ir.Model, sizes: Sizes) -> None:
    """Edit a sorted model in place. A second call adds nothing."""
    nodes = list(model.graph.all_nodes())
    if not any(is_added(node) and any(subgraphs(node)) for node in nodes):
        return
    remove_unused(node for node in nodes if has_role(node, NodeRole.RESERVED_NAMES))
    shapes = infer_shapes(model, sizes)
    for node in nodes:
        if pads := misinferred_pads(node, shapes):  # A loop's true lengths would contradict it.
            del node.attributes["auto_pad"]
            node.attributes["pads"] = ir.AttrInt64s("pads", pads)
    for graph in list(model.graphs()):  # outer ones first
        holders = [node for node in graph if any(subgraphs(node))]
        for value in dict.fromkeys(value for holder in holders for value in reads(holder)):
            if _is_lone_convolution(model, shapes, graph, value) or _is_cast(shapes, graph, value):
                _read_through_view(model, shapes, holders, value)
    names = {value.name for node in model.graph.all_nodes() for value in node.outputs}
    names.update(v.name for g in model.graphs() for v in (*g.inputs, *g.initializers.values()))
    _separate_layout_names(model, shapes, model.graph, names)


def _own_readers(graph: ir.Graph, value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.graph is graph and reads_bytes(node)]


def _is_lone_convolution(model: ir.Model, shapes: Shapes, graph: ir.Graph, value: ir.Value) -> bool:
    """Whether the runtime may be left with a Conv that makes `value`, and one node that reads it.

    If that node's subgraphs capture anything, 1.19 to 1.22 index past its inputs and abort.
    """
    maker = value.producer()
    if maker is None or maker.graph is not graph or len(_own_readers(graph, value)) > 1:
        return False
    if is_convolution(maker) or maker.op_identifier() in model.functions:
        return True
    if has_trait(maker, Trait.DROPPED_IF_IDLE):
        sources = maker.inputs[:1]
    elif folds_into_convolution(maker):
        sources = [source for source in maker.inputs if source not in shapes.fixed]
    else:
        return False
    source = sources[0] if len(sources) == 1 else None
    return source is not None and _is_lone_convolution(model, shapes, graph, source)


def _is_cast(shapes: Shapes, graph: ir.Graph, value: ir.Value) -> bool:
    """Whether the CPU may hold a float32 copy of `value` in this graph.

    A subgraph's copy would get the same name, and what the runtime saves would not load.
    """
    if shapes.dtype(value) != ir.DataType.FLOAT16 or value in shapes.fixed:
        return False
    readers = (node for node in value.consumers() if reads_bytes(node) or is_size(node))
    nodes = [*readers, *filter(None, [value.producer()])]  # Size has no float16 kernel.
    own = (node for node in nodes if node.graph is graph and not any(subgraphs(node)))
    return any(not _is_view(node) for node in own)


def _is_view(node: ir.Node) -> bool:
    """Whether it is a Reshape that only subgraphs read, which the runtime leaves in float16."""
    readers = _own_readers(node.graph, node.outputs[0]) if node.graph else []
    return is_reshape(node) and all(any(subgraphs(reader)) for reader in readers)


def _read_through_view(
    model: ir.Model, shapes: Shapes, holders: Sequence[ir.Node], value: ir.Value
) -> None:
    """Have the holders, which lie in one graph, and their subgraphs read a view of `value`."""
    builder, graph, maker = Builder(model), holders[0].graph, value.producer()
    assert graph is not None
    dims = shapes.dims(value)
    lengths = builder.op("Shape", value) if dims is None else builder.constant([0] * len(dims))
    view = builder.op("Reshape", value, lengths)
    view.type, view.shape = value.type, value.shape
    shapes.record(view, shapes.fact(value))
    redirect((n for holder in holders for n in (holder, *inner_nodes(holder))), {value: view})
    # Where the value's maker stands, the runtime's order stays as it was.
    if maker is not None and maker.graph is graph:
        graph.insert_after(maker, builder.nodes)
    else:
        graph.insert_before(graph[0], builder.nodes)


def _separate_layout_names(
    model: ir.Model, shapes: Shapes, graph: ir.Graph, taken: Container[str | None]
) -> int:
    """Returns a bound on the serial numbers that the runtime uses in or below `graph`.

    It names the values of its own layouts by a counter for each graph. What it saves then
    defines a name both before a subgraph and inside it, and does not load. It skips names that the
    graph has, and those that come after the subgraph clash with nothing.
    """
    bodies = [body for node in graph for body in subgraphs(node)]
    below = max((_separate_layout_names(model, shapes, body, taken) for body in bodies), default=0)
    ranks = {node: shapes.dims(node.outputs[0]) for node in graph if node.outputs}
    is_quantised = any(map(is_quantiser, graph)) or any(map(needs_local_constants, graph))
    images = [n for n, dims in ranks.items() if is_quantised or dims is None or len(dims) == 4]
    if not any(map(is_convolution_or_pool, images)):
        return below
    if below:
        names = ["reorder", "reshape", *(f"reorder_token_{serial}" for serial in range(below))]
        if is_quantised:  # These run with the channels last, between Transposes.
            names += ["Transpose_out0", *(f"Transpose_token_{n}_out0" for n in range(below))]
        _define_last(model, shapes, graph, [name for name in names if name not in taken])
    return below + _MOST_SERIALS_OF_A_NODE * len(images)


def _define_last(model: ir.Model, shapes: Shapes, graph: ir.Graph, names: list[str]) -> None:
    """Give the names to empty tensors that wait for the graph's results, in their present order."""
    ends = [
        value
        for node in graph
        for value in node.outputs
        if value.is_graph_output() and has_size(value, shapes)
        if not any(reads_bytes(n) and any(map(is_used, n.outputs)) for n in value.consumers())
    ]
    if not (ends and names and (last := ends[-1].producer())):
        return
    builder, count = Builder(model), len(names)
    counts = builder.vector(builder.unsqueeze(builder.op("Size", value), [0]) for value in ends)
    empty = builder.op("Expand", counts, builder.constant([count, 0, 1]))
    stated = {"num_outputs": count} if builder.opset >= _FIRST_OPSET_OF_COUNTED_SPLIT else {}
    for value, name in zip(builder.ops("Split", [empty], count, **stated), names, strict=True):
        value.name = name
    set_role(builder.nodes[-1], NodeRole.RESERVED_NAMES)
    graph.insert_after(last, builder.nodes)
