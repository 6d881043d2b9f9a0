"""Shapes for planning memory: the proven ones, and what declarations say of custom operators."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.roles import is_added
from onnx_memopt.ops.aliasing import declared_pairs
from onnx_memopt.ops.facts import NOTHING, Fact, Shapes
from onnx_memopt.ops.families import BUILT_IN, OPERATORS
from onnx_memopt.ops.record import CONTRIB, ShapeRule


def planning_shapes(
    model: ir.Model, sizes: Sizes, rules: Mapping[str, ShapeRule] | None = None
) -> Shapes:
    """`infer_shapes`, with more `rules` by operator name.

    A custom operator that declares an in-place pair is taken to give that output the
    type and shape of that input. An added branch for other sizes gets none at these.
    """
    functions = {f"{domain}.{name}" for domain, name, _ in model.functions}
    custom = [
        name
        for name in OPERATORS.keys() - BUILT_IN.keys() - functions
        if OPERATORS[name].pairs and name.rpartition(".")[0] not in ("", CONTRIB)
    ]
    shapes = infer_shapes(
        model, sizes, {**dict.fromkeys(custom, _like_paired_inputs), **(rules or {})}
    )
    for holder in filter(is_added, model.graph.all_nodes()):
        taken = shapes.taken(holder)
        for branch in (each for each in subgraphs(holder) if taken not in (None, each)):
            for value in (value for node in branch.all_nodes() for value in node.outputs):
                shapes.record(value, Fact(shapes.dtype(value)))
    return shapes


def _like_paired_inputs(node: ir.Node, shapes: Shapes) -> list[Fact]:
    paired = {pair.output: shapes.fact(node.inputs[pair.input]) for pair in declared_pairs(node)}
    sources = (paired.get(index, NOTHING) for index in range(len(node.outputs)))
    return [Fact(source.dtype, source.dims, guessed=True) for source in sources]
