"""The work of a node."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import has_trait, record_of
from onnx_memopt.ops.nodes import operand
from onnx_memopt.ops.record import Trait, WorkKind
from onnx_memopt.ops.shaping import element_count

__all__ = ["WorkKind", "node_flops", "node_matrices", "node_traffic_bytes", "work_kind"]


def work_kind(node: ir.Node) -> WorkKind:
    return record_of(node).work


def node_matrices(node: ir.Node) -> list[ir.Value]:
    """The right-hand matrices or the filters, which a call reads whole however few rows it has."""
    return [value for i in record_of(node).matrices if (value := operand(node, i)) is not None]


def node_flops(node: ir.Node, shapes: Shapes) -> float:
    if (flops := record_of(node).flops) is not None:
        return flops(node, shapes)
    return float(element_count(shapes, next(iter(node.outputs), None)))


def node_traffic_bytes(node: ir.Node, shapes: Shapes) -> int:
    """The bytes that the node reads and writes."""
    if work_kind(node) is WorkKind.VIEW:
        return 0
    written = sum(shapes.nbytes(value) or 0 for value in node.outputs)
    if has_trait(node, Trait.READS_IN_PART):
        return 2 * written
    return written + sum(shapes.nbytes(value) or 0 for value in node.inputs)
