"""Which axes of an operator can be cut, and how."""

from onnx_memopt.ops.factors.records import Combiner, Factor, Guard, Window

__all__ = ["Combiner", "Factor", "Guard", "Window"]
