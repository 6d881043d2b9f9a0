"""Which nodes give the same outputs, and do nothing else, when they are run again."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.families import record_of

_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def is_repeatable(node: ir.Node) -> bool:
    """Whether the operator is known and deterministic, and holds no subgraph."""
    has_body = any(attribute.type in _GRAPH_ATTRIBUTES for attribute in node.attributes.values())
    return not has_body and record_of(node).is_pure(node)
