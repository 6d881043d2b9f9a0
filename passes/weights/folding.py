"""Keeping constant folding from storing what is far larger than the weights it comes from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_value
from onnx_memopt.ops.cost import node_matrices, node_traffic_bytes
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import Usage, operator_name
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.gates import can_gate, gate
from onnx_memopt.passes.weights.savings import LEAST_SAVING_BYTES, Saving, packing_seconds
from onnx_memopt.passes.weights.tying import is_flag
from onnx_memopt.target.prices import PRICES

_MAY_GROW = frozenset({"Cast", "ConstantOfShape", "Expand", "Tile", "Transpose"})
_BROADCASTING = frozenset({"Add", "And", "Div", "Mul", "Or", "Sub", "Where"})


def folded_copies(model: ir.Model, shapes: Shapes, device: str) -> Iterator[Saving]:
    """A saving for each node of the main graph whose folded result outgrows its source."""
    claimed: set[ir.Node] = set()
    for node in model.graph:
        if operator_name(node) not in _MAY_GROW or node.outputs[0] not in shapes.fixed:
            continue
        if is_flag(node):  # `tying` prices these with the weight's other readers.
            continue
        source, result = node.inputs[0], node.outputs[0]
        assert source is not None
        is_source_dropped = len(source.uses()) == 1
        saved_bytes = (shapes.nbytes(result) or 0) - is_source_dropped * (
            shapes.nbytes(source) or 0
        )
        if saved_bytes < LEAST_SAVING_BYTES or node in claimed or result.is_graph_output():
            continue
        if node.op_type == "Expand" and all(_broadcasts(use, shapes) for use in result.uses()):
            yield Saving("Expands left to broadcasting", saved_bytes, 0.0, partial(_skip, node))
        elif node.op_type == "Cast" and all(map(_is_lookup, result.uses())):
            yield Saving("tables cast after lookup", saved_bytes, 0.0, partial(_swap, model, node))
        elif saving := _unfolded(model, node, saved_bytes, claimed, shapes, device):
            yield saving


def _broadcasts(use: Usage, shapes: Shapes) -> bool:
    """Whether the reader's other operands give its result the same shape without the Expand."""
    expand = use.node.inputs[use.idx]
    wanted = shapes.dims(expand)
    if operator_name(use.node) not in _BROADCASTING or wanted is None:
        return False
    others = (shapes.dims(value) for value in use.node.inputs if value not in shapes.fixed)
    return any(dims is not None and dims[-len(wanted) :] == wanted for dims in others)


def _skip(expand: ir.Node) -> None:
    assert expand.inputs[0] is not None
    expand.outputs[0].replace_all_uses_with(expand.inputs[0])
    remove_unused([expand])


def _is_light(node: ir.Node) -> bool:
    return operator_name(node) in _MAY_GROW or has_trait(node, Trait.ELEMENTWISE | Trait.VIEW)


def _needs_constants(node: ir.Node) -> bool:
    """Whether it loses its fast kernel when its weights are not constants."""
    return bool(node_matrices(node)) and node.op_type not in ("MatMul", "Gemm", "Einsum")


def _is_lookup(use: Usage) -> bool:
    return operator_name(use.node) == "Gather" and use.idx == 0


def _swap(model: ir.Model, cast: ir.Node) -> None:
    """Gather(Cast(table)) becomes Cast(Gather(table))."""
    for lookup in cast.outputs[0].consumers():
        assert lookup.graph is not None
        builder = Builder(model)
        rows = copy_node(builder, lookup, [cast.inputs[0], lookup.inputs[1]])
        replace_value(lookup.outputs[0], copy_node(builder, cast, rows.outputs).outputs[0])
        lookup.graph.insert_before(lookup, builder.nodes)
        remove_unused([lookup])


def _unfolded(
    model: ir.Model,
    node: ir.Node,
    saved_bytes: int,
    claimed: set[ir.Node],
    shapes: Shapes,
    device: str,
) -> Saving | None:
    """Compute the node, and the constants that follow from it, on each run when they are needed."""
    chain, uses = [node], []
    for link in chain:
        for use in (use for value in link.outputs for use in value.uses()):
            if not any(value in shapes.fixed for value in use.node.outputs):
                uses.append(use)
            elif use.node not in chain:
                chain.append(use.node)
    source = node.inputs[0]
    assert source is not None
    if (
        not can_gate(source, shapes)
        or not all(map(_is_light, chain))
        or any(_needs_constants(use.node) for use in uses)
        or any(use.node.graph is not model.graph for use in uses)
        or (trigger := _trigger(uses, shapes)) is None
    ):
        return None
    claimed.update(chain)
    traffic_bytes = sum(node_traffic_bytes(link, shapes) for link in chain)
    seconds = PRICES[device].copy_seconds(traffic_bytes / 2)
    seconds += sum(packing_seconds(use, shapes, device) for use in uses)
    apply = partial(_gate_input, model, node, len(shapes.dims(source) or ()), trigger)
    return Saving("copies of weights made only when needed", saved_bytes, seconds, apply)


def _trigger(uses: Sequence[Usage], shapes: Shapes) -> ir.Value | None:
    """What the first of the readers takes beside the constant."""
    readers = {use.node for use in uses}
    first = next(iter(readers), None)
    if len(readers) > 1:
        assert first is not None and first.graph is not None
        first = next(node for node in first.graph if node in readers)
    inputs = (value for value in (first.inputs if first else ()) if value is not None)
    return next((v for v in inputs if v not in shapes.fixed and can_gate(v, shapes)), None)


def _gate_input(model: ir.Model, node: ir.Node, rank: int, trigger: ir.Value) -> None:
    assert node.inputs[0] is not None
    builder = Builder(model)
    node.replace_input_with(0, gate(builder, node.inputs[0], rank, trigger))
    model.graph.insert_before(node, builder.nodes)
