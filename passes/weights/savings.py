"""What the rewrites of weights that cost time have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_matrix_product
from onnx_memopt.ops.nodes import Usage, operand
from onnx_memopt.target.prices import PRICES
from onnx_memopt.units import KIB

LEAST_SAVING_BYTES = 64 * KIB


@dataclass(frozen=True)
class Saving:
    """A copy of a weight that the runtime can be kept from holding."""

    kind: str
    """What is done, to follow a count in the notes."""
    saved_bytes: int
    added_seconds: float
    apply: Callable[[], None]


def is_packed(use: Usage, shapes: Shapes, device: str) -> bool:
    """Whether the reader, given a constant, keeps a copy of it in a layout of its own."""
    is_product = is_matrix_product(use.node) and use.idx == 1
    is_matrix = is_product and len(shapes.concrete(operand(use.node, 1)) or ()) == 2
    return device == "cpu" and is_matrix and shapes.dtype(use.node.inputs[1]) == ir.DataType.FLOAT


def packing_seconds(use: Usage, shapes: Shapes, device: str) -> float:
    """What the reader loses on each run when its operand is not a constant."""
    if not is_packed(use, shapes, device):
        return 0.0
    if set((shapes.concrete(use.node.outputs[0]) or (0, 0))[:-1]) <= {1}:
        return 0.0  # A single row is multiplied without packing.
    return PRICES[device].copy_seconds((shapes.nbytes(use.node.inputs[1]) or 0) / 2)
