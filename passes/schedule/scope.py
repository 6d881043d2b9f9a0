"""One graph of a model as a problem for the ordering and eviction solvers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.emit.gates import can_gate
from onnx_memopt.graph.dependencies import reads
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import is_repeatable
from onnx_memopt.ops.nodes import operand, reads_quantised_matrix
from onnx_memopt.passes.schedule.anchors import are_anchors_sound, is_anchor
from onnx_memopt.solvers.dataflow import Dataflow, FlowStep, peak_bytes
from onnx_memopt.solvers.ordering import best_order
from onnx_memopt.target.groups import fusion_groups
from onnx_memopt.target.prices import node_seconds
from onnx_memopt.target.timeline import Timeline


@dataclass(frozen=True)
class Scope:
    """Block `i` of `flow` is `groups[i]`, and tensor `i` is `values[i]`."""

    graph: ir.Graph
    groups: Sequence[Sequence[ir.Node]]
    """In the file's order, which no pass changes within a group."""
    run_groups: Sequence[Sequence[ir.Node]]
    """The same in the order that the runtime then takes, as the steps of `flow` are."""
    values: Sequence[ir.Value]
    flow: Dataflow
    runtime_order: Sequence[int]
    present_bytes: int
    """The peak in the runtime's order, less what splitting groups adds to it on paper."""

    def best_order(self) -> list[int]:
        return best_order(self.flow, [self.runtime_order])


def read_scope(timeline: Timeline, shapes: Shapes, device: str) -> Scope:
    """The graph as a dataflow, without what the runtime folds and without old anchors."""
    nodes = [
        node
        for node in timeline.graph
        if not is_anchor(node) and not any(value in shapes.fixed for value in node.outputs)
    ]
    groups = fusion_groups(nodes, shapes.fixed)
    run_groups = [sorted(group, key=timeline.step_of.__getitem__) for group in groups]
    tensor_of: dict[ir.Value, int] = {}
    steps: list[FlowStep] = []
    blocks: list[range] = []
    buffer_of: list[int] = []
    tensor_bytes: list[int] = []

    for group in run_groups:
        blocks.append(range(len(steps), len(steps) + len(group)))
        for node in group:
            read = tuple(tensor_of[value] for value in reads(node) if value in tensor_of)
            source = buffer_of[read[0]] if operand(node, 0) in tensor_of else None
            is_shareable = bool(node.outputs) and not node.outputs[0].is_graph_output()
            reuse = _reuse(node, timeline) if is_shareable else None
            writes = tuple(range(len(tensor_of), len(tensor_of) + len(node.outputs)))
            for tensor, value in zip(writes, node.outputs, strict=True):
                is_view = reuse == "view" and tensor == writes[0]
                tensor_of[value] = tensor
                buffer_of.append(source if is_view and source is not None else tensor)
                tensor_bytes.append(0 if is_view or not value.name else shapes.nbytes(value) or 0)
            overwrites = (
                reuse == "overwrite"
                and source is not None
                and tensor_bytes[source] == tensor_bytes[writes[0]]
            )
            scratch_bytes = timeline.scratch_bytes[timeline.step_of[node]]
            seconds = node_seconds(node, shapes, device)
            repeatable = _can_copy(node, shapes)
            # Past a gate the runtime knows only fixed shapes, and needs them to work in place.
            again = node in timeline.fused or all(
                size.value is not None for v in node.outputs[:1] for size in shapes.dims(v) or ()
            )
            steps.append(
                FlowStep(read, writes, scratch_bytes, overwrites, seconds, repeatable, again)
            )

    outputs = frozenset(tensor_of[value] for value in timeline.graph.outputs if value in tensor_of)
    flow = Dataflow(steps, blocks, buffer_of, tensor_bytes, outputs)
    order = sorted(range(len(groups)), key=lambda block: timeline.step_of[groups[block][-1]])
    present_bytes = timeline.peak_bytes
    if are_anchors_sound(timeline.graph):  # A stranded anchor holds its tensor to the end.
        present_bytes = min(present_bytes, peak_bytes(flow, order))
    return Scope(timeline.graph, groups, run_groups, list(tensor_of), flow, order, present_bytes)


def _reuse(node: ir.Node, timeline: Timeline) -> str | None:
    """Whether output 0 is a view of input 0, or may overwrite it. Fused nodes share a buffer."""
    source = operand(node, 0)
    if node in timeline.fused and source is not None:
        maker = source.producer()
        is_inner = maker in timeline.step_of and source not in timeline.buffer_of
        return "overwrite" if is_inner else "view"
    return runtime_reuse(node)


def _can_copy(node: ir.Node, shapes: Shapes) -> bool:
    """Whether a copy would be right, of known size, and able to hide from the runtime's merging."""
    varying = [value for value in node.inputs if value is not None and value not in shapes.fixed]
    return (
        is_repeatable(node)
        and not reads_quantised_matrix(node, shapes)
        and bool(varying)
        and all(shapes.nbytes(value) is not None for value in node.outputs if value.name)
        and all(can_gate(value, shapes) for value in varying)
    )
