"""Fused attention in a form that can be cut by query rows.

A causal flag counts rows from the first, and an operator with its projections or a cache inside
takes keys from the same rows as its queries. All are spelled out here, for the search to tile.
Where that holds only at some sizes, an If keeps the original node for the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import is_requantised
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_value
from onnx_memopt.ops.dims import ZERO, Dim, maximum
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.families.attention import CACHE_INPUTS
from onnx_memopt.ops.nodes import attribute, is_used, operand, operator_name
from onnx_memopt.search.small import Small

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_PACKED = "com.microsoft.Attention"
_SHARED_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value")
_CAUSAL_FILL = np.finfo(np.float32).min
# The inputs that a node must have and may have, and the attributes that may be set.
_UNDERSTOOD = {
    "Attention": (
        {0, 1, 2},
        {*range(6)},
        {"is_causal", "q_num_heads", "kv_num_heads", "scale", "softcap", "softmax_precision"},
    ),
    _MULTI_HEAD: ({0, 1, 2}, {*range(8)}, {*_SHARED_ATTRIBUTES, "unidirectional"}),
    _PACKED: ({0, 1}, {0, 1, 2, 3, 5}, {*_SHARED_ATTRIBUTES, "unidirectional", "qkv_hidden_sizes"}),
}


def can_spell_out(node: ir.Node, shapes: Shapes, *, may_branch: bool = True) -> bool:
    """Whether the node cannot be cut by rows as it is, and `spell_out` keeps its meaning."""
    name = operator_name(node)
    if name not in _UNDERSTOOD or not (name == _PACKED or _is_causal(node) or _has_cache(node)):
        return False
    needed, allowed, attributes = _UNDERSTOOD[name]
    given = {index: value for index, value in enumerate(node.inputs) if value is not None}
    if (
        not needed <= given.keys() <= allowed
        or any(attribute(node, key) for key in node.attributes.keys() - attributes)
        or not is_used(node.outputs[0])
        or any(map(is_used, node.outputs[1 if name == _PACKED else 3 :]))
        or not all(shapes.dims(value) for value in given.values())
        or not all(shapes.nbytes(value) or value in _pasts(node) for value in given.values())
        or (_has_cache(node) and not _can_extend_outside(node, shapes))
        or len(shapes.dims(_mask(node)) or ()) > 3
        or _is_kept_original(node)
    ):
        return False
    guards = _guards(node, shapes)
    if shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT16:
        # The kernel fills in float32, and the CPU holds so what would cross the If's edge.
        is_plain = not _has_cache(node) and (node.domain or operand(node, 3) is None)
        return bool(is_plain) and not guards and not _fills_collide(node)
    if guards and (not may_branch or any(map(is_requantised, node.inputs))):
        return False
    return all(a.hint == b.hint for a, b in guards)


def spell_out(model: ir.Model, shapes: Shapes, node: ir.Node, small: Small | None = None) -> None:
    """`small` inputs keep the original node, which is faster for them."""
    outer, guards = Builder(model), _guards(node, shapes)
    used = [index for index, value in enumerate(node.outputs) if is_used(value)]
    if shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT16 or any(map(is_requantised, node.inputs)):
        small = None

    def spelled(builder: Builder) -> list[ir.Value]:
        cache = _extended(builder, shapes, node) if _has_cache(node) else []
        made = [_plain(builder, shapes, node, cache), *cache]
        return [made[index] for index in used]

    results: Sequence[ir.Value]
    if guards or small:
        # Without a parent, the branch keeps its arithmetic to itself.
        usual, other = Builder(model), outer.nested()
        kept = copy_node(other, node, node.inputs).outputs
        made, originals = spelled(usual), [kept[index] for index in used]
        for value in (*made, *originals):
            value.dtype = shapes.dtype(node.inputs[0]) or ir.DataType.FLOAT
        gap = maximum(0, *(a - b for a, b in guards), *(b - a for a, b in guards))
        if small:
            gap = maximum(gap, small.most_elements + 1 - small.elements(shapes))
        results = outer.ops(
            "If",
            [outer.op("Equal", outer.dim(gap), outer.dim(0))],
            len(used),
            then_branch=usual.graph([], made),
            else_branch=other.graph([], originals),
        )
    else:
        results = spelled(outer)
    assert node.graph is not None
    node.graph.insert_after(node, outer.nodes)
    for index, new in zip(used, results, strict=True):
        shapes.record(new, shapes.fact(node.outputs[index]))
        replace_value(node.outputs[index], new)
    remove_unused([node])


def _pasts(node: ir.Node) -> list[ir.Value]:
    return [past for i in CACHE_INPUTS[operator_name(node)] if (past := operand(node, i))]


def _has_cache(node: ir.Node) -> bool:
    return bool(_pasts(node)) or any(map(is_used, node.outputs[1:3]))


def _can_extend_outside(node: ir.Node, shapes: Shapes) -> bool:
    query, *new = (shapes.dims(value) or () for value in node.inputs[:3])
    # The kernel of MultiHeadAttention does not extend keys that come by head.
    ranks = {3} if node.domain else {len(query)}
    return len(_pasts(node)) != 1 and all(len(d) in ranks and d[-1].value for d in (query, *new))


def _by_head(builder: Builder, shapes: Shapes, node: ir.Node, index: int) -> ir.Value | None:
    """The queries, keys or values with their heads on an axis of their own, and their bias."""
    value, dims = node.inputs[index], shapes.dims(node.inputs[index]) or ()
    if len(dims) == 4:
        return value
    heads = attribute(node, "num_heads" if node.domain else f"{'kv' if index else 'q'}_num_heads")
    split = builder.reshape(_biased(builder, shapes, node, index), [0, 0, heads, dims[2] // heads])
    return builder.op("Transpose", split, perm=[0, 2, 1, 3])


def _biased(builder: Builder, shapes: Shapes, node: ir.Node, index: int) -> ir.Value:
    value, bias = node.inputs[index], operand(node, 3) if node.domain else None
    assert value is not None
    if bias is None:
        return value
    widths = [(shapes.dims(each) or ())[-1] for each in node.inputs[: index + 1]]
    end = sum(widths, ZERO)
    return builder.op("Add", value, builder.slice(bias, 0, end - widths[-1], end))


def _extended(builder: Builder, shapes: Shapes, node: ir.Node) -> list[ir.Value]:
    """All the keys and all the values, as the node returns them."""
    pasts = _pasts(node)
    return [
        builder.op("Concat", *pasts[i : i + 1], _by_head(builder, shapes, node, 1 + i), axis=2)
        for i in range(2)
    ]


def _is_causal(node: ir.Node) -> bool:
    return bool(attribute(node, "is_causal") or attribute(node, "unidirectional"))


def _is_kept_original(node: ir.Node) -> bool:
    return node.graph is not None and len(node.graph) == 1 and "/memopt_" in (node.graph.name or "")


def _mask(node: ir.Node) -> ir.Value | None:
    """The mask of padding, which only the contributed operators have."""
    return operand(node, 3 if operator_name(node) == _PACKED else 4) if node.domain else None


def _fills_collide(node: ir.Node) -> bool:
    """The kernel writes its causal fill over that of padding, whereas a bias is added to it."""
    with np.errstate(over="ignore"):
        total = _CAUSAL_FILL + np.float32(attribute(node, "mask_filter_value", 0))
    return _is_causal(node) and bool(total != _CAUSAL_FILL)


def _tokens(node: ir.Node, shapes: Shapes) -> tuple[Dim, Dim]:
    """The numbers of queries and of new keys."""
    keys = node.inputs[0 if operator_name(node) == _PACKED else 1]
    return (shapes.dims(node.inputs[0]) or ())[-2], (shapes.dims(keys) or ())[-2]


def _past_tokens(node: ir.Node, shapes: Shapes) -> Dim:
    return next(((shapes.dims(past) or ())[-2] for past in _pasts(node)), ZERO)


def _guards(node: ir.Node, shapes: Shapes) -> list[Guard]:
    # With more keys than queries, the runtime's own kernels differ on what is causal.
    guards = [_tokens(node, shapes)] if node.domain else []
    if not node.domain and _is_causal(node) and (bias := shapes.dims(operand(node, 3))):
        guards.append((bias[-1], _past_tokens(node, shapes) + _tokens(node, shapes)[1]))
    if len(mask := shapes.dims(_mask(node)) or ()) == 1:  # a longer one also states starts
        guards.append((mask[0], (shapes.dims(node.inputs[0]) or ())[0]))
    return [(a, b) for a, b in guards if a != b]


def _plain_standard(
    builder: Builder, shapes: Shapes, node: ir.Node, cache: list[ir.Value]
) -> ir.Value:
    attributes: dict[str, Any] = {k: a for k, a in node.attributes.items() if k != "is_causal"}
    inputs, mask = node.inputs[:3], operand(node, 3)
    if _is_causal(node):
        visible, dtype = _visible(builder, shapes, node), shapes.dtype(mask)
        if dtype in (None, ir.DataType.BOOL):
            mask = visible if mask is None else builder.op("And", visible, mask)
        else:
            mask = builder.op("Where", visible, mask, builder.constant(-np.inf, dtype.numpy()))
    if cache:
        inputs = [_by_head(builder, shapes, node, 0), *cache]
        attributes = {key: each for key, each in attributes.items() if "heads" not in key}
    result = builder.op("Attention", *inputs, *filter(None, [mask]), **attributes)
    if not cache or len(shapes.dims(node.inputs[0]) or ()) == 4:
        return result
    width = (shapes.dims(node.inputs[2]) or ())[2] // attribute(node, "kv_num_heads")
    by_token = builder.op("Transpose", result, perm=[0, 2, 1, 3])
    return builder.reshape(by_token, [0, 0, width * attribute(node, "q_num_heads")])


def _plain(builder: Builder, shapes: Shapes, node: ir.Node, cache: list[ir.Value]) -> ir.Value:
    if not node.domain:
        return _plain_standard(builder, shapes, node, cache)
    attributes: dict[str, Any] = dict(node.attributes)
    inputs = [operand(node, index) for index in range(6)]
    keys = _past_tokens(node, shapes) + _tokens(node, shapes)[1]
    if cache:
        inputs[:4] = [_biased(builder, shapes, node, 0), *cache, None]
    mask, rank = _mask(node), len(shapes.dims(_mask(node)) or ())
    if operator_name(node) == _PACKED:
        if rank == 2:
            mask = _widened_mask(builder, shapes, node)
        inputs = [*_projected(builder, shapes, node), inputs[2], mask, inputs[5]]
    if _is_causal(node):
        visible = _visible(builder, shapes, node)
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


def _visible(builder: Builder, shapes: Shapes, node: ir.Node) -> ir.Value:
    (rows, keys), past = _tokens(node, shapes), _past_tokens(node, shapes)
    ends = builder.unsqueeze(builder.range(past + 1, past + rows + 1), [1])
    return builder.op("Less", builder.range(0, past + keys), ends)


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
