"""Slice, with the many ways in which exporters spell "to the end"."""

from __future__ import annotations

import dataclasses
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.ops.contents import contents_of, numbers_of
from onnx_memopt.ops.dims import (
    END_OF_AXIS,
    ONE,
    ZERO,
    Dim,
    ceil_div,
    dim,
    maximum,
    minimum,
    unknown,
)
from onnx_memopt.ops.factors.records import Factor, Gap, Guard, Window, proven_dims, sliding
from onnx_memopt.ops.facts import Contents, Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute, integers, operand, stated_sizes
from onnx_memopt.ops.record import Table, Trait, WorkKind
from onnx_memopt.ops.shaping import dims_of, like_input

_ENDS_INPUT = 2


def slices(node: ir.Node, shapes: Shapes, rank: int) -> dict[int, tuple[Dim, Dim, Dim] | None]:
    """Start, end and step of each axis that Slice names; None where they depend on the data."""
    count = shapes.fact(operand(node, 1)).dims
    named = len(attribute(node, "starts", ())) if count is None else count[0].value
    axes = integers(node, shapes, "axes", 3)
    if axes is None and not named:
        raise NotKnownError("axes")
    axes = [axis % rank for axis in axes or range(named or 0)]
    try:
        starts = stated_sizes(node, shapes, "starts", 1)
        ends = stated_sizes(node, shapes, "ends", 2)
        strides = stated_sizes(node, shapes, "steps", 4) or (ONE,) * len(axes)
    except NotKnownError:
        return dict.fromkeys(axes)
    return dict(zip(axes, zip(starts or (), ends or (), strides, strict=True), strict=True))


def _clamped(shapes: Shapes, bound: Dim, length: Dim) -> Dim:
    """Where a forward slice's bound falls."""
    if bound.value is not None and abs(bound.value) >= END_OF_AXIS:
        return length if bound.value > 0 else ZERO
    if shapes.is_nonnegative(bound):
        return (
            bound if shapes.is_nonnegative(length - bound) or bound == 0 else minimum(bound, length)
        )
    if (-bound - 1).is_nonnegative:
        return (
            bound + length if shapes.is_nonnegative(bound + length) else maximum(bound + length, 0)
        )
    within = minimum(maximum(bound, -length), length)
    return maximum(within + length * minimum(maximum(-within, 0), 1), 0)


def steps(span: Dim, step: int) -> Dim:
    """A huge step is not added to the span, which would overflow in the graph."""
    return (
        ceil_div(span, step)
        if step < END_OF_AXIS
        else minimum(span, 1) + maximum(span - 1, 0) // step
    )


def _sliced(shapes: Shapes, length: Dim, bounds: tuple[Dim, Dim, Dim] | None) -> Dim:
    if bounds is None:
        return unknown()
    start, end, step = bounds
    if step.value is not None and step.value > 0:
        first, last = _clamped(shapes, start, length), _clamped(shapes, end, length)
        span = last - first
        is_ordered = first == 0 or shapes.is_nonnegative(span)
        return steps(span if is_ordered else maximum(span, 0), step.value)
    is_from_last = start == -1 or (start.value or 0) >= END_OF_AXIS
    if step == -1 and is_from_last and end.value is not None and end.value <= -END_OF_AXIS:
        return length
    if length.hint is None or any(size.hint is None for size in bounds):
        return unknown()
    count = len(range(length.hint)[start.hint : end.hint : step.hint])
    is_exact = all(size.value is not None for size in (length, *bounds)) and count > 0
    return dim(count) if is_exact else unknown(count)


def _slice_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    for axis, bounds in slices(node, shapes, len(dims)).items():
        dims[axis] = _sliced(shapes, dims[axis], bounds)
    return like_input(node, shapes, dims)


def _slice_contents(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    source = contents_of(node, shapes)
    window = [slice(None)] * source.ndim
    for axis, bounds in slices(node, shapes, source.ndim).items():
        if bounds is None:
            raise NotKnownError("bounds")
        window[axis] = slice(*numbers_of(bounds))
    return source[tuple(window)]


class _Crop(NamedTuple):
    """How tiles take part in the slice of one axis."""

    window: Window | None
    """None where the axis stays as it is."""
    guards: tuple[Guard, ...] = ()
    restates_end: bool = False


def _crop(
    shapes: Shapes, length: Dim, bounds: tuple[Dim, Dim, Dim], can_restate: bool
) -> _Crop | None:
    start, end, step = bounds[0].value, bounds[1], bounds[2].value
    if start is None or step is None or start < 0 or step <= 0 or end.is_loose:
        return None
    if end.value is not None and end.value < 0:
        return _Crop(Window(Fraction(1, step), -start, end.value))
    # An end at or beyond that of the whole is beyond that of every tile.
    to_the_end = None if (start, step) == (0, 1) else Window(Fraction(1, step), -start)
    if (end.value or 0) >= END_OF_AXIS:
        return _Crop(to_the_end)
    if step == 1 and can_restate and shapes.is_nonnegative(end):
        window = to_the_end if end.is_at_least(length) else Window(Fraction(1), -start)
        return _Crop(window, restates_end=True)
    if end.hint is not None and length.hint is not None and end.hint >= length.hint:
        # The guard also tells those who would lengthen the axis that the end stays as it is.
        return _Crop(to_the_end, ((minimum(end, length, END_OF_AXIS), length),))
    return None


def _slice(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    dims = proven_dims(node, shapes)
    can_restate = shapes.dtype(operand(node, _ENDS_INPUT)) == ir.DataType.INT64
    crops = {
        axis: bounds and _crop(shapes, dims[axis], bounds, can_restate)
        for axis, bounds in slices(node, shapes, len(dims)).items()
    }
    windows = {axis: crop.window if crop else "with these bounds" for axis, crop in crops.items()}
    factors = sliding(node, shapes, {axis: each for axis, each in windows.items() if each})
    for index, factor in enumerate(factors):
        if isinstance(factor, Factor) and (crop := crops.get(axis := factor.outputs[0] or 0)):
            entry = (_ENDS_INPUT, list(crops).index(axis)) if crop.restates_end else None
            guards = factor.guards + crop.guards
            factors[index] = dataclasses.replace(factor, guards=guards, length_entry=entry)
    return factors


TABLE = Table()
TABLE.add(
    "Slice",
    Trait.CHEAP | Trait.READS_IN_PART | Trait.HALF_KERNEL | Trait.DROPPED_IF_IDLE,
    shape=_slice_shape,
    contents=_slice_contents,
    factors=_slice,
    work=WorkKind.COPY,
)
TABLE.add("Slice", Trait.PASSES_QUANTISATION)
