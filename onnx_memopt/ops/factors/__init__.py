"""The table of tiling rules: for each operator, which of its axes can be cut, and how.

Reshape and Flatten are not in it. What they do to a cut depends on the cut: see `cuts`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_memopt.ops.factors import attention, compute, movement, windows
from onnx_memopt.ops.factors.records import Combiner, Factor, Guard, Window
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import NotKnownError, operator_name

__all__ = ["RULES", "Combiner", "Factor", "Guard", "Window", "factors_of"]

RULES: dict[str, Callable[[ir.Node, Shapes], list[Factor]]] = {
    **compute.RULES,
    **movement.RULES,
    **windows.RULES,
    **attention.RULES,
}


def factors_of(node: ir.Node, shapes: Shapes) -> Sequence[Factor]:
    """The node's factors that are longer than one at the target size. None without a rule."""
    rule = RULES.get(operator_name(node))
    try:
        return () if rule is None else rule(node, shapes)
    except NotKnownError:
        return ()
