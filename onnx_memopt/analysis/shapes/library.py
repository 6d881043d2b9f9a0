"""Operators without a rule of their own, through onnx-shape-inference, one node at a time."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.ops.dims import Dim, dim, unknown
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.record import Trait


def infer(node: ir.Node, shapes: Shapes, opsets: Mapping[str, int]) -> list[Fact]:
    # Imported late: it brings in sympy, and most graphs never get here.
    import onnx_shape_inference as inference

    inference.registry.collect()
    rule = inference.registry.get(node.domain, node.op_type, version=opsets.get(node.domain, 1))
    if rule is None or any(True for _ in subgraphs(node)):
        return []
    names: dict[Dim, str] = {}
    inputs = [None if value is None else _stand_in(value, shapes, names) for value in node.inputs]
    copy = ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs)
    )
    # It refuses a node with a ValueError, which the caller takes as it does from any rule.
    rule(inference.ShapeInferenceContext(opsets), copy)
    sizes = {name: size for size, name in names.items()}
    hints = {name: size.hint for name, size in sizes.items() if size.hint is not None}

    def size_of(length: int | ir.SymbolicDim) -> Dim:
        if isinstance(length, int):
            return dim(length)
        # The library takes two broadcast lengths to be equal.
        if length.value in sizes and has_trait(node, Trait.COPIES_LENGTHS):
            return sizes[length.value]
        hint = hints.get(length.value or "") or length.evaluate(hints)
        return unknown(hint if isinstance(hint, int) else None)

    return [
        Fact(value.dtype, None if value.shape is None else tuple(map(size_of, value.shape)))
        if isinstance(value.type, ir.TensorType)
        else Fact()
        for value in copy.outputs
    ]


def _stand_in(value: ir.Value, shapes: Shapes, names: dict[Dim, str]) -> ir.Value:
    fact = shapes.fact(value)
    stand_in = ir.Value(name=value.name)
    if fact.dtype is not None:
        stand_in.dtype = fact.dtype
    if fact.dims is not None:
        stand_in.shape = ir.Shape(
            names.setdefault(size, f"size{len(names)}") if size.value is None else size.value
            for size in fact.dims
        )
    if (constant := shapes.constant(value)) is not None:
        stand_in.const_value = ir.tensor(constant)
    return stand_in
