"""`no-pattern`: stops the runtime's second run from nearly doubling the peak."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.emit.local_weights import LocalWeights
from onnx_memopt.emit.reserving import after_reserving, reserve_first
from onnx_memopt.emit.widening import widen_convolutions
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import FIRST_OPSET, PLAIN_TYPES, Builder
from onnx_memopt.graph.dependencies import reads, subgraphs
from onnx_memopt.graph.editing import (
    drop_unproven_sizes,
    remove_unused_weights,
    weight_of,
)
from onnx_memopt.ops.families import RECURRENT
from onnx_memopt.ops.nodes import operand
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.target.estimate import Estimate, estimate_peak
from onnx_memopt.target.packing import packs
from onnx_memopt.units import MIB, format_bytes

_LEAST_GAIN_BYTES = 4 * MIB
_LEAST_GAIN_SHARE = 0.04
_SHARE_WORTH_UNPACKING = 0.3


class NoPatternPass(MemoryPass):
    """Moves the graph into the branch of an If that is always taken.

    The first run of a graph records a memory pattern, and the second allocates it as one block
    beside what the first left in the arena. No option in a model file turns that off, but a
    subgraph that captures a sequence records none.
    """

    name = "no-pattern"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        if goal.flat:
            self.notes = ["needs an If, which --flat forbids"]
            return False
        if model.opset_imports.get("", 0) < FIRST_OPSET:
            self.notes = [f"needs opset {FIRST_OPSET}"]
            return False
        shapes = infer_shapes(model, goal.sizes)
        before = estimate_peak(model, goal, shapes)
        if not is_worth_wrapping(before, goal):
            return False
        reserved_bytes = before.wrapped.reserved_bytes
        if not _can_wrap(model, shapes):
            self.notes = ["an output is not a tensor"]
            return False
        unpacked_bytes = 0
        if goal.device == "cpu":
            unpacked_bytes = _bytes_packed_for_bodies(model.graph, shapes)
            wrap(model, shapes, moves_filters=True, reserved_bytes=reserved_bytes)
        else:
            if reserved_bytes:
                reserve_first(model, shapes, reserved_bytes)
            wrap(model, infer_shapes(model, goal.sizes), moves_filters=False)
        gain = before.peak_bytes - before.wrapped.peak_bytes
        self.notes = [f"no memory pattern on the second run (planned: {format_bytes(gain)} less)"]
        if unpacked_bytes:
            self.notes.append(
                f"loops now pack {format_bytes(unpacked_bytes)} of matrices on each call, which "
                f"tiny inputs feel; --skip {self.name} avoids that"
            )
        return True


def is_worth_wrapping(estimate: Estimate, goal: Goal) -> bool:
    """Whether it saves a greater share of memory than it adds of time, or helps a missed budget."""
    share = max(_LEAST_GAIN_SHARE, estimate.wrapped.seconds / (estimate.seconds or 1) - 1)
    if _unpacks_recurrent_weights(estimate.program.graph):
        share = _SHARE_WORTH_UNPACKING
    if estimate.peak_bytes > (goal.budget_bytes or estimate.peak_bytes):
        share = 0
    gain = estimate.peak_bytes - estimate.wrapped.peak_bytes
    return not goal.flat and gain >= max(_LEAST_GAIN_BYTES, share * estimate.peak_bytes)


def _body_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Those exactly one level down."""
    return (node for holder in graph for body in subgraphs(holder) for node in body)


def _unpacks_recurrent_weights(graph: ir.Graph) -> bool:
    """One level further from its weights, such a kernel would pack them again at every step."""
    weights = (operand(node, 2) for node in _body_nodes(graph) if node.op_type in RECURRENT)
    return any(weight is not None and weight.graph is graph for weight in weights)


def _bytes_packed_for_bodies(graph: ir.Graph, shapes: Shapes) -> int:
    """The matrices that one more level puts too far from their readers to be packed ahead."""
    matrices = {
        value
        for node in _body_nodes(graph)
        for index, value in enumerate(node.inputs)
        if value is not None and value.graph is graph and value in shapes.fixed
        if packs(node, index, len(shapes.concrete(value) or ()))
    }
    return sum(shapes.nbytes(value) or 0 for value in matrices)


def _can_wrap(model: ir.Model, shapes: Shapes) -> bool:
    made = (value for value in model.graph.outputs if value.producer())
    return all(shapes.dtype(v) in PLAIN_TYPES and shapes.nbytes(v) is not None for v in made)


def wrap(model: ir.Model, shapes: Shapes, *, moves_filters: bool, reserved_bytes: int = 0) -> bool:
    """False, with nothing changed, if an output cannot leave a branch."""
    if not _can_wrap(model, shapes):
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
    outer.add(ir.node("If", [is_empty], branches, outputs=outputs, name=outer.name("If")))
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
