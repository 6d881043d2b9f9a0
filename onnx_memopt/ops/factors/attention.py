"""Factors of fused attention and embedding operators."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_memopt.ops.factors.records import Factor, Term, parallel, proven_dims
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute, operand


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
        return []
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
        return []
    return parallel(node, shapes, _by_batch(node, shapes, (0, 3, 5)), [("batch", None, None)])


def _grouped(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if _has_any(node, 9):
        return []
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


RULES: dict[str, Callable[[ir.Node, Shapes], list[Factor]]] = {
    "Attention": _standard,
    "RotaryEmbedding": _rotary,
    "com.microsoft.Attention": _packed,
    "com.microsoft.EmbedLayerNormalization": _embedding,
    "com.microsoft.GroupQueryAttention": _grouped,
    "com.microsoft.MultiHeadAttention": _multi_head,
    "com.microsoft.RotaryEmbedding": _rotary,
}
