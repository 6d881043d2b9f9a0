"""The size of a small call, such as one short query or one thumbnail."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_memopt.analysis.interface import Role, axis_sizes, dynamic_axes, with_sizes
from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.analysis.sizes import resolve_sizes, step_dims
from onnx_memopt.goal import Sizes
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import is_reshape
from onnx_memopt.ops.record import Trait

_ONE_ITEM = {Role.BATCH: 1}
_SHORT = {
    Role.SEQUENCE: 16,
    Role.TOTAL: 16,
    Role.ROWS: 16,
    Role.SAMPLES: 16_000,  # a second of speech
    Role.PIXELS: 224,  # a multiple of the usual patches and strides
}


def small_size(model: ir.Model, target: Sizes) -> Sizes | None:
    """One short item, or else one item of the target's length. A decoder has its step instead."""
    if step_dims(model, target):
        return None
    lengths = axis_sizes(dynamic_axes(model), target.shapes)
    has_past = any(axis.role is Role.PAST for axis in lengths)
    for most in [_ONE_ITEM | _SHORT] * (not has_past) + [_ONE_ITEM]:
        smaller = {a: most[a.role] for a, size in lengths.items() if size > most.get(a.role, size)}
        if smaller:
            sizes = resolve_sizes(model, with_sizes(target.shapes, smaller))
            shapes = infer_shapes(model, sizes)
            if not any(_is_contradicted(node, shapes) for node in model.graph):
                return sizes
    return None


def _is_contradicted(node: ir.Node, shapes: Shapes) -> bool:
    """Whether the node shows that an axis which is declared free has only one length."""
    if (result := shapes.concrete(next(iter(node.outputs), None))) is None:
        return False
    if is_reshape(node):
        return math.prod(shapes.concrete(node.inputs[0]) or result) != math.prod(result)
    return has_trait(node, Trait.ELEMENTWISE) and any(
        length not in (1, whole)
        for value in node.inputs
        if value not in shapes.fixed or len(shapes.concrete(value) or ()) > 1
        for length, whole in zip((shapes.concrete(value) or ())[::-1], result[::-1], strict=False)
    )
