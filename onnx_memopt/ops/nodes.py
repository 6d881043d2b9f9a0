"""Reading a node's operands the same way in every opset."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
from onnx_ir._core import Usage as Usage  # what `Value.uses` yields; onnx-ir does not export it

from onnx_memopt.ops.facts import Shapes


class NotKnownError(Exception):
    """A rule needs something that the analysis does not know."""


def operator_name(node: ir.Node) -> str:
    """The key of the operator tables: `Relu`, or `com.microsoft.Gelu`."""
    return f"{node.domain}.{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None or found.value is None else found.value


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def is_dequantiser(node: ir.Node) -> bool:
    """The runtime never folds one. It fuses it into its reader, which then computes in integers."""
    return node.op_type == "DequantizeLinear" and node.domain in ("", "com.microsoft")


def reads_quantised_matrix(node: ir.Node, shapes: Shapes) -> bool:
    """Such a product is fused, and rounds differently, only while the weight is its alone."""
    matrix = operand(node, 1) if node.op_type in ("MatMul", "Gemm") else None
    maker = matrix.producer() if matrix is not None and matrix in shapes.fixed else None
    return maker is not None and is_dequantiser(maker)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def integers(node: ir.Node, shapes: Shapes, name: str, index: int) -> list[int] | None:
    """Constant integers that old opsets hold in an attribute and new ones in an input."""
    value = operand(node, index)
    if value is None:
        found = attribute(node, name)
        return None if found is None else list(found)
    constant = shapes.constant(value)
    if constant is None:
        raise NotKnownError(name)
    return [int(number) for number in constant.flat]


def reduced_axes(node: ir.Node, shapes: Shapes, rank: int) -> list[int]:
    """The axes that a reduction or a global pooling removes."""
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    if node.op_type.startswith("Arg"):
        return [attribute(node, "axis", 0) % rank]
    if axes := integers(node, shapes, "axes", 1):
        return sorted({axis % rank for axis in axes})
    return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))


def squeezed_axes(node: ir.Node, shapes: Shapes, rank: int) -> list[int]:
    """The axes of the longer side of a Squeeze or Unsqueeze that the shorter lacks."""
    axes = integers(node, shapes, "axes", 1)
    if not axes:
        dims = shapes.fact(node.inputs[0]).dims
        if dims is None or any(size.value is None for size in dims) or axes is not None:
            raise NotKnownError("axes")
        return [axis for axis, size in enumerate(dims) if size == 1]
    longer_rank = rank + len(axes) if node.op_type == "Unsqueeze" else rank
    return sorted({axis % longer_rank for axis in axes})


def einsum_terms(node: ir.Node, ranks: list[int]) -> tuple[list[str], str]:
    """One letter for each axis of the inputs and of the output; digits stand for `...`."""
    equation = attribute(node, "equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(spare)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spelled = [
        term.replace("...", digits[len(digits) - count :])
        for term, count in zip(terms, spare, strict=True)
    ]
    return spelled, result.replace("...", digits)
