"""Fourier transforms, and the framing of a signal."""

from __future__ import annotations

import math
from fractions import Fraction

import onnx_ir as ir

from onnx_memopt.ops.dims import EXACT_FLOATS, Dim, as_float32, dim
from onnx_memopt.ops.factors.records import (
    Factor,
    Window,
    first_only,
    labels,
    one_axis,
    parallel,
    proven_dims,
    proven_elements,
)
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute, integers, operand
from onnx_memopt.ops.record import Table, WorkKind, contrib
from onnx_memopt.ops.shaping import dims_of, element_count, like_input

_FIRST_OPSET_OF_AXIS_INPUT = 20


def _bins(length: Dim, is_one_sided: int) -> Dim:
    return length // 2 + 1 if is_one_sided else length


def _dft_axis(node: ir.Node, shapes: Shapes) -> int:
    if shapes.opset < _FIRST_OPSET_OF_AXIS_INPUT:
        return int(attribute(node, "axis", 1))
    return -2 if operand(node, 2) is None else (integers(node, shapes, "axis", 2) or [-2])[0]


def _dft_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims, axis = list(dims_of(node, shapes)), _dft_axis(node, shapes)
    is_half, is_inverse = attribute(node, "onesided"), attribute(node, "inverse")
    is_real = is_half and is_inverse
    if operand(node, 1) is not None:
        length = proven_elements(node, shapes, 1)[0]
    else:
        length = 2 * (dims[axis] - 1) if is_real else dims[axis]
    dims[axis], dims[-1] = _bins(length, is_half and not is_real), dim(1 if is_real else 2)
    return like_input(node, shapes, dims)


def _butterflies(node: ir.Node, shapes: Shapes) -> float:
    axis = _dft_axis(node, shapes) if node.op_type == "DFT" else -2
    length = (shapes.concrete(node.outputs[0]) or (1, 1, 1))[axis]
    return element_count(shapes, node.outputs[0]) * math.log2(length + 1)


def _framing(node: ir.Node, shapes: Shapes) -> tuple[int, Dim, Dim]:
    """The axis that is cut into frames, their length and their step."""
    if node.op_type != "STFT":
        axis = attribute(node, "dim", -1) % len(dims_of(node, shapes))
        return axis, dim(attribute(node, "size")), dim(attribute(node, "step", 1))
    is_stated = operand(node, 3) is not None
    length = proven_elements(node, shapes, 3) if is_stated else dims_of(node, shapes, 2)
    return 1, length[0], proven_elements(node, shapes, 1)[0]


def _steps(node: ir.Node, span: Dim, step: Dim) -> Dim:
    """The whole steps in a span. STFT divides in float32, and so may miss a long signal's last."""
    if node.op_type != "STFT" or (step.value or 0).bit_count() == 1:
        return span // step
    return as_float32(as_float32(span) * EXACT_FLOATS // step) // EXACT_FLOATS


def _framed_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims, (axis, length, step) = list(dims_of(node, shapes)), _framing(node, shapes)
    if not step.value:
        raise NotKnownError("step")
    dims[axis] = _steps(node, dims[axis] - length, step) + 1
    if node.op_type != "STFT":
        return like_input(node, shapes, (*dims, length))
    bins = _bins(length, attribute(node, "onesided", 1))
    return like_input(node, shapes, (*dims[:2], bins, dim(2)))


def _framed(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dims, (axis, length, step) = proven_dims(node, shapes), _framing(node, shapes)
    if node.op_type == "STFT":
        term = labels(len(dims), range(1, len(dims)))
        factors = parallel(node, shapes, [term], [[0, None, None, None]])
    else:
        term = labels(len(dims), [axis])
        factors = parallel(node, shapes, [term], [[*term, None]])
    if step.value and length.value:
        window = Window(Fraction(1, step.value), min_length=length.value)
        span = dims[axis] - length
        guards = ((_steps(node, span, step), span // step),)
        factors.append(Factor(one_axis(node, axis), (axis,), guards, window))
    return factors


TABLE = Table()
TABLE.add("DFT STFT", work=WorkKind.TRANSCENDENTAL, flops=_butterflies)
TABLE.add(
    "DFT",
    shape=_dft_shape,
    factors=lambda node, shapes: first_only(node, shapes, [_dft_axis(node, shapes), -1]),
)
TABLE.add("STFT" + contrib("UnfoldTensor"), shape=_framed_shape, factors=_framed)
TABLE.add(contrib("UnfoldTensor"), work=WorkKind.SHUFFLE)
