"""Fused attention in a form that can be cut by query rows.

A causal flag counts rows from the first, and an operator with its projections or a cache inside
takes keys from the same rows as its queries. All are spelled out here, for the search to tile.
Where that holds only at some sizes, an If keeps the original node for the others.

The runtime's own operators become standard ones if they are causal: before 1.20, their kernel takes
no bias that the heads share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import Edges, is_requantised
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node, replace_node
from onnx_memopt.graph.roles import NodeRole, has_role, set_role
from onnx_memopt.ops.dims import ZERO, Dim, dim, maximum
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.families.attention import CACHE_INPUTS
from onnx_memopt.ops.nodes import attribute, is_used, operand, operator_name
from onnx_memopt.search.small import Small

_Operands = list[ir.Value | None]

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT
_MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_PACKED = "com.microsoft.Attention"
_SHARED_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value")
_USUAL_PADDING_FILL = -10_000.0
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
        or has_role(node, NodeRole.FALLBACK)
    ):
        return False
    guards = _guards(node, shapes)
    if shapes.dtype(node.inputs[0]) == _HALF:
        # The kernel fills in float32, and the CPU holds so what would cross the If's edge.
        is_plain = not _has_cache(node) and (node.domain or operand(node, 3) is None)
        return bool(is_plain) and not guards
    if guards and (not may_branch or any(map(is_requantised, node.inputs))):
        return False
    return all(a.hint == b.hint for a, b in guards)


def spell_out(
    model: ir.Model, shapes: Shapes, node: ir.Node, small: Small | None = None, device: str = "cpu"
) -> None:
    """Restate the node with separate rows. `small` inputs keep the faster original."""
    outer, guards = Builder(model), _guards(node, shapes)
    used = [index for index, value in enumerate(node.outputs) if is_used(value)]
    dtype, edges = shapes.dtype(node.inputs[0]) or _SINGLE, Edges(outer, shapes, device)
    is_widened = bool(node.domain) and _is_causal(node) and (dtype, device) == (_HALF, "cpu")
    if dtype == _HALF or any(map(is_requantised, node.inputs)):
        small = None

    def spelled(builder: Builder) -> list[ir.Value]:
        inputs = _operands(builder, shapes, node, edges if is_widened else None)
        cache = _extended(builder, shapes, node, inputs) if _has_cache(node) else []
        if node.domain and _is_causal(node):
            result = _causal(builder, shapes, node, inputs, cache, _SINGLE if is_widened else dtype)
        else:
            form = _multi_head if node.domain else _standard
            result = form(builder, shapes, node, inputs, cache)
        if is_widened:
            old, narrow = node.outputs[0], builder.op("Cast", result, to=dtype)
            result = edges.handed(builder, old, narrow, *old.consumers())
        return [[result, *cache][index] for index in used]

    results: Sequence[ir.Value]
    if guards or small:
        # Without a parent, the branch keeps its arithmetic to itself.
        usual, other = Builder(model), outer.nested()
        kept = copy_node(other, node, node.inputs)
        set_role(kept, NodeRole.FALLBACK)
        made, originals = spelled(usual), [kept.outputs[index] for index in used]
        for value in (*made, *originals):
            value.dtype = dtype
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
    by_index = dict(zip(used, results, strict=True))
    replace_node(node, outer, *map(by_index.get, range(len(node.outputs))), shapes=shapes)


def _pasts(node: ir.Node) -> list[ir.Value]:
    return [past for i in CACHE_INPUTS[operator_name(node)] if (past := operand(node, i))]


def _has_cache(node: ir.Node) -> bool:
    return bool(_pasts(node)) or any(map(is_used, node.outputs[1:3]))


def _can_extend_outside(node: ir.Node, shapes: Shapes) -> bool:
    query, *new = (shapes.dims(value) or () for value in node.inputs[:3])
    # The kernel of MultiHeadAttention does not extend keys that come by head.
    ranks = {3} if node.domain else {len(query)}
    return len(_pasts(node)) != 1 and all(len(d) in ranks and d[-1].value for d in (query, *new))


def _operands(builder: Builder, shapes: Shapes, node: ir.Node, edges: Edges | None) -> _Operands:
    """The first six inputs, in float32 given `edges`. Packed ones become MultiHeadAttention's."""
    inputs = [operand(node, index) for index in range(6)]
    for index, value in enumerate(inputs):
        if edges and value and shapes.dtype(value) == _HALF:
            inputs[index] = builder.op("Cast", edges.widened(builder, value, value), to=_SINGLE)
    if operator_name(node) != _PACKED:
        return inputs
    projected, mask = builder.op("MatMul", *inputs[:2]), inputs[3]
    parts = [builder.slice(projected, 2, *_span(node, shapes, index)) for index in range(3)]
    if len(shapes.dims(mask) or ()) == 2:
        mask = _widened_mask(builder, shapes, node)
    return [*parts, inputs[2], mask, inputs[5]]


def _widths(node: ir.Node, shapes: Shapes) -> list[Dim]:
    """The channels of the queries, keys and values, over all heads."""
    if operator_name(node) == _PACKED:
        third = (shapes.dims(node.inputs[1]) or ())[1] // 3
        return [dim(width) for width in attribute(node, "qkv_hidden_sizes") or [third] * 3]
    every = (shapes.dims(value) or () for value in node.inputs[:3])
    return [dims[-1] * (dims[1] if len(dims) == 4 else 1) for dims in every]


def _span(node: ir.Node, shapes: Shapes, index: int) -> tuple[Dim, Dim]:
    """Where the queries, keys or values lie in a bias or a packed projection."""
    widths = _widths(node, shapes)
    return sum(widths[:index], ZERO), sum(widths[: index + 1], ZERO)


