"""Factors of operators whose outputs read a neighbourhood: convolutions, pools, Pad and Resize."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from fractions import Fraction

import onnx_ir as ir

from onnx_memopt.ops import families
from onnx_memopt.ops.dims import Dim, minimum
from onnx_memopt.ops.factors.records import (
    Factor,
    Window,
    first_output,
    labels,
    one_axis,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.geometry import END_OF_AXIS, Kernel, kernels, paddings, resize_request, slices
from onnx_memopt.ops.nodes import attribute, is_used, operand

_SAME_RATE = Fraction(1)
_RESIZE_REACH = {"nearest": 1, "linear": 1, "cubic": 2}
_EXACT_HALVES = 2**23  # float32 holds i + 0.5 up to here
# The other grids depend on the whole length.
_SHIFTING_GRIDS = ("asymmetric", "half_pixel", "pytorch_half_pixel")


def _sliding(node: ir.Node, shapes: Shapes, windows: Mapping[int, Window | None]) -> list[Factor]:
    """Axes with a window slide, those with None are needed whole, and the rest are parallel."""
    dims = proven_dims(node, shapes)
    term = labels(len(dims), list(windows))
    return parallel(node, shapes, [term], [term]) + [
        Factor(one_axis(node, axis), first_output(node, axis), window=window)
        for axis, window in windows.items()
        if window is not None and (dims[axis].hint or 0) > 1
    ]


def _kernel_window(kernel: Kernel, is_ceil: bool) -> Window | None:
    before, after = kernel.pad_before, kernel.pad_after
    if kernel.is_same:
        before = after = kernel.span // 2
        if kernel.span < kernel.stride:  # the padding is then negative, and kernels disagree
            return None
    after += kernel.stride - 1 if is_ceil else 0
    return Window(Fraction(1, kernel.stride), before, after)


def _convolution(node: ir.Node, shapes: Shapes) -> list[Factor]:
    has_residual = node.op_type == "FusedConv" and operand(node, 3) is not None
    if has_residual or any(map(is_used, node.outputs[1:])):  # pool indices count from the start
        return []
    is_ceil = bool(attribute(node, "ceil_mode"))
    windows = [_kernel_window(kernel, is_ceil) for kernel in kernels(node, shapes)]
    return _sliding(node, shapes, {1: None, **dict(enumerate(windows, 2))})


def _conv_transpose(node: ir.Node, shapes: Shapes) -> list[Factor]:
    def window(kernel: Kernel) -> Window | None:
        if attribute(node, "output_shape"):
            return None
        overlap = kernel.span - kernel.stride
        before = Fraction(overlap - kernel.pad_before, kernel.stride)
        after = Fraction(overlap + kernel.output_padding - kernel.pad_after, kernel.stride)
        return Window(Fraction(kernel.stride), before, after)

    if len(attribute(node, "output_shape", ())) == len(proven_dims(node, shapes)):
        return []
    return _sliding(
        node, shapes, {1: None, **dict(enumerate(map(window, kernels(node, shapes)), 2))}
    )


def _pad(node: ir.Node, shapes: Shapes) -> list[Factor]:
    mode = attribute(node, "mode", "constant")

    def window(before: int | None, after: int | None) -> Window | None:
        if before is None or after is None or mode == "wrap":
            return None
        return Window(_SAME_RATE, before, after, min_length=2 * (abs(before) + abs(after)) + 1)

    pads = paddings(node, shapes, len(proven_dims(node, shapes)))
    return _sliding(node, shapes, {axis: window(a.value, b.value) for axis, (a, b) in pads.items()})


def _slice(node: ir.Node, shapes: Shapes) -> list[Factor]:
    windows: dict[int, Window | None] = {}
    entries: dict[int | None, tuple[int, int]] = {}
    named = slices(node, shapes, len(proven_dims(node, shapes)))
    for position, (axis, bounds) in enumerate(named.items()):
        windows[axis] = None
        if bounds is None or bounds[0].value is None or bounds[2].value is None:
            continue
        start, end, step = bounds[0].value, bounds[1], bounds[2].value
        is_open = end.value is not None and end.value >= END_OF_AXIS
        is_from_end = end.value is not None and end.value < 0
        if start == 0 and step == 1 and is_open:
            del windows[axis]
        elif start >= 0 and step > 0 and (is_open or is_from_end):
            windows[axis] = Window(Fraction(1, step), -start, 0 if is_open else end.value or 0)
        elif start >= 0 and step == 1 and _is_stated_length(node, shapes, end):
            windows[axis], entries[axis] = Window(_SAME_RATE, -start), (2, position)
    return [
        dataclasses.replace(factor, length_entry=entries.get(factor.outputs[0]))
        for factor in _sliding(node, shapes, windows)
    ]


def _is_stated_length(node: ir.Node, shapes: Shapes, end: Dim) -> bool:
    is_int64 = shapes.dtype(operand(node, 2)) == ir.DataType.INT64
    return is_int64 and not end.is_loose and shapes.is_nonnegative(end)


def _is_power_of_two(ratio: Fraction) -> bool:
    return (ratio.numerator * ratio.denominator).bit_count() == 1


def _resize_window(node: ir.Node, ratio: Fraction) -> Window | None:
    grid = attribute(node, "coordinate_transformation_mode", "half_pixel")
    mode = attribute(node, "mode", "nearest")
    if grid not in _SHIFTING_GRIDS or attribute(node, "antialias") or ratio <= 0:
        return None
    # Coordinates are float32. At any other ratio their fractions drift along the axis.
    if not _is_power_of_two(ratio) and (ratio.denominator != 1 or mode != "nearest"):
        return None
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    is_repeat = rounding == "floor" if grid == "asymmetric" else rounding.startswith("round")
    if mode == "nearest" and is_repeat and ratio >= 1:
        return Window(ratio)
    reach = _RESIZE_REACH[mode]
    return Window(ratio, reach, reach, min_length=2 * ratio.denominator + 2 * reach)


def _resize(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dims = proven_dims(node, shapes)
    scales, sizes = resize_request(node, shapes, len(dims))
    ratios = {axis: Fraction(scale) for axis, scale in scales.items()}
    for axis, size in sizes.items():
        ratios[axis] = Fraction(size.hint or 0, dims[axis].hint or 1)
    windows = {axis: _resize_window(node, ratio) for axis, ratio in ratios.items() if ratio != 1}
    factors = _sliding(node, shapes, windows)
    for index, factor in enumerate(factors):
        axis = factor.outputs[0] or 0
        ratio, guards, entry = ratios.get(axis, _SAME_RATE), [], None
        if ratio != 1:
            # A rounded quotient needs one more bit to pick the same neighbour.
            longest = _EXACT_HALVES // (1 if _is_power_of_two(ratio) else 2) // math.ceil(ratio)
            guards.append((minimum(dims[axis], longest), dims[axis]))
        if axis in sizes:
            guards.append((sizes[axis] * ratio.denominator, dims[axis] * ratio.numerator))
            entry = (3, list(sizes).index(axis))
        factors[index] = dataclasses.replace(factor, guards=tuple(guards), length_entry=entry)
    return factors


def _depth_and_space(node: ir.Node, shapes: Shapes) -> list[Factor]:
    block = Fraction(attribute(node, "blocksize"))
    window = Window(block if node.op_type == "DepthToSpace" else 1 / block)
    return _sliding(node, shapes, {1: None, 2: window, 3: window})


RULES: dict[str, Callable[[ir.Node, Shapes], list[Factor]]] = {
    **dict.fromkeys((*families.CONVOLUTIONS, *families.POOLS), _convolution),
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_and_space,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _depth_and_space,
}
