"""Reads a node's operands and attributes the same way in every opset."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

import onnx_ir as ir

from onnx_memopt.ops.dims import dim
from onnx_memopt.ops.facts import Dims, Shapes

_T = TypeVar("_T")
FIRST_OPSET_OF_ONE_AXIS = 13  # for Softmax
FIRST_OPSET_OF_ALLOWZERO = 14


class Usage(Protocol):
    """What `Value.uses` yields; onnx-ir does not export its class."""

    @property
    def node(self) -> ir.Node: ...
    @property
    def idx(self) -> int: ...


class NotKnownError(Exception):
    """A rule needs something that the analysis does not know."""


class NoRuleError(Exception):
    """No axis of this form of an operator can be cut. The text follows the operator's name."""


def required(fact: _T | None, what: str) -> _T:
    """The fact, without which a rule cannot go on."""
    if fact is None:
        raise NotKnownError(what)
    return fact


def operator_name(node: ir.Node) -> str:
    """The key of the operator table: `Relu`, or `com.microsoft.Gelu`."""
    return qualified_name(node.domain, node.op_type)


def qualified_name(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None or found.value is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def is_dequantiser(node: ir.Node) -> bool:
    """Whether it is a DequantizeLinear, which the runtime fuses into its reader and never folds."""
    return node.op_type == "DequantizeLinear" and node.domain in ("", "com.microsoft")


def dequantising(weight: ir.Value | None, shapes: Shapes) -> list[ir.Node]:
    """The nodes from a weight back to its dequantiser, if they only move it. Or else none."""
    maker = weight.producer() if weight is not None and weight in shapes.fixed else None
    if maker is None or is_dequantiser(maker):
        return [maker] if maker else []
    is_move = operator_name(maker) in ("Cast", "Flatten", "Identity", "Transpose")
    earlier = dequantising(maker.inputs[0], shapes) if is_move else []
    return [maker, *earlier] if earlier else []


def reads_quantised_matrix(node: ir.Node, shapes: Shapes) -> bool:
    """Whether a product reads a dequantised weight. It rounds otherwise once that is shared."""
    return node.op_type in ("MatMul", "Gemm") and bool(dequantising(operand(node, 1), shapes))


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def integers(node: ir.Node, shapes: Shapes, name: str, index: int) -> list[int] | None:
    """Constant integers that old opsets hold in an attribute and new ones in an input."""
    if (sizes := stated_sizes(node, shapes, name, index)) is None:
        return None
    return [required(size.value, name) for size in sizes]


def softmax_axes(node: ir.Node, opset: int, rank: int, axis: int | None = None) -> range:
    """The axes that it normalises over. In old opsets that is all from its `axis` on."""
    is_single = opset >= FIRST_OPSET_OF_ONE_AXIS
    first = (attribute(node, "axis", -1 if is_single else 1) if axis is None else axis) % rank
    return range(first, first + 1 if is_single else rank)


def stated_sizes(node: ir.Node, shapes: Shapes, name: str, index: int) -> Dims | None:
    value = operand(node, index)
    if value is None:
        found = attribute(node, name)
        return None if found is None else tuple(map(dim, found))
    return required(shapes.elements(value), name)
