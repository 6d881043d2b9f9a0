"""Keeping constant folding from storing what is far larger than the weights it comes from."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_memopt.emit.gates import can_gate, gate
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_node, replace_value
from onnx_memopt.ops.cost import WorkKind, node_matrices, node_traffic_bytes, work_kind
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import broadcasts_operands, is_plain_product, makes_a_copy
from onnx_memopt.ops.nodes import Usage, operator_name
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.weights.savings import LEAST_SAVING_BYTES, Saving, packing_seconds
from onnx_memopt.passes.weights.tying import is_flag
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.prices import PRICES


def needless_copies(model: ir.Model, shapes: Shapes) -> Iterator[Saving]:
    """The folded results that their readers can do without, at no cost in time."""
    for node, saved_bytes in _growing(model.graph, shapes):
        uses = node.outputs[0].uses()
        if not all(value in shapes.fixed for value in node.inputs[:1]):
            continue
        if node.op_type == "Expand" and all(_broadcasts(use, shapes) for use in uses):
            yield Saving("Expands left to broadcasting", saved_bytes, 0.0, partial(_skip, node))
        elif node.op_type == "Cast" and all(map(_is_lookup, uses)):
            yield Saving("tables cast after lookup", saved_bytes, 0.0, partial(_swap, model, node))


def unfoldings(estimate: Estimate) -> Iterator[Saving]:
    """A saving for each node of the main graph whose folded result outgrows its source."""
    model, shapes = estimate.model, estimate.shapes
    # Where sizes are fixed, the runtime also folds what follows from them, such as a mask.
    folded = set(estimate.lowered.folded)
    claimed: set[ir.Node] = set()
    for node, _ in _growing((node for node in model.graph if node in folded), shapes):
        if node not in claimed and (
            saving := _unfolded(model, _Chain(node, folded), claimed, shapes, estimate.goal.device)
        ):
            yield saving


def _growing(nodes: Iterable[ir.Node], shapes: Shapes) -> Iterator[tuple[ir.Node, int]]:
    """The cheap nodes that make a result much larger than their source, and by how much."""
    # `tying` prices a flag with the weight's other readers.
    for node in (node for node in nodes if _is_light(node) and not is_flag(node)):
        saved_bytes = _growth_bytes(node, shapes)
        if saved_bytes >= LEAST_SAVING_BYTES and not node.outputs[0].is_graph_output():
            yield node, saved_bytes


def _growth_bytes(node: ir.Node, shapes: Shapes) -> int:
    """The bytes that folding the node adds. A copy of a weight with other readers adds all."""
    sources = [value for value in node.inputs if value is not None]
    if makes_a_copy(node):
        sources = [value for value in sources[:1] if len(value.uses()) == 1]
    return (shapes.nbytes(node.outputs[0]) or 0) - sum(shapes.nbytes(v) or 0 for v in sources)


def _broadcasts(use: Usage, shapes: Shapes) -> bool:
    """Whether the reader's other operands give its result the same shape without the Expand."""
    expand = use.node.inputs[use.idx]
    wanted = shapes.dims(expand)
    if not broadcasts_operands(use.node) or wanted is None:
        return False
    others = (shapes.dims(value) for value in use.node.inputs if value not in shapes.fixed)
    return any(dims is not None and dims[-len(wanted) :] == wanted for dims in others)


def _skip(expand: ir.Node) -> None:
    assert expand.inputs[0] is not None
    expand.outputs[0].replace_all_uses_with(expand.inputs[0])
    remove_unused([expand])


def _is_light(node: ir.Node) -> bool:
    return has_trait(node, Trait.CHEAP) and work_kind(node) is not WorkKind.RESIZE


def _needs_constants(node: ir.Node) -> bool:
    """Whether it loses its fast kernel when its weights are not constants."""
    return bool(node_matrices(node)) and not is_plain_product(node)


def _is_lookup(use: Usage) -> bool:
    return operator_name(use.node) == "Gather" and use.idx == 0


def _swap(model: ir.Model, cast: ir.Node) -> None:
    """Gather(Cast(table)) becomes Cast(Gather(table))."""
    for lookup in cast.outputs[0].consumers():
        builder = Builder(model)
        rows = copy_node(builder, lookup, [cast.inputs[0], lookup.inputs[1]])
        replace_node(lookup, builder, *copy_node(builder, cast, rows.outputs).outputs)


class _Chain:
    """A folded node, with the constants that follow from it."""

    def __init__(self, first: ir.Node, folded: Container[ir.Node]) -> None:
        self.nodes, self.folded = [first], folded
        self.uses: list[Usage] = []
        """By the nodes that run."""
        self.measures: list[ir.Node] = []
        """Those that read only a shape."""
        for link in self.nodes:
            for use in (use for value in link.outputs for use in value.uses()):
                if not reads_bytes(use.node):
                    self.measures.append(use.node)
                elif use.node not in folded:
                    self.uses.append(use)
                elif use.node not in self.nodes:
                    self.nodes.append(use.node)


def _unfolded(
    model: ir.Model, chain: _Chain, claimed: set[ir.Node], shapes: Shapes, device: str
) -> Saving | None:
    """The saving of computing the chain on each run, when it is needed, if it can be."""
    first, readers = chain.nodes[0], [use.node for use in chain.uses]
    source = first.inputs[0]
    if (
        source is None
        or not can_gate(source, shapes)
        or not all(map(_is_light, chain.nodes))
        or any(map(_needs_constants, readers))
        or any(node.graph is not model.graph for node in (*chain.nodes, *readers, *chain.measures))
        or any(shapes.constant(node.outputs[0]) is None for node in chain.measures)
        or (trigger := _trigger(chain, shapes)) is None
    ):
        return None
    claimed.update(chain.nodes)
    traffic_bytes = sum(node_traffic_bytes(link, shapes) for link in chain.nodes)
    seconds = PRICES[device].copy_seconds(traffic_bytes / 2)
    seconds += sum(packing_seconds(use, shapes, device) for use in chain.uses)
    # The runtime frees nothing that it folds before it has folded all.
    saved_bytes = _growth_bytes(first, shapes)
    saved_bytes += sum(shapes.nbytes(link.outputs[0]) or 0 for link in chain.nodes[1:])
    apply = partial(_gate_input, model, chain, shapes, trigger)
    return Saving("copies of weights made only when needed", saved_bytes, seconds, apply)


def _trigger(chain: _Chain, shapes: Shapes) -> ir.Value | None:
    """What the first of the readers takes beside the constant."""
    readers = {use.node for use in chain.uses}
    first = next(iter(readers), None)
    if len(readers) > 1:
        assert first is not None and first.graph is not None
        first = next(node for node in first.graph if node in readers)
    inputs = (value for value in (first.inputs if first else ()) if value is not None)
    varying = (v for v in inputs if v not in shapes.fixed and v.producer() not in chain.folded)
    return next((value for value in varying if can_gate(value, shapes)), None)


def _gate_input(model: ir.Model, chain: _Chain, shapes: Shapes, trigger: ir.Value) -> None:
    node, builder = chain.nodes[0], Builder(model)
    source = node.inputs[0]
    assert source is not None
    # The trigger may depend on these, so they must not wait for it.
    measures = [each for each in chain.measures if each.graph is not None]
    for measure in measures:
        lengths = ir.tensor(np.asarray(shapes.constant(measure.outputs[0])))
        replace_value(measure.outputs[0], builder.op("Constant", value=lengths))
    node.replace_input_with(0, gate(builder, source, len(shapes.dims(source) or ()), trigger))
    model.graph.insert_before(node, builder.nodes)
    remove_unused(measures)
