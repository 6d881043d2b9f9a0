"""What running a node costs. Only ratios matter: these rank rewrites, and measurement decides."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops import families
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.geometry import filters_of
from onnx_memopt.ops.nodes import attribute, operand, operator_name

_MIB = 2**20
_FLOPS_OF_TRANSCENDENTAL = 16
_COPY_ONLY_WHAT_THEY_RETURN = ("Gather", "GatherElements", "GatherND", "Slice")


@dataclass(frozen=True)
class Prices:
    flops_per_second: float
    bytes_per_second: float
    seconds_per_node: float
    cache_bytes: int
    """Tensors up to this size move at `cached_bytes_per_second`."""
    cached_bytes_per_second: float
    seconds_per_trip: float
    bytes_per_loop: int
    """Memory that each Scan node holds whatever it computes."""
    plain_layout_slowdown: float
    """What a convolution loses when its filters are outside the body that runs it."""


PRICES = {
    "cpu": Prices(100e9, 10e9, 4e-6, 8 * _MIB, 16e9, 30e-6, 0, 0.3),
    "cuda": Prices(100e12, 2e12, 5e-6, 0, 2e12, 60e-6, 100 * _MIB, 0.0),
}


def _count(shapes: Shapes, value: ir.Value | None) -> int:
    return math.prod(shapes.concrete(value) or (0,))


def node_flops(node: ir.Node, shapes: Shapes) -> float:
    name = operator_name(node)
    results = _count(shapes, node.outputs[0]) if node.outputs else 0
    first = shapes.concrete(operand(node, 0)) or (1,)
    if (filters := shapes.concrete(filters_of(node))) is not None:
        positions = math.prod(first) if name == "ConvTranspose" else results
        return 2.0 * positions * math.prod(filters[1:])
    if name in families.MATMULS or node.op_type in ("Gemm", "FusedGemm", "MatMulNBits"):
        return 2.0 * results * first[-2 if attribute(node, "transA") and len(first) > 1 else -1]
    if name == "Einsum":
        return 2.0 * results * first[-1]
    if name in families.RECURRENT:
        weights = _count(shapes, node.inputs[1]) + _count(shapes, node.inputs[2])
        return 2.0 * math.prod(first[:2]) * weights
    if name == "com.microsoft.Attention":
        return (
            2.0 * math.prod(first[:2]) * _count(shapes, node.inputs[1]) + 4.0 * results * first[1]
        )
    if name in families.ATTENTIONS:
        keys = shapes.concrete(operand(node, 1)) or first
        return 4.0 * results * keys[2 if len(keys) == 4 else 1]
    is_slow = name in families.TRANSCENDENTAL or name in families.SOFTMAXES
    return results * (_FLOPS_OF_TRANSCENDENTAL if is_slow else 1.0)


def node_traffic_bytes(node: ir.Node, shapes: Shapes) -> int:
    """The bytes that the node reads and writes."""
    if node.op_type in families.VIEWS or node.op_type in ("Shape", "Size"):
        return 0
    written = sum(shapes.nbytes(value) or 0 for value in node.outputs)
    if node.op_type in _COPY_ONLY_WHAT_THEY_RETURN:
        return 2 * written
    return written + sum(shapes.nbytes(value) or 0 for value in node.inputs)


def node_seconds(node: ir.Node, shapes: Shapes, device: str = "cpu") -> float:
    """One run of the node at the target size, with its bodies. Folded nodes cost nothing."""
    if node.outputs and node.outputs[0] in shapes.fixed:
        return 0.0
    prices = PRICES[device]
    if node.op_type in ("If", "Loop", "Scan"):
        bodies = [a.value for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH]
        if (taken := shapes.taken(node)) is not None:
            bodies = [taken]
        once = max((graph_seconds(body, shapes, device) for body in bodies), default=0.0)
        return prices.seconds_per_trip + trip_count(node, shapes) * once
    return (
        prices.seconds_per_node
        + node_flops(node, shapes) / prices.flops_per_second
        + node_traffic_bytes(node, shapes) / prices.bytes_per_second
    )


def graph_seconds(graph: ir.Graph, shapes: Shapes, device: str = "cpu") -> float:
    return sum(node_seconds(node, shapes, device) for node in graph)


def trip_count(node: ir.Node, shapes: Shapes) -> int:
    """How often the node runs its body; once, if that is not known."""
    if node.op_type == "Scan":
        axis = attribute(node, "scan_input_axes", [0])[-1]
        return (shapes.concrete(node.inputs[-1]) or {axis: 1})[axis]
    limits = shapes.elements(operand(node, 0)) if node.op_type == "Loop" else None
    limit = limits[0].hint if limits else None
    return limit if limit is not None and 0 < limit < 2**31 - 1 else 1
