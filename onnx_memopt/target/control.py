"""What a control-flow kernel does with its bodies at the target size."""

from __future__ import annotations

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.program import Kernel, Program

_UNKNOWN_TRIPS = 2


def running_body(kernel: Kernel, shapes: Shapes) -> Program | None:
    """The body that runs; where the data decides that, the one with the largest tensors."""
    if len(kernel.bodies) < 2:
        return next(iter(kernel.bodies), None)
    condition = shapes.elements(kernel.node.inputs[0])
    if condition and condition[0].hint is not None:
        graph = kernel.node.attributes["then_branch" if condition[0].hint else "else_branch"].value
        return next(body for body in kernel.bodies if body.graph is graph)
    return max(kernel.bodies, key=_largest_tensor_bytes)


def carried_count(kernel: Kernel) -> int:
    """How many of a loop's outputs are state, and not stacked from each trip."""
    node = kernel.node
    if node.op_type == "Scan":
        return len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
    return max(0, len(node.inputs) - 2) if node.op_type == "Loop" else 0


def trip_count(kernel: Kernel, shapes: Shapes) -> int:
    node = kernel.node
    if node.op_type == "Scan" and (scanned := shapes.concrete(node.inputs[-1])):
        return scanned[node.attributes.get_ints("scan_input_axes", [0])[-1] % len(scanned)]
    if node.op_type == "Loop":
        limit = shapes.elements(node.inputs[0]) if node.inputs else None
        if limit and limit[0].hint is not None:
            return limit[0].hint
    return 1 if node.op_type == "If" else _UNKNOWN_TRIPS


def held_bytes(kernel: Kernel, shapes: Shapes) -> list[int]:
    """The buffers that a loop holds beside its outputs for as long as it runs."""
    node, carried = kernel.node, carried_count(kernel)
    sizes = [tensor.nbytes for tensor in kernel.outputs]
    if node.op_type == "Loop":
        return sizes[:carried]
    if node.op_type != "Scan":
        return []
    state = sizes[:carried] * min(2, trip_count(kernel, shapes) - 1)
    # Scanning along any axis but the first goes through a transposed copy.
    scanned = [shapes.nbytes(value) or 0 for value in node.inputs[carried:]]
    axes = (
        *zip(scanned, node.attributes.get_ints("scan_input_axes", ()), strict=False),
        *zip(sizes[carried:], node.attributes.get_ints("scan_output_axes", ()), strict=False),
    )
    return state + [nbytes for nbytes, axis in axes if axis]


def _largest_tensor_bytes(program: Program) -> int:
    sizes = [tensor.nbytes for kernel in program.kernels for tensor in kernel.outputs]
    inner = [_largest_tensor_bytes(body) for kernel in program.kernels for body in kernel.bodies]
    return max(sizes + inner, default=0)
