"""Shapes for planning memory: the proven ones, and what declarations say of custom operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.ops.aliasing import CONTRIB, declared_operators, declared_pairs
from onnx_memopt.ops.facts import NOTHING, Fact, Shapes

ShapeRule = Callable[[ir.Node, Shapes], list[Fact]]


def planning_shapes(
    model: ir.Model, sizes: Sizes, rules: Mapping[str, ShapeRule] | None = None
) -> Shapes:
    """`infer_shapes`, with more `rules` by operator name.

    A custom operator that declares an in-place pair is taken to give that output the
    type and shape of that input.
    """
    functions = {(domain, name) for domain, name, _ in model.functions}
    declared = (key for key in declared_operators() if key not in functions)
    custom = [f"{domain}.{op_type}" for domain, op_type in declared if domain not in ("", CONTRIB)]
    return infer_shapes(
        model, sizes, {**dict.fromkeys(custom, _like_paired_inputs), **(rules or {})}
    )


def _like_paired_inputs(node: ir.Node, shapes: Shapes) -> list[Fact]:
    paired = {pair.output: shapes.fact(node.inputs[pair.input]) for pair in declared_pairs(node)}
    sources = (paired.get(index, NOTHING) for index in range(len(node.outputs)))
    return [Fact(source.dtype, source.dims, guessed=True) for source in sources]
