"""Fused attention in a form that can be cut by query rows.

A causal flag counts rows from the first, and an operator with its projections inside takes its
keys from the same rows as its queries. Both are spelled out here; a later round tiles the result.
Where that holds only at some sizes, an If keeps the original node for the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_value
from onnx_memopt.ops.dims import Dim, maximum
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.nodes import attribute, is_used, operand, operator_name
from onnx_memopt.passes.edges import is_requantised

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_PACKED = "com.microsoft.Attention"
_SHARED_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value")
_CAUSAL_FILL = np.finfo(np.float32).min
# The inputs that a node must have and may have, and the attributes that may be set.
_UNDERSTOOD = {
    "Attention": (
        {0, 1, 2},
        {0, 1, 2},
        {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"},
    ),
    _MULTI_HEAD: ({0, 1, 2}, {0, 1, 2, 3, 4, 5}, {*_SHARED_ATTRIBUTES, "unidirectional"}),
    _PACKED: ({0, 1}, {0, 1, 2, 3, 5}, {*_SHARED_ATTRIBUTES, "unidirectional", "qkv_hidden_sizes"}),
}


def can_spell_out(node: ir.Node, shapes: Shapes) -> bool:
    """Whether the node cannot be cut by rows as it is, and `spell_out` keeps its meaning."""
    name = operator_name(node)
    if name not in _UNDERSTOOD or not (name == _PACKED or _is_causal(node)):
        return False
    needed, allowed, attributes = _UNDERSTOOD[name]
    given = {index: value for index, value in enumerate(node.inputs) if value is not None}
    if (
        not needed <= given.keys() <= allowed
        or any(attribute(node, key) for key in node.attributes.keys() - attributes)
        or any(map(is_used, node.outputs[1:]))
        or not all(shapes.dims(value) and shapes.nbytes(value) for value in given.values())
        or len(shapes.dims(_mask(node)) or ()) > 3
        or _is_kept_original(node)
    ):
        return False
    guards = _guards(node, shapes)
    if shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT16:
        # The kernel fills in float32, and the CPU holds so what would cross the If's edge.
        return not guards and not _fills_collide(node)
    if guards and any(map(is_requantised, node.inputs)):
        return False
    return all(a.hint == b.hint for a, b in guards)


def spell_out(model: ir.Model, shapes: Shapes, node: ir.Node) -> None:
    outer = Builder(model)
    if guards := _guards(node, shapes):
        usual, other = outer.nested(), outer.nested()
        results = _plain(usual, shapes, node), copy_node(other, node, node.inputs).outputs[0]
        for value in results:
            value.dtype = shapes.dtype(node.inputs[0]) or ir.DataType.FLOAT
        gap = maximum(*(a - b for a, b in guards), *(b - a for a, b in guards))
        result = outer.op(
            "If",
            outer.op("Equal", outer.dim(gap), outer.dim(0)),
            then_branch=usual.graph([], results[:1]),
            else_branch=other.graph([], results[1:]),
        )
    else:
        result = _plain(outer, shapes, node)
    assert node.graph is not None
    node.graph.insert_after(node, outer.nodes)
    shapes.record(result, shapes.fact(node.outputs[0]))
    replace_value(node.outputs[0], result)
    remove_unused([node])


def _is_causal(node: ir.Node) -> bool:
    return bool(attribute(node, "is_causal") or attribute(node, "unidirectional"))


def _is_kept_original(node: ir.Node) -> bool:
    return node.graph is not None and len(node.graph) == 1 and "/memopt_" in (node.graph.name or "")


def _mask(node: ir.Node) -> ir.Value | None:
    return operand(node, 3 if operator_name(node) == _PACKED else 4)


def _fills_collide(node: ir.Node) -> bool:
    """The kernel writes its causal fill over that of padding, whereas a bias is added to it."""
    with np.errstate(over="ignore"):
        total = _CAUSAL_FILL + np.float32(attribute(node, "mask_filter_value", 0))
    return _is_causal(node) and bool(total != _CAUSAL_FILL)


def _tokens(node: ir.Node, shapes: Shapes) -> tuple[Dim, Dim]:
    """The numbers of queries and of keys."""
    keys = node.inputs[0 if operator_name(node) == _PACKED else 1]
    return (shapes.dims(node.inputs[0]) or ())[-2], (shapes.dims(keys) or ())[-2]


def _guards(node: ir.Node, shapes: Shapes) -> list[Guard]:
    # With more keys than queries, the runtime's own kernels differ on what is causal.
    guards = [_tokens(node, shapes)] if node.domain else []
    if len(mask := shapes.dims(_mask(node)) or ()) == 1:  # a longer one also states starts
        guards.append((mask[0], (shapes.dims(node.inputs[0]) or ())[0]))
    return [(a, b) for a, b in guards if a != b]


def _plain(builder: Builder, shapes: Shapes, node: ir.Node) -> ir.Value:
    attributes: dict[str, Any] = dict(node.attributes)
    inputs = [operand(node, index) for index in range(6)]
    rows, keys = _tokens(node, shapes)
    if not node.domain:
        del attributes["is_causal"]
        return builder.op("Attention", *inputs[:3], _visible(builder, rows, keys), **attributes)
    mask, rank = _mask(node), len(shapes.dims(_mask(node)) or ())
    if operator_name(node) == _PACKED:
        if rank == 2:
            mask = _widened_mask(builder, shapes, node)
        inputs = [*_projected(builder, shapes, node), inputs[2], mask, inputs[5]]
    if _is_causal(node):
        visible = _visible(builder, rows, keys)
        fills = (builder.constant(fill, np.float32) for fill in (0, _CAUSAL_FILL))
        bias = builder.unsqueeze(builder.op("Where", visible, *fills), [0, 1])
        if (dtype := shapes.dtype(node.inputs[0])) not in (None, ir.DataType.FLOAT):
            bias = builder.op("Cast", bias, to=dtype)  # which the CPU leaves out
        inputs[5] = bias if inputs[5] is None else builder.op("Add", inputs[5], bias)
        if mask is not None and _fills_collide(node):
            hidden = builder.op("Not", visible)
            unfilled = builder.op("Or", _unpadded(builder, mask, rank, keys), hidden)
            inputs[4] = builder.op("Cast", unfilled, to=int(ir.DataType.INT32))
    while inputs[-1] is None:
        inputs.pop()
    kept = {key: attributes[key] for key in _SHARED_ATTRIBUTES if key in attributes}
    return builder.op(_MULTI_HEAD, *inputs, **kept)


def _visible(builder: Builder, rows: Dim, keys: Dim) -> ir.Value:
    ends = builder.unsqueeze(builder.range(1, rows + 1), [1])
    return builder.op("Less", builder.range(0, keys), ends)


def _unpadded(builder: Builder, mask: ir.Value, rank: int, keys: Dim) -> ir.Value:
    """Which keys count, by batch, query (or 1) and key. A mask of one axis holds lengths."""
    mask = builder.op("Cast", mask, to=int(ir.DataType.INT64))
    mask = builder.unsqueeze(mask, range(1, 4 - rank)) if rank < 3 else mask
    return builder.op("Less", builder.range(0, keys) if rank == 1 else builder.constant(0), mask)


def _widened_mask(builder: Builder, shapes: Shapes, node: ir.Node) -> ir.Value:
    """The packed operator ignores a mask of one column, which the other would refuse."""
    mask = _mask(node)
    is_ignored = builder.op("Equal", builder.dim((shapes.dims(mask) or ())[1]), builder.dim(1))
    mask = builder.op("Where", is_ignored, builder.constant(1, np.int32), mask)
    return builder.op("Expand", mask, builder.vector((shapes.dims(node.inputs[0]) or ())[:2]))


def _projected(builder: Builder, shapes: Shapes, node: ir.Node) -> Sequence[ir.Value]:
    projected = builder.op("MatMul", *node.inputs[:2])
    widths = (
        attribute(node, "qkv_hidden_sizes") or [(shapes.dims(node.inputs[1]) or ())[1] // 3] * 3
    )
    starts = [0, widths[0], widths[0] + widths[1]]
    return [
        builder.slice(projected, 2, s, s + width) for s, width in zip(starts, widths, strict=True)
    ]
