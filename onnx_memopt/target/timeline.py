"""The bytes of activations that a stock runtime has alive at each step of a scope.

Weights and the scope's inputs are someone else's memory, and are not counted. Nor is the arena's
waste: `analysis.estimate` adds those.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads, runtime_order, subgraphs
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute, operand
from onnx_memopt.ops.scratch import saved_scratch, scratch_bytes


@dataclass(eq=False)
class Buffer:
    """Memory that one value allocates, and that its views and overwriters then share."""

    values: list[ir.Value]
    nbytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True, eq=False)
class Timeline:
    graph: ir.Graph
    order: Sequence[ir.Node]
    step_of: dict[ir.Node, int]
    buffers: list[Buffer]
    buffer_of: dict[ir.Value, Buffer]
    scratch_bytes: list[int]
    """For each step: memory inside the kernel, or inside the node's bodies."""
    live_bytes: list[int]
    """For each step, scratch included."""
    carried_bytes: list[int]
    """For each step: what it takes over from the steps before."""
    bodies: dict[ir.Node, list[Timeline]]
    peak_bytes: int


def is_folded_transpose(node: ir.Node) -> bool:
    """Whether the runtime hands this Transpose to its only reader, a MatMul, as a flag."""
    order = list(attribute(node, "perm", ())) if node.op_type == "Transpose" else []
    if len(order) < 2 or order != [*range(len(order) - 2), len(order) - 1, len(order) - 2]:
        return False
    return [use.node.op_type for use in node.outputs[0].uses()] == ["MatMul"]


def _is_fused_into_producer(node: ir.Node, shapes: Shapes) -> bool:
    source = operand(node, 0)
    producer = None if source is None or len(source.uses()) > 1 else source.producer()
    if producer is None or not all(value in shapes.fixed for value in node.inputs[1:]):
        return False
    if producer.op_type == "MatMul":
        return node.op_type in ("Mul", "Div") and shapes.concrete(node.inputs[1]) in ((), (1,))
    return producer.op_type == "Conv" and node.op_type in ("Add", "Mul", "BatchNormalization")


def build_timeline(
    graph: ir.Graph, shapes: Shapes, order: Sequence[ir.Node] | None = None
) -> Timeline:
    """Follow `order`, by default the runtime's own. A value of unknown size counts as nothing."""
    order = runtime_order(graph) if order is None else order
    step_of = {node: step for step, node in enumerate(order)}
    last_read = {value: step for step, node in enumerate(order) for value in reads(node)}
    last_read.update(dict.fromkeys(graph.outputs, len(order) - 1))
    buffers: list[Buffer] = []
    buffer_of: dict[ir.Value, Buffer] = {}
    bodies: dict[ir.Node, list[Timeline]] = {}
    scratch = [0] * len(order)

    for step, node in enumerate(order):
        if node.outputs and node.outputs[0] in shapes.fixed:
            continue
        for index, value in enumerate(node.outputs):
            nbytes = shapes.nbytes(value) or 0 if value.name else 0
            source = operand(node, 0)
            shared = None if source is None else buffer_of.get(source)
            reuse = None if index or value.is_graph_output() else stock_reuse(node, shapes)
            if reuse == "view" and shared is None:
                continue
            if shared is None or not (
                reuse == "view" or (reuse and shared.last_step == step and shared.nbytes == nbytes)
            ):
                shared = Buffer([], nbytes, step, step)
                buffers.append(shared)
            shared.values.append(value)
            shared.last_step = max(shared.last_step, last_read.get(value, step))
            buffer_of[value] = shared
        scratch[step] = scratch_bytes(node, shapes)
        for request in saved_scratch(node, shapes):
            until = (s for s in range(step, len(order)) if order[s].name == request.until)
            buffers.append(Buffer([], request.nbytes or 0, step, next(until, len(order) - 1)))
        taken = shapes.taken(node)
        running = subgraphs(node) if taken is None else [taken]
        if inner := [build_timeline(body, shapes) for body in running]:
            bodies[node] = inner
            scratch[step] += _body_bytes(node, shapes, inner)

    born, freed = [0] * len(order), [0] * (len(order) + 1)
    for buffer in buffers:
        born[buffer.first_step] += buffer.nbytes
        freed[buffer.last_step + 1] += buffer.nbytes
    held = list(itertools.accumulate(b - f for b, f in zip(born, freed, strict=False)))
    live = [nbytes + extra for nbytes, extra in zip(held, scratch, strict=True)]
    carried = [nbytes - new for nbytes, new in zip(held, born, strict=True)]
    peak = max(live, default=0)
    return Timeline(graph, order, step_of, buffers, buffer_of, scratch, live, carried, bodies, peak)


def stock_reuse(node: ir.Node, shapes: Shapes) -> str | None:
    """Whether a stock runtime makes output 0 a view of input 0, or may overwrite it."""
    if is_folded_transpose(node):
        return "view"
    return "overwrite" if _is_fused_into_producer(node, shapes) else runtime_reuse(node)


def _body_bytes(node: ir.Node, shapes: Shapes, bodies: list[Timeline]) -> int:
    peak = max(body.peak_bytes for body in bodies)
    results = sum(shapes.nbytes(value) or 0 for value in node.outputs)
    if node.op_type == "If":  # a branch writes straight into the node's outputs
        return max(peak - results, 0)
    # A Loop keeps each step's results, and joins them at its end.
    return max(peak, results) if node.op_type == "Loop" else peak