def _by_head(
    builder: Builder, shapes: Shapes, node: ir.Node, inputs: _Operands, index: int
) -> ir.Value | None:
    """The queries, keys or values with their heads on an axis of their own, and their bias."""
    if len(shapes.dims(operand(node, index)) or ()) == 4:
        return inputs[index]
    heads = attribute(node, "num_heads" if node.domain else f"{'kv' if index else 'q'}_num_heads")
    lengths = [0, 0, heads, _widths(node, shapes)[index] // heads]
    split = builder.reshape(_biased(builder, shapes, node, inputs, index), lengths)
    return builder.op("Transpose", split, perm=[0, 2, 1, 3])


def _by_token(builder: Builder, by_head: ir.Value, width: Dim) -> ir.Value:
    return builder.reshape(builder.op("Transpose", by_head, perm=[0, 2, 1, 3]), [0, 0, width])


def _biased(
    builder: Builder, shapes: Shapes, node: ir.Node, inputs: _Operands, index: int
) -> ir.Value:
    value, bias = inputs[index], inputs[3] if node.domain else None
    assert value is not None
    if bias is None:
        return value
    return builder.op("Add", value, builder.slice(bias, 0, *_span(node, shapes, index)))


def _extended(builder: Builder, shapes: Shapes, node: ir.Node, inputs: _Operands) -> list[ir.Value]:
    """All the keys and all the values, as the node returns them."""
    pasts, new = _pasts(node), (_by_head(builder, shapes, node, inputs, i) for i in (1, 2))
    return [builder.op("Concat", *pasts[i : i + 1], each, axis=2) for i, each in enumerate(new)]


def _is_causal(node: ir.Node) -> bool:
    return bool(attribute(node, "is_causal") or attribute(node, "unidirectional"))


def _mask(node: ir.Node) -> ir.Value | None:
    """The mask of padding, which only the contributed operators have."""
    return operand(node, 3 if operator_name(node) == _PACKED else 4) if node.domain else None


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


def _standard(
    builder: Builder, shapes: Shapes, node: ir.Node, inputs: _Operands, cache: list[ir.Value]
) -> ir.Value:
    attributes: dict[str, Any] = {k: a for k, a in node.attributes.items() if k != "is_causal"}
    mask = inputs[3]
    if _is_causal(node):
        visible, dtype = _visible(builder, shapes, node), shapes.dtype(mask)
        if dtype in (None, ir.DataType.BOOL):
            mask = visible if mask is None else builder.op("And", visible, mask)
        else:
            mask = builder.op("Where", visible, mask, builder.constant(-np.inf, dtype.numpy()))
    if cache:
        inputs = [_by_head(builder, shapes, node, inputs, 0), *cache]
        attributes = {key: each for key, each in attributes.items() if "heads" not in key}
    result = builder.op("Attention", *inputs[:3], *filter(None, [mask]), **attributes)
    if not cache or len(shapes.dims(node.inputs[0]) or ()) == 4:
        return result
    width = (shapes.dims(node.inputs[2]) or ())[2] // attribute(node, "kv_num_heads")
    return _by_token(builder, result, width * attribute(node, "q_num_heads"))


def _multi_head(
    builder: Builder, shapes: Shapes, node: ir.Node, inputs: _Operands, cache: list[ir.Value]
) -> ir.Value:
    if cache:
        inputs[:4] = [_biased(builder, shapes, node, inputs, 0), *cache, None]
    while inputs[-1] is None:
        inputs.pop()
    kept: dict[str, Any] = {k: a for k, a in node.attributes.items() if k in _SHARED_ATTRIBUTES}
    return builder.op(_MULTI_HEAD, *inputs, **kept)


def _causal(
    builder: Builder,
    shapes: Shapes,
    node: ir.Node,
    inputs: _Operands,
    cache: list[ir.Value],
    dtype: ir.DataType,
) -> ir.Value:
    """Causal attention in standard operators. As in the kernel, its fill overrides padding."""
    op, widths, (mask, bias) = builder.op, _widths(node, shapes), inputs[4:]
    queries = _by_head(builder, shapes, node, inputs, 0)
    keys, values = cache or (_by_head(builder, shapes, node, inputs, i) for i in (1, 2))
    fill, lowest = (builder.constant(number, dtype.numpy()) for number in (0, dtype.min))
    if mask is not None:
        rank = len(shapes.dims(_mask(node)) or ())
        count = _past_tokens(node, shapes) + _tokens(node, shapes)[1]
        padding = attribute(node, "mask_filter_value", _USUAL_PADDING_FILL)
        unpadded = builder.unsqueeze(_unpadded(builder, mask, rank, count), [1])
        fill = op("Where", unpadded, fill, builder.constant(max(padding, dtype.min), dtype.numpy()))
    fill = op("Where", _visible(builder, shapes, node), fill, lowest)
    scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
    width = widths[0] // attribute(node, "num_heads")
    if scale := attribute(node, "scale") or (width.value and width.value**-0.5):
        scores = op("Mul", scores, builder.constant(scale, dtype.numpy()))
    else:
        scores = op("Div", scores, op("Sqrt", op("Cast", builder.scalar(width), to=dtype)))
    scores = op("Add", scores, fill if bias is None else op("Add", bias, fill))
    return _by_token(builder, op("MatMul", op("Softmax", scores, axis=3), values), widths[2])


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
    """The mask at full width. A mask of one column is ignored, as by the packed operator."""
    mask = _mask(node)
    is_ignored = builder.op("Equal", builder.dim((shapes.dims(mask) or ())[1]), builder.dim(1))
    mask = builder.op("Where", is_ignored, builder.constant(1, np.int32), mask)
    return builder.op("Expand", mask, builder.vector((shapes.dims(node.inputs[0]) or ())[:2]))
