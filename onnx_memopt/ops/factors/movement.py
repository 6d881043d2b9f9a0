"""Factors of operators that make, move or select elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from fractions import Fraction

import onnx_ir as ir

from onnx_memopt.ops.factors.records import (
    Factor,
    Window,
    labels,
    one_axis,
    output_rank,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Dims, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute, squeezed_axes


def _elements(node: ir.Node, shapes: Shapes, index: int) -> Dims:
    elements = shapes.elements(node.inputs[index])
    if elements is None or any(size.is_loose for size in elements):
        raise NotKnownError("contents")
    return elements


def _transpose(node: ir.Node, shapes: Shapes) -> list[Factor]:
    term = labels(output_rank(node, shapes))
    return parallel(node, shapes, [term], [list(attribute(node, "perm") or reversed(term))])


def _squeeze(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = len(proven_dims(node, shapes))
    axes = squeezed_axes(node, shapes, rank)
    if node.op_type == "Squeeze" and len(node.inputs) < 2 and not attribute(node, "axes"):
        return []  # it would also drop the axis of a tile of one
    longer = labels(max(rank, output_rank(node, shapes)), axes)
    shorter = [label for label in longer if label is not None]
    terms = (longer, shorter) if node.op_type == "Squeeze" else (shorter, longer)
    return parallel(node, shapes, [terms[0]], [terms[1]])


def _concat(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = output_rank(node, shapes)
    axis = attribute(node, "axis") % rank
    term = labels(rank, [axis])
    factors = parallel(node, shapes, [term] * len(node.inputs), [term])
    # Along its axis, short constant parts around the longest one act as its padding.
    lengths = [proven_dims(node, shapes, index)[axis] for index in range(len(node.inputs))]
    longest = max(range(len(lengths)), key=lambda index: lengths[index].hint or 0)
    before, after = (
        [size.value for size in part] for part in (lengths[:longest], lengths[longest + 1 :])
    )
    if None not in before + after and (lengths[longest].hint or 0) > 1:
        window = Window(Fraction(1), sum(filter(None, before)), sum(filter(None, after)))
        factors.append(Factor(one_axis(node, axis, longest), (axis,), window=window))
    return factors


def _split(node: ir.Node, shapes: Shapes) -> list[Factor]:
    term = labels(output_rank(node, shapes), [attribute(node, "axis", 0)])
    return parallel(node, shapes, [term], [term] * len(node.outputs))


def _gather(node: ir.Node, shapes: Shapes) -> list[Factor]:
    data = labels(len(proven_dims(node, shapes)))
    axis = attribute(node, "axis", 0) % len(data)
    indices = [f"index {i}" for i in range(len(proven_dims(node, shapes, 1)))]
    result = [*data[:axis], *indices, *data[axis + 1 :]]
    return parallel(node, shapes, [data, indices], [result])


def _gather_elements(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = output_rank(node, shapes)
    data = labels(rank, [attribute(node, "axis", 0)])
    return parallel(node, shapes, [data, labels(rank)], [labels(rank)])


def _gather_nd(node: ir.Node, shapes: Shapes) -> list[Factor]:
    data_rank, outer = len(proven_dims(node, shapes)), labels(len(proven_dims(node, shapes, 1)) - 1)
    shared = outer[: attribute(node, "batch_dims", 0)]
    data = [*shared, *[None] * (data_rank - len(shared))]
    result = [*outer, *[None] * (output_rank(node, shapes) - len(outer))]
    return parallel(node, shapes, [data, [*outer, None]], [result])


def _to_shape(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """Expand and ConstantOfShape, whose last input states lengths."""
    index = len(node.inputs) - 1
    target, term = _elements(node, shapes, index), labels(output_rank(node, shapes))
    lengths = shapes.dims(node.outputs[0]) or ()
    factors = []
    for factor in parallel(node, shapes, [term] * index, [term]):
        axis = factor.outputs[0] or 0
        position = axis - len(term) + len(target)
        if position < 0 or target[position] == 1:
            factors.append(factor)
        elif target[position].hint == lengths[axis].hint:
            guards = (*factor.guards, (target[position], lengths[axis]))
            factors.append(
                dataclasses.replace(factor, guards=guards, length_entry=(index, position))
            )
    return factors


def _tile(node: ir.Node, shapes: Shapes) -> list[Factor]:
    repeats = _elements(node, shapes, 1)
    term = labels(len(repeats), [axis for axis, count in enumerate(repeats) if count != 1])
    return parallel(node, shapes, [term], [term])


def _trilu(node: ir.Node, shapes: Shapes) -> list[Factor]:
    term = labels(output_rank(node, shapes))
    shifts: dict[int | None, int] = {len(term) - 2: 1, len(term) - 1: -1}
    return [
        dataclasses.replace(factor, diagonal_shift=shifts.get(factor.outputs[0], 0))
        for factor in parallel(node, shapes, [term], [term])
    ]


RULES: dict[str, Callable[[ir.Node, Shapes], list[Factor]]] = {
    "Concat": _concat,
    "ConstantOfShape": _to_shape,
    "Expand": _to_shape,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _squeeze,
}
