"""Symbolic shapes of every value in every scope.

Only the types of the graph's inputs are believed. Each dynamic axis of an input gets a symbol of
its own, and only operators make two sizes equal.
"""

from onnx_memopt.analysis.shapes.engine import infer_shapes
from onnx_memopt.ops.facts import Shapes

__all__ = ["Shapes", "infer_shapes"]
