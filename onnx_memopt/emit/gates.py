"""Views that the runtime's optimiser cannot see through, and that wait for another value.

A gate is `Reshape(value, zeros * Size(trigger))`. A zero keeps the length of its axis, so the
result is the value itself, in the same memory. But it is no longer a constant to fold or pack,
nor the same input as before to merge nodes by, and whatever reads it runs after the trigger.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.ops.facts import Shapes

FIRST_OPSET = 7
"""Where Mul began to broadcast as NumPy does."""

TYPES_WITH_SIZE_KERNEL = PLAIN_TYPES - {ir.DataType.STRING, ir.DataType.BFLOAT16}


def has_size(value: ir.Value, shapes: Shapes) -> bool:
    """Whether the runtime can run `Size` on the value."""
    return bool(value.name) and shapes.dtype(value) in TYPES_WITH_SIZE_KERNEL


def can_gate(value: ir.Value, shapes: Shapes) -> bool:
    """Whether the value may pass through a gate, or be the trigger of one."""
    is_known = shapes.opset >= FIRST_OPSET and shapes.dims(value) is not None
    return is_known and has_size(value, shapes)


def gate(builder: Builder, value: ir.Value, rank: int, *triggers: ir.Value) -> ir.Value:
    """A view of `value`, which has `rank` axes, that exists only once the triggers do."""
    zeros = builder.constant([0] * rank)
    for trigger in triggers:
        zeros = builder.op("Mul", zeros, builder.op("Size", trigger))
    return builder.op("Reshape", value, zeros)
