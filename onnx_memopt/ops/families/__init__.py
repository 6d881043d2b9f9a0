"""The operator table: one record for each operator, and a module for each family."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.families import (
    attention,
    convolution,
    elementwise,
    fused,
    indexing,
    layout,
    normalisation,
    products,
    quantisation,
    recurrent,
    reductions,
    resampling,
    sampling,
    scatters,
    slicing,
    sources,
    spectral,
    tabular,
)
from onnx_memopt.ops.families.convolution import POOLS as POOLS
from onnx_memopt.ops.families.normalisation import LAYER_NORMS as LAYER_NORMS
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import UNKNOWN, Operator, Trait

_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_FAMILIES = (
    *(attention, convolution, elementwise, indexing, layout, normalisation),
    *(products, quantisation, recurrent, reductions, resampling, slicing, sources),
    *(fused, sampling, scatters, spectral, tabular),
)
BUILT_IN: dict[str, Operator] = {
    name: record for family in _FAMILIES for name, record in family.TABLE.items()
}
OPERATORS = dict(BUILT_IN)
"""With what users have registered."""
RECURRENT = frozenset(recurrent.TABLE)


def record_of(node: ir.Node) -> Operator:
    return OPERATORS.get(operator_name(node), UNKNOWN)


def has_trait(node: ir.Node, traits: Trait) -> bool:
    """Whether the node's operator has any of these."""
    return bool(record_of(node).traits & traits)


def is_repeatable(node: ir.Node) -> bool:
    """Whether running the node again gives the same outputs and does nothing else."""
    has_body = any(attribute.type in _GRAPH_ATTRIBUTES for attribute in node.attributes.values())
    return not has_body and record_of(node).is_pure(node)
