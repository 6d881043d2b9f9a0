"""Small edits of a graph that several passes make."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import inner_nodes, reads
from onnx_memopt.graph.roles import NodeRole, copy_roles, set_role
from onnx_memopt.ops.dims import ONE, product
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait, is_repeatable
from onnx_memopt.ops.kinds import is_constant, is_control_flow, is_size
from onnx_memopt.ops.nodes import attribute, is_used, operand
from onnx_memopt.ops.record import Trait


def weight_of(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant node. The caller rules out overridable ones."""
    producer = value.producer()
    if producer is None:
        return value.const_value
    tensor: ir.TensorProtocol | None = attribute(producer, "value")
    return tensor if is_constant(producer) else None


def stored_weights(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """The initializers and Constant nodes of every scope, but for those that a caller may feed."""
    for each in (graph, *graph.subgraphs()):
        for value in (*each.initializers.values(), *(n.outputs[0] for n in each if is_constant(n))):
            if (tensor := weight_of(value)) is not None and not value.is_graph_input():
                yield value, tensor


def is_no_op(node: ir.Node, shapes: Shapes) -> bool:
    """Whether the runtime drops the node on loading, and hands its input to its readers."""
    source, result = (shapes.fact(v) for v in (operand(node, 0), next(iter(node.outputs), None)))
    if not has_trait(node, Trait.DROPPED_IF_IDLE):
        return False
    steps = operand(node, 4)
    return (
        (source.dtype, source.dims) == (result.dtype, result.dims)
        and shapes.dims(node.outputs[0]) is not None
        and is_repeatable(node)
        and not any(map(is_used, node.outputs[1:]))
        and (steps is None or set(shapes.elements(steps) or [0]) == {ONE})
    )


def copy_node(builder: Builder, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
    """The same operator on other inputs, named after the original. It must hold no subgraph."""
    outputs = [ir.Value(name=builder.name(v.name) if v.name else "") for v in node.outputs]
    copy = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        node.attributes.values(),
        overload=node.overload,
        outputs=outputs,
        name=builder.name(node.name or node.op_type),
    )
    if is_control_flow(copy):
        set_role(copy, NodeRole.CONTROL)
    copy_roles(node, copy)
    return builder.add(copy)


def declare_shape(
    value: ir.Value, dtype: ir.DataType | None, lengths: Sequence[int | ir.SymbolicDim | None]
) -> None:
    """Tell the runtime a proven shape, unless that would let it run a wrong kernel in place."""
    maker = value.producer()
    if maker is not None and has_trait(maker, Trait.WRONG_IF_OVERWRITING):
        lengths = [None] * len(lengths)
    value.type, value.shape = ir.TensorType(dtype) if dtype else value.type, ir.Shape(lengths)


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Hand every use of `old` to `new`, with its name and declared type."""
    new.name, old.name = old.name, new.name
    new.type, new.shape, new.doc_string = old.type or new.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def replace_node(
    node: ir.Node, builder: Builder, *results: ir.Value | None, shapes: Shapes | None = None
) -> None:
    """Put the builder's nodes in the node's place, with a result for each output that is read."""
    assert node.graph is not None
    node.graph.insert_after(node, builder.nodes)
    for old, new in zip(node.outputs, results, strict=False):
        if new is not None:
            replace_value(old, new)
            if shapes is not None:
                shapes.record(new, shapes.fact(old))
    remove_unused([*builder.nodes, node])


def redirect(nodes: Iterable[ir.Node], stand_ins: Mapping[ir.Value, ir.Value | None]) -> None:
    """Have these nodes read the stand-in of each value that has one."""
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and value in stand_ins:
                node.replace_input_with(index, stand_ins[value])


def rebuilt_shape(
    outer: Builder, shapes: Shapes, node: ir.Node, in_loops: Container[ir.Node] | None = None
) -> ir.Value:
    """The result of a Shape or Size, without its input. By default any reader may loop."""
    dims = shapes.dims(node.inputs[0]) or ()
    if is_size(node):
        result = outer.scalar(product(dims))
    else:
        result = outer.vector(dims[attribute(node, "start", 0) : attribute(node, "end")])
    # The builder shares what it makes, and this value is about to take another's name.
    readers = node.outputs[0].consumers()
    if in_loops is not None and all(n.graph is node.graph and n not in in_loops for n in readers):
        return outer.op("Identity", result)
    # The runtime warns if loops read two Identities of one value.
    return outer.reshape(result, [] if is_size(node) else [0])


def drop_unproven_sizes(graph: ir.Graph, shapes: Shapes) -> None:
    """Forget stored sizes that may be stale. The runtime trusts them in new places."""
    for value in (value for node in graph for value in node.outputs):
        if value.shape is None or value.is_graph_output():
            continue
        dims = shapes.dims(value)
        if dims is None or len(dims) != len(value.shape):
            # Nothing speaks against a shape that was stored with the dynamic axes in mind.
            if dims is not None or value.shape.is_static():
                value.shape = None
        else:
            value.shape = ir.Shape(
                None if isinstance(stored, int) and stored != proven.value else stored
                for stored, proven in zip(value.shape, dims, strict=True)
            )


def remove_unused(nodes: Iterable[ir.Node]) -> None:
    """Remove those of `nodes` that nothing reads, then what only they read, weights included."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        sources = reads(node)
        for inner in inner_nodes(node):
            inner.resize_inputs(0)
        node.graph.remove(node, safe=True)
        pending += [producer for value in sources if (producer := value.producer()) is not None]
        _remove_unused_initializers(sources)


def remove_unused_weights(values: Iterable[ir.Value]) -> None:
    """Remove those of these initializers and constants that nothing reads."""
    values = list(values)
    _remove_unused_initializers(values)
    remove_unused(producer for value in values if (producer := value.producer()) is not None)


def _remove_unused_initializers(values: Iterable[ir.Value]) -> None:
    for value in values:
        if value.is_initializer() and not value.is_graph_input() and not is_used(value):
            assert value.graph is not None and value.name is not None
            del value.graph.initializers[value.name]


def working_copy(model: ir.Model, *, inlined: bool = False) -> ir.Model:
    """A copy that shares the weights. `inlined` expands local functions, as the runtime will."""
    copy = model.clone()
    copy.meta.update(model.meta)
    copy.graph.meta.update(model.graph.meta)
    if not (inlined and copy.functions):
        return copy
    try:
        InlinePass()(copy)
    except (ir.passes.PassError, ValueError, RuntimeError):
        return working_copy(model)
    return copy if copy.opset_imports == model.opset_imports else working_copy(model)


def adopt(model: ir.Model, copy: ir.Model) -> None:
    """Make `model` what its working copy has become."""
    model.graph = copy.graph
    model.functions.clear()
    model.functions.update(copy.functions)
    model.meta.update(copy.meta)
