"""Shapes for planning memory: the proven ones, and what declarations say of custom operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnx_memopt.analysis.shapes.engine import _Inference
from onnx_memopt.goal import Sizes
from onnx_memopt.ops.aliasing import declared_pairs
from onnx_memopt.ops.facts import NOTHING, Fact, Shapes

ShapeRule = Callable[[ir.Node, Shapes], list[Fact]]


def planning_shapes(
    model: ir.Model, sizes: Sizes, rules: Mapping[str, ShapeRule] | None = None
) -> Shapes:
    """`infer_shapes`, with more `rules` by operator name.

    An operator that has no rule, but declares an in-place pair, is taken to give that output the
    type and shape of that input.
    """
    inference = _PlanningInference(model, sizes, rules or {})
    inference.walk(model.graph, [inference.input_fact(value) for value in model.graph.inputs])
    return inference.shapes


class _PlanningInference(_Inference):
    def __init__(self, model: ir.Model, sizes: Sizes, rules: Mapping[str, ShapeRule]) -> None:
        super().__init__(model, sizes)
        self._rules = rules

    def _apply_rule(self, node: ir.Node, name: str) -> list[Fact]:
        if name in self._rules:
            return self._rules[name](node, self.shapes)
        facts = super()._apply_rule(node, name)
        if facts or not node.domain:
            return facts
        paired = {p.output: self.shapes.fact(node.inputs[p.input]) for p in declared_pairs(node)}
        sources = (paired.get(index, NOTHING) for index in range(len(node.outputs)))
        return [Fact(source.dtype, source.dims, guessed=True) for source in sources]
