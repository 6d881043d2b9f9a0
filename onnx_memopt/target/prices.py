"""What running a node costs."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops.cost import node_flops, node_traffic_bytes
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute, operand

_MIB = 2**20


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
