"""What a control-flow node does with its bodies at the target size."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import weight_of
from onnx_memopt.graph.roles import NodeRole, has_role
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import operand

_UNKNOWN_TRIPS = 2
_ENDLESS_TRIPS = 2**31 - 1


def carried_count(node: ir.Node) -> int:
    """How many of a loop's outputs are state, and not stacked from each trip."""
    if node.op_type == "Scan":
        return len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
    return max(0, len(node.inputs) - 2) if node.op_type == "Loop" else 0


def is_flat(node: ir.Node) -> bool:
    """Whether it is a Scan of a fixed number of tiles, which the file will hold written out."""
    indices = node.inputs[-1] if has_role(node, NodeRole.TILES) and node.inputs else None
    return indices is not None and weight_of(indices) is not None


def written_nodes(graph: ir.Graph, shapes: Shapes) -> Iterator[ir.Node]:
    """Those of all scopes, each as often as the file will hold it."""
    for node in graph:
        inner = [each for body in subgraphs(node) for each in written_nodes(body, shapes)]
        yield from inner * trip_count(node, shapes) if is_flat(node) else (node, *inner)


def trip_count(node: ir.Node, shapes: Shapes) -> int:
    if node.op_type == "Scan" and (scanned := shapes.concrete(node.inputs[-1])):
        return scanned[node.attributes.get_ints("scan_input_axes", [0])[-1] % len(scanned)]
    if node.op_type == "Loop":
        limit = shapes.elements(operand(node, 0))
        if limit and limit[0].hint is not None and limit[0].hint < _ENDLESS_TRIPS:
            return limit[0].hint
    return 1 if node.op_type == "If" else _UNKNOWN_TRIPS


def busy_trip_count(node: ir.Node, shapes: Shapes) -> int:
    """Without the empty trips of a flat loop, and those in which a pipeline's parts idle.

    A Scan fills such a pipeline by counting up from below zero.
    """
    for each in next(subgraphs(node)) if is_flat(node) else ():
        if has_role(each, NodeRole.BUSY_TRIPS) and (counts := shapes.elements(each.outputs[0])):
            return min(counts[0].hint or _ENDLESS_TRIPS, trip_count(node, shapes))
    maker = node.inputs[-1].producer() if node.op_type == "Scan" and node.inputs[-1] else None
    counter = maker.inputs[0].producer() if maker and maker.inputs and maker.inputs[0] else None
    start = shapes.elements(counter.inputs[0]) if counter and counter.op_type == "Range" else None
    return trip_count(node, shapes) + (min(start[0].hint or 0, 0) if start else 0)


def held_bytes(node: ir.Node, shapes: Shapes) -> list[int]:
    """The buffers that a loop holds beside its outputs for as long as it runs."""
    carried, sizes = carried_count(node), [shapes.nbytes(value) or 0 for value in node.outputs]
    if node.op_type == "Loop":
        return sizes[:carried]
    if node.op_type != "Scan":
        return []
    state = sizes[:carried] * min(2, trip_count(node, shapes) - 1)
    # Scanning along any axis but the first goes through a transposed copy.
    scanned = [shapes.nbytes(value) or 0 for value in node.inputs[carried:]]
    axes = (
        *zip(scanned, node.attributes.get_ints("scan_input_axes", ()), strict=False),
        *zip(sizes[carried:], node.attributes.get_ints("scan_output_axes", ()), strict=False),
    )
    return state + [nbytes for nbytes, axis in axes if axis]


def stacked_bytes(node: ir.Node, shapes: Shapes) -> list[int]:
    """A Loop keeps each trip's results apart and joins them at its end, as flat tiles do."""
    stacked = node.outputs[carried_count(node) :] if node.op_type == "Loop" or is_flat(node) else []
    return [shapes.nbytes(value) or 0 for value in stacked]
