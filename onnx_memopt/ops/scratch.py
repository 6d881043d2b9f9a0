"""Memory that a kernel needs and the graph does not show."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import OPERATORS, record_of
from onnx_memopt.ops.nodes import operand, operator_name, qualified_name
from onnx_memopt.ops.record import UNKNOWN, KernelCall, Scratch

_DEFAULT_ITEMSIZE = 4


@dataclass(frozen=True)
class ScratchRequest:
    name: str
    nbytes: int | None
    """None where the shapes are unknown."""
    until: str | None = None
    """The name of the last node that needs it; None for this step only."""


def register_scratch(
    op_type: str,
    size: Callable[[KernelCall], int],
    *,
    domain: str = "",
    name: str = "scratch",
    until: str | Callable[[ir.Node], str | None] | None = None,
) -> None:
    """Ask for `size(call)` bytes at each node of an operator.

    They last for that step, or `until` a later node: its name, or a function from the asking node
    to that name. An operator may make several requests; one of the same `name` is replaced.
    """
    if not callable(size):
        raise InputError("the scratch size must be a function from a call's shapes to bytes")
    key = qualified_name(domain, op_type)
    known = OPERATORS.get(key, UNKNOWN)
    OPERATORS[key] = dataclasses.replace(
        known, scratch={**known.scratch, name: Scratch(size, until)}
    )


def kernel_call(node: ir.Node, shapes: Shapes) -> KernelCall | None:
    """The node at the given sizes, or None if the shape of an input is unknown."""
    inputs = tuple(None if value is None else shapes.concrete(value) for value in node.inputs)
    if any(v is not None and shape is None for v, shape in zip(node.inputs, inputs, strict=True)):
        return None
    outputs = tuple(shapes.concrete(value) if value.name else None for value in node.outputs)
    first = operand(node, 1 if operator_name(node) == "Where" else 0)
    dtype = None if first is None else shapes.dtype(first)
    sized = dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)
    itemsize = math.ceil(dtype.itemsize) if dtype and sized else _DEFAULT_ITEMSIZE
    return KernelCall(node, inputs, outputs, itemsize, shapes.opset)


def scratch_requests(node: ir.Node, shapes: Shapes, device: str = "cpu") -> list[ScratchRequest]:
    """All the scratch that the node asks for."""
    return _requests(node, kernel_call(node, shapes), device) if record_of(node).scratch else []


def requests_at(call: KernelCall) -> list[ScratchRequest]:
    """The scratch that a node asks for, at shapes that a run has found."""
    return _requests(call.node, call, "cpu")


def _requests(node: ir.Node, call: KernelCall | None, device: str) -> list[ScratchRequest]:
    requests = []
    for name, rule in record_of(node).scratch.items():
        size = rule.size_on_cuda if device == "cuda" and rule.size_on_cuda else rule.size
        nbytes = None if call is None else int(size(call))
        if nbytes is not None and nbytes < 0:
            raise InputError(f"{node.op_type} asks for {nbytes} bytes of scratch {name!r}")
        until = rule.until(node) if callable(rule.until) else rule.until
        requests.append(ScratchRequest(name, nbytes, until))
    return requests


def scratch_bytes(node: ir.Node, shapes: Shapes) -> int:
    """The hidden memory that lasts for this step only, as far as it can be sized."""
    return sum(r.nbytes or 0 for r in scratch_requests(node, shapes) if r.until is None)


def saved_scratch(node: ir.Node, shapes: Shapes) -> list[ScratchRequest]:
    """The requests that outlast this step."""
    return [request for request in scratch_requests(node, shapes) if request.until is not None]
