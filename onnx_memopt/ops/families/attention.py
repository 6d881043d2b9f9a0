"""Fused attention and embedding operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnx_memopt.ops.factors.records import Factor, Term, parallel, proven_dims
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import NoRuleError, attribute, operand, operator_name
from onnx_memopt.ops.record import KernelCall, Table, Trait, WorkKind, contrib, is_discrete
from onnx_memopt.ops.shaping import element_count, same_shape


def _leading(shapes: Shapes, value: ir.Value | None, *names: str | None) -> Term:
    """A term that labels the first axes."""
    rank = len(shapes.dims(value) or ())
    return [*names, *[None] * rank][:rank] if rank else names


def _by_batch(node: ir.Node, shapes: Shapes, inputs: tuple[int, ...]) -> list[Term]:
    return [
        _leading(shapes, value, "batch") if index in inputs else ()
        for index, value in enumerate(node.inputs)
    ]


def _has_any(node: ir.Node, first_index: int) -> bool:
    return any(value is not None for value in node.inputs[first_index:])


def _standard(node: ir.Node, shapes: Shapes) -> list[Factor]:
    query, key = proven_dims(node, shapes), proven_dims(node, shapes, 1)
    # Causal masks and windows count rows from the first, so only a plain call is cut by rows.
    is_plain = not _has_any(node, 4) and not attribute(node, "is_causal")
    is_plain = is_plain and not any("window" in name for name in node.attributes)
    rows = "rows" if is_plain else None
    # Attributes that count the heads would not fit a tile of them.
    is_free = not _has_any(node, 4) and not any("heads" in name for name in node.attributes)
    heads = "heads" if len(query) == 4 and query[1] == key[1] and is_free else None
    terms = _by_batch(node, shapes, (4, 5, 6))
    terms[0] = ("batch", heads, rows, None) if len(query) == 4 else ("batch", rows, None)
    terms[1] = terms[2] = _leading(shapes, node.inputs[1], "batch", heads)
    terms[3:4] = [("batch", heads, rows, None)]
    cache = ("batch", heads, None, None)
    return parallel(node, shapes, terms, [terms[0], cache, cache, ("batch", heads, rows, None)])


def _padding_mask(shapes: Shapes, mask: ir.Value | None, rows: str | None) -> Term:
    return (
        ("batch", rows, None)
        if len(shapes.dims(mask) or ()) == 3
        else _leading(shapes, mask, "batch")
    )


def _multi_head(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if _has_any(node, 8) or operand(node, 1) is None:
        raise NoRuleError("with packed operands or a shared cache")
    rows = None if attribute(node, "unidirectional") or _has_any(node, 6) else "rows"
    terms = _by_batch(node, shapes, (1, 2, 6, 7))
    terms[0] = ("batch", rows, None)
    terms += [()] * (6 - len(terms))
    terms[4:6] = [_padding_mask(shapes, operand(node, 4), rows), ("batch", None, rows, None)]
    cache = ("batch", None, None, None)
    return parallel(node, shapes, terms, [terms[0], cache, cache])


def _packed(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """Attention with its projections inside: its keys come from the same rows as its queries."""
    if operand(node, 4) is not None or _has_any(node, 6):
        raise NoRuleError("with a cache")
    return parallel(node, shapes, _by_batch(node, shapes, (0, 3, 5)), [("batch", None, None)])


def _grouped(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if _has_any(node, 9):
        raise NoRuleError("with positions or a bias")
    outputs = [_leading(shapes, value, "batch") for value in node.outputs[:3]]
    return parallel(node, shapes, _by_batch(node, shapes, (0, 1, 2, 3, 4, 5)), outputs)


def _embedding(node: ir.Node, shapes: Shapes) -> list[Factor]:
    outputs = [_leading(shapes, value, "batch") for value in node.outputs]
    return parallel(node, shapes, _by_batch(node, shapes, (0, 1, 7, 8)), outputs)


def _rotary(node: ir.Node, shapes: Shapes) -> list[Factor]:
    # Without position ids the standard operator's tables have a row for each token of the batch.
    by_token: tuple[int, ...]
    if node.domain:
        by_token = (1,) if len(proven_dims(node, shapes, 1)) == 2 else ()
    else:
        by_token = (3,) if operand(node, 3) is not None else (1, 2)
    rows = "rows" if by_token else None
    is_split = len(proven_dims(node, shapes)) == 4
    data: Term = ("batch", None, rows, None) if is_split else ("batch", rows, None)
    terms = [
        _leading(shapes, value, "batch", rows) if index in by_token else ()
        for index, value in enumerate(node.inputs)
    ]
    return parallel(node, shapes, [data, *terms[1:]], [data])


def _scores(call: KernelCall, heads: int, queries: int, keys: int) -> int:
    return math.prod(call.shape()[:1]) * heads * queries * keys * call.itemsize


def _length(shape: tuple[int, ...]) -> int:
    """The sequence length of (batch, length, width) or of (..., heads, length, width)."""
    return shape[-2] if len(shape) >= 3 else 0


def _standard_scratch(call: KernelCall) -> int:
    query = call.shape()
    heads = query[1] if len(query) == 4 else call.node.attributes.get_int("q_num_heads", 1)
    return _scores(call, heads, _length(query), _length(call.shape(1)) + _length(call.shape(4)))


def _planes(call: KernelCall, mask_index: int) -> int:
    """One of scores for each head, and one for a mask that differs from query to query."""
    has_mask = attribute(call.node, "unidirectional") or len(call.shape(mask_index)) == 3
    return call.node.attributes.get_int("num_heads", 1) + bool(has_mask)


def _cuda_planes(call: KernelCall, mask_index: int) -> int:
    """Only a mask of padding rules out the kernels without scores. They are then held twice."""
    return 2 * call.node.attributes.get_int("num_heads", 1) * bool(call.shape(mask_index))


def _packed_scratch(call: KernelCall, planes: Callable[[KernelCall, int], int] = _planes) -> int:
    """All the scores, and the projected queries, keys and values."""
    length = _length(call.shape())
    projected = math.prod(call.shape()[:2]) * math.prod(call.shape(1)[1:]) * call.itemsize
    return projected + _scores(call, planes(call, 3), length, length + _length(call.shape(4)))


def _transposed_operands(call: KernelCall) -> int:
    return sum(map(call.nbytes, range(3)))


def _multi_head_scratch(
    call: KernelCall, planes: Callable[[KernelCall, int], int] = _planes
) -> int:
    """With the scores, unless the flash kernel can run."""
    is_masked = any(shape is not None for shape in call.input_shapes[4:])
    if not (is_masked or attribute(call.node, "unidirectional") or any(call.output_shapes[1:])):
        return _transposed_operands(call)
    queries = math.prod(call.shape()[1:2])
    keys = (_length(call.shape(1)) or queries) + _length(call.shape(6))
    return _transposed_operands(call) + _scores(call, planes(call, 4), queries, keys)


def _flops(node: ir.Node, shapes: Shapes) -> float:
    keys = shapes.concrete(operand(node, 1)) or shapes.concrete(node.inputs[0]) or (1, 1)
    past = shapes.concrete(operand(node, CACHE_INPUTS[operator_name(node)][0])) or ()
    return (
        4.0
        * element_count(shapes, node.outputs[0])
        * (keys[2 if len(keys) == 4 else 1] + _length(past))
    )


def _packed_flops(node: ir.Node, shapes: Shapes) -> float:
    batch, length, *_ = shapes.concrete(node.inputs[0]) or (1, 1)
    weights, results = (element_count(shapes, v) for v in (node.inputs[1], node.outputs[0]))
    return 2.0 * batch * length * weights + 4.0 * results * length


CACHE_INPUTS = {
    "Attention": (4, 5),
    "com.microsoft.Attention": (4,),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
}
"""The outputs after the first extend these inputs, along their last axis but one."""
TABLE = Table()
TABLE.add(
    "Attention" + contrib("Attention GroupQueryAttention MultiHeadAttention"),
    Trait.COPIES_LENGTHS,
    work=WorkKind.PRODUCT,
    flops=_flops,
    matrices=(1, 2),
)
TABLE.add(
    "Attention",
    Trait.HALF_KERNEL,
    factors=_standard,
    scratch=_standard_scratch,
    cuda_scratch=_transposed_operands,
)
TABLE.add(
    contrib("Attention"),
    factors=_packed,
    flops=_packed_flops,
    scratch=_packed_scratch,
    cuda_scratch=partial(_packed_scratch, planes=_cuda_planes),
)
TABLE.add(
    contrib("MultiHeadAttention"),
    factors=_multi_head,
    scratch=_multi_head_scratch,
    cuda_scratch=partial(_multi_head_scratch, planes=_cuda_planes),
)
TABLE.add(
    contrib("GroupQueryAttention"),
    Trait.HALF_KERNEL,
    factors=_grouped,
    scratch=_transposed_operands,
    is_pure=lambda _: False,  # it may update its cache in place
)
TABLE.add(contrib("EmbedLayerNormalization"), Trait.COPIES_LENGTHS, factors=_embedding)
TABLE.add(
    "RotaryEmbedding" + contrib("RotaryEmbedding"),
    Trait.HALF_KERNEL,
    shape=same_shape,
    factors=_rotary,
)
TABLE.add(contrib("QAttention"))
TABLE.add(
    "Attention RotaryEmbedding"
    + contrib("Attention EmbedLayerNormalization GroupQueryAttention")
    + contrib("MultiHeadAttention RotaryEmbedding"),
    may_fail=is_discrete,  # tokens, positions and lengths
)
