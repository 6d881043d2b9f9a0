"""Memory that a kernel needs and the graph does not show."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnx_memopt.errors import InputError
from onnx_memopt.ops.aliasing import CONTRIB, OperatorKey, operator_key
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import operand

_DEFAULT_ITEMSIZE = 4


@dataclass(frozen=True)
class KernelCall:
    """A node at concrete sizes. An optional input or output that is left out has shape None."""

    node: ir.Node
    input_shapes: tuple[tuple[int, ...] | None, ...]
    output_shapes: tuple[tuple[int, ...] | None, ...]
    itemsize: int
    """Bytes in an element of the first input; for Where, of the values."""
    opset: int

    def shape(self, index: int = 0) -> tuple[int, ...]:
        """The shape of an input; that of a scalar if it is left out."""
        return (self.input_shapes[index] if index < len(self.input_shapes) else None) or ()


@dataclass(frozen=True)
class ScratchRequest:
    name: str
    nbytes: int | None
    """None where the shapes are unknown."""
    until: str | None = None
    """The name of the last node that needs it; None for this step only."""


@dataclass(frozen=True)
class _Rule:
    size: Callable[[KernelCall], int]
    until: str | Callable[[ir.Node], str | None] | None = None


def _conv_transpose(call: KernelCall) -> int:
    """The columns of one image and one group, before they are scattered into the output."""
    return math.prod(call.shape(1)[1:]) * math.prod(call.shape(0)[2:]) * call.itemsize


def _conv_integer(call: KernelCall) -> int:
    """The unrolled patches of one image and one group."""
    pixels = math.prod((call.output_shapes[0] or ())[2:])
    return math.prod(call.shape(1)[1:]) * pixels * call.itemsize


def _softmax(call: KernelCall) -> int:
    """Any other axis is moved to the end and back. Before opset 13 the input is flattened."""
    shape = call.shape()
    axis = call.node.attributes.get_int("axis", -1)
    if call.opset < 13 or axis in (-1, len(shape) - 1):
        return 0
    return 2 * math.prod(shape) * call.itemsize


def _recurrent(call: KernelCall) -> int:
    """The input projections of all steps, in one direction."""
    return math.prod(call.shape(0)[:2] + call.shape(1)[1:2]) * call.itemsize


def _second_direction(call: KernelCall) -> int:
    return _recurrent(call) if call.shape(1)[:1] == (2,) else 0


def _reversed_copy(call: KernelCall, widths: int) -> int:
    """A reverse direction turns its input (width from W) and its output (from R) around."""
    is_forward = call.node.attributes.get_string("direction", "forward") == "forward"
    return (
        0 if is_forward else math.prod(call.shape(0)[:2] + call.shape(widths)[2:]) * call.itemsize
    )


def _selection(call: KernelCall, side: int) -> int:
    """Where picks from each side into a tensor of its own, and then merges the two."""
    lengths = itertools.zip_longest(call.shape(0)[::-1], call.shape(side)[::-1], fillvalue=1)
    return math.prod(one if other == 1 else other for one, other in lengths) * call.itemsize


def _scores(call: KernelCall, heads: int, queries: int, keys: int) -> int:
    return math.prod(call.shape()[:1]) * heads * queries * keys * call.itemsize


def _length(shape: tuple[int, ...]) -> int:
    """The sequence length of (batch, length, width) or of (..., heads, length, width)."""
    return shape[-2] if len(shape) >= 3 else 0


def _attention(call: KernelCall) -> int:
    query = call.shape()
    heads = query[1] if len(query) == 4 else call.node.attributes.get_int("q_num_heads", 1)
    return _scores(call, heads, _length(query), _length(call.shape(1)) + _length(call.shape(4)))


def _projecting_attention(call: KernelCall) -> int:
    """All the scores, and the projected queries, keys and values."""
    length, heads = _length(call.shape()), call.node.attributes.get_int("num_heads", 1)
    projected = math.prod(call.shape()[:2]) * math.prod(call.shape(1)[1:]) * call.itemsize
    return projected + _scores(call, heads, length, length + _length(call.shape(4)))


def _multi_head_attention(call: KernelCall) -> int:
    """Transposed copies of the operands; and the scores, unless the flash kernel can run."""
    copies = sum(math.prod(call.shape(index)) for index in range(3)) * call.itemsize
    attributes = call.node.attributes
    masked = any(shape is not None for shape in call.input_shapes[4:])
    is_causal = attributes.get_int("unidirectional", 0) != 0
    if not (masked or is_causal or any(call.output_shapes[1:])):
        return copies
    queries = math.prod(call.shape()[1:2])
    keys = (_length(call.shape(1)) or queries) + _length(call.shape(6))
    return copies + _scores(call, attributes.get_int("num_heads", 1), queries, keys)


def _input_copy(call: KernelCall) -> int:
    return math.prod(call.shape()) * call.itemsize


_KERNEL_SIZES: dict[OperatorKey, Callable[[KernelCall], int]] = {
    ("", "ConvTranspose"): _conv_transpose,
    ("", "ConvInteger"): _conv_integer,
    ("", "Softmax"): _softmax,
    ("", "LogSoftmax"): _softmax,
    ("", "RNN"): _recurrent,
    ("", "Attention"): _attention,
    (CONTRIB, "Attention"): _projecting_attention,
    (CONTRIB, "MultiHeadAttention"): _multi_head_attention,
    (CONTRIB, "BiasGelu"): _input_copy,
}
_GATED = {
    "scratch": _Rule(_recurrent),
    "second direction": _Rule(_second_direction),
    "reversed input": _Rule(partial(_reversed_copy, widths=1)),
    "reversed output": _Rule(partial(_reversed_copy, widths=2)),
}
_RULES = {
    **{key: {"scratch": _Rule(size)} for key, size in _KERNEL_SIZES.items()},
    ("", "LSTM"): dict(_GATED),
    ("", "GRU"): dict(_GATED),
    ("", "Where"): {f"side {side}": _Rule(partial(_selection, side=side)) for side in (1, 2)},
}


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
    key = ("" if domain == "ai.onnx" else domain, op_type)
    _RULES.setdefault(key, {})[name] = _Rule(size, until)


def kernel_call(node: ir.Node, shapes: Shapes) -> KernelCall | None:
    """The node at the given sizes, or None if the shape of an input is unknown."""
    inputs = tuple(None if value is None else shapes.concrete(value) for value in node.inputs)
    if any(v is not None and shape is None for v, shape in zip(node.inputs, inputs, strict=True)):
        return None
    outputs = tuple(shapes.concrete(value) if value.name else None for value in node.outputs)
    first = operand(node, 1 if operator_key(node) == ("", "Where") else 0)
    dtype = None if first is None else shapes.dtype(first)
    sized = dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)
    itemsize = math.ceil(dtype.itemsize) if dtype and sized else _DEFAULT_ITEMSIZE
    return KernelCall(node, inputs, outputs, itemsize, shapes.opset)


def scratch_requests(node: ir.Node, shapes: Shapes) -> list[ScratchRequest]:
    """All that the node asks for."""
    return _requests(node, kernel_call(node, shapes)) if operator_key(node) in _RULES else []


def requests_at(call: KernelCall) -> list[ScratchRequest]:
    """The same, for shapes that a run has found."""
    return _requests(call.node, call)


def _requests(node: ir.Node, call: KernelCall | None) -> list[ScratchRequest]:
    requests = []
    for name, rule in _RULES.get(operator_key(node), {}).items():
        nbytes = None if call is None else int(rule.size(call))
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
