"""Putting the runtime's own operator in the place of a match."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import replace_value
from onnx_memopt.ops.dims import Dim, product
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.record import CONTRIB
from onnx_memopt.passes.flash_attention import axes
from onnx_memopt.passes.flash_attention.matching import Attention

_FLOAT32 = np.finfo(np.float32)


def _heads(found: Attention) -> list[axes.Label]:
    """The factor that counts the heads, if its length is fixed. Otherwise it joins the batch."""
    return [label for label in found.batch[1:][-1:] if label.length.value]


def _layouts(found: Attention) -> list[axes.Layout]:
    """The layouts of the operator's queries, keys, values and result."""
    heads = _heads(found)
    batch = [label for label in found.batch if label not in heads]
    return [
        axes.layout_of(batch, tokens, [*heads, channels])
        for tokens, channels in (
            (found.rows, found.depth),
            ([found.keys], found.depth),
            ([found.keys], found.width),
            (found.rows, found.width),
        )
    ]


def _measures(found: Attention) -> list[ir.Node]:
    """The nodes that read only the shape of something that goes."""
    values = (node.outputs[0] for node in found.nodes[:-1])
    return [use.node for value in values for use in value.uses() if not reads_bytes(use.node)]


def can_replace(found: Attention, shapes: Shapes) -> bool:
    def is_known_before(length: Dim) -> bool:
        anchors = (symbol.anchor for symbol in length.symbols)
        return all(each is not None and each.producer() not in found.nodes for each in anchors)

    *wanted, result = _layouts(found)
    moves = [*zip((each.layout for each in found.operands), wanted, strict=True)]
    moves.append((result, found.result.layout))
    lengths = [length for source, _ in moves for length in axes.dims_of(source)]
    measured = [shapes.elements(node.outputs[0]) for node in _measures(found)]
    return (
        bool(_FLOAT32.tiny <= abs(found.scale) <= _FLOAT32.max)  # zero asks for the default
        and bool(found.depth.length.value and found.width.length.value)
        and None not in measured
        and all(map(is_known_before, lengths + [n for each in measured for n in each or ()]))
        and all(axes.can_rearrange(source, target, shapes.opset) for source, target in moves)
    )


def saved_bytes(found: Attention) -> int:
    """The scores, less the copies that the kernel makes of its operands."""
    scores = product(label.length for label in (*found.batch, *found.rows, found.keys))
    copies = sum(product(axes.dims_of(each.layout)).hint or 0 for each in found.operands)
    return ((scores.hint or 0) - copies) * _FLOAT32.dtype.itemsize


def replace_with_kernel(model: ir.Model, shapes: Shapes, found: Attention) -> list[ir.Node]:
    """Returns the nodes that are now idle. They stay, since other sizes may be read from them."""
    builder, (*wanted, layout) = Builder(model), _layouts(found)
    inputs = []
    for operand, target in zip(found.operands, wanted, strict=True):
        value, dims = operand.value, axes.dims_of(operand.layout)
        if shapes.dims(value) != dims:
            value = builder.op("Expand", value, builder.vector(dims))
        inputs.append(axes.rearranged(builder, value, operand.layout, target))
    heads = math.prod(label.length.value or 1 for label in _heads(found))
    result = builder.op(
        f"{CONTRIB}.MultiHeadAttention", *inputs, num_heads=heads, scale=float(found.scale)
    )
    if found.zeroes_nan_rows:
        # Zeros times the values: zero, but for a column that is not finite.
        totals = builder.reduce("ReduceSum", inputs[2], [1], keepdims=True)
        fill = builder.op("Mul", totals, builder.constant(0, np.float32))
        result = builder.op("Where", builder.op("IsNaN", result), fill, result)
    replace_value(found.result.value, axes.rearranged(builder, result, layout, found.result.layout))
    last, measures = found.nodes[-1], _measures(found)
    assert last.graph is not None
    last.graph.insert_after(last, builder.nodes)
    for node in measures:
        builder, lengths = Builder(model), shapes.elements(node.outputs[0]) or ()
        stated = builder.vector(lengths) if node.op_type == "Shape" else builder.scalar(lengths[0])
        replace_value(node.outputs[0], builder.op("Identity", stated))
        assert node.graph is not None
        node.graph.insert_after(node, builder.nodes)
    model.opset_imports.setdefault(CONTRIB, 1)
    return [*measures, last]
