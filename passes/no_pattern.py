"""`no-pattern`: stops the runtime's second run from nearly doubling the peak."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import FIRST_OPSET
from onnx_memopt.passes.base import SearchPass


class NoPatternPass(SearchPass):
    """Moves the graph into the branch of an If that is always taken.

    The first run of a graph records a memory pattern, and the second allocates it as one block
    beside what the first left in the arena. No option in a model file turns that off, but a
    subgraph that captures a sequence records none.
    """

    name = "no-pattern"
    offers_wrap = True

    def declines(self, model: ir.Model, goal: Goal) -> str | None:
        if goal.flat:
            return "needs an If, which --flat forbids"
        return (
            f"needs opset {FIRST_OPSET}" if model.opset_imports.get("", 0) < FIRST_OPSET else None
        )
