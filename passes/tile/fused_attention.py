"""Fused attention in a form that can be cut by query rows.

A causal flag counts rows from the first, and an operator with its projections inside takes its
keys from the same rows as its queries. Both are spelled out here; a later round tiles the result.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused, replace_value
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.nodes import attribute, is_used, operand, operator_name
from onnx_memopt.passes.candidates import Candidate, HotSpot
from onnx_memopt.target.prices import PRICES

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_PACKED = "com.microsoft.Attention"
_TENSORS_AROUND_TILED_ATTENTION = 6
_SHARED_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value")


def spelled_out(spot: HotSpot) -> Iterator[Candidate]:
    node, shapes = spot.timeline.order[spot.step], spot.shapes
    if not _can_spell_out(node, shapes):
        return
    more_bytes = _TENSORS_AROUND_TILED_ATTENTION * (shapes.nbytes(node.outputs[0]) or 0)
    yield Candidate(
        f"{node.op_type} into a form with separate query rows",
        spot.step,
        spot.step,
        spot.timeline.carried_bytes[spot.step] + more_bytes,
        more_bytes / PRICES[spot.goal.device].bytes_per_second,
        functools.partial(spell_out, spot.model, shapes, node),
    )


def _can_spell_out(node: ir.Node, shapes: Shapes) -> bool:
    name = operator_name(node)
    given = {index for index, value in enumerate(node.inputs) if value is not None}
    if name == "Attention":
        is_wanted = attribute(node, "is_causal") and given == {0, 1, 2}
        is_wanted = is_wanted and not any("window" in key for key in node.attributes)
    elif name == _MULTI_HEAD:
        is_wanted = attribute(node, "unidirectional") and {0, 1, 2} <= given <= {0, 1, 2, 3, 4}
    elif name == _PACKED:
        mask = shapes.dims(operand(node, 3)) or ()
        is_wanted = given <= {0, 1, 2, 3, 5} and not attribute(node, "do_rotary")
        is_wanted = is_wanted and (
            3 not in given or len(mask) in (2, 3) or _is_lengths(node, shapes)
        )
        is_wanted = is_wanted and not (5 in given and attribute(node, "unidirectional"))
    else:
        return False
    is_known = all(shapes.dims(value) and shapes.nbytes(value) for value in node.inputs[:2])
    return bool(is_wanted and is_known and not any(map(is_used, node.outputs[1:])))


def _is_lengths(node: ir.Node, shapes: Shapes) -> bool:
    """Whether the mask has one length for each row, and not starts as well."""
    batch = (shapes.concrete(node.inputs[0]) or ())[:1]
    producer = value.producer() if (value := node.inputs[3]) is not None else None
    is_by_row = producer is not None and producer.op_type in (
        "EmbedLayerNormalization",
        "ReduceSum",
    )
    return is_by_row and shapes.concrete(value) == batch


def spell_out(model: ir.Model, shapes: Shapes, node: ir.Node) -> None:
    builder = Builder(model)
    attributes: dict[str, Any] = dict(node.attributes)
    inputs = [operand(node, index) for index in range(6)]
    rows, keys = (_tokens(shapes, node.inputs[index]) for index in (0, 1))
    if operator_name(node) == "Attention":
        del attributes["is_causal"]
        result = builder.op("Attention", *inputs[:3], _visible(builder, rows, keys), **attributes)
    else:
        if operator_name(node) == _PACKED:
            inputs, keys = [*_projected(builder, shapes, node), *inputs[2:4], inputs[5]], rows
        if attribute(node, "unidirectional"):
            dtype = (shapes.dtype(node.inputs[0]) or ir.DataType.FLOAT).numpy()
            fills = (builder.constant(number, dtype) for number in (0, np.finfo(dtype).min))
            bias = builder.op("Where", _visible(builder, rows, keys), *fills)
            inputs[5] = builder.unsqueeze(bias, [0, 1])
        while inputs[-1] is None:
            inputs.pop()
        kept = {key: attributes[key] for key in _SHARED_ATTRIBUTES if key in attributes}
        result = builder.op(_MULTI_HEAD, *inputs, **kept)
    assert node.graph is not None
    node.graph.insert_after(node, builder.nodes)
    shapes.record(result, shapes.fact(node.outputs[0]))
    replace_value(node.outputs[0], result)
    remove_unused([node])


def _tokens(shapes: Shapes, value: ir.Value | None) -> Dim:
    return (shapes.dims(value) or ())[-2]


def _visible(builder: Builder, rows: Dim, keys: Dim) -> ir.Value:
    ends = builder.unsqueeze(builder.range(1, rows + 1), [1])
    return builder.op("Less", builder.range(0, keys), ends)


def _projected(builder: Builder, shapes: Shapes, node: ir.Node) -> Sequence[ir.Value]:
    projected = builder.op("MatMul", *node.inputs[:2])
    widths = (
        attribute(node, "qkv_hidden_sizes") or [(shapes.dims(node.inputs[1]) or ())[1] // 3] * 3
    )
    starts = [0, widths[0], widths[0] + widths[1]]
    return [
        builder.slice(projected, 2, s, s + width) for s, width in zip(starts, widths, strict=True)
    ]
