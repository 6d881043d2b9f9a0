"""Operators that pad or resample along axes."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, as_float32, maximum, minimum, product, unknown
from onnx_memopt.ops.factors.records import Factor, Gap, Guard, Window, proven_dims, sliding
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute, integers, operand, stated_sizes
from onnx_memopt.ops.record import Table, Trait, WorkKind
from onnx_memopt.ops.remainders import remainder_range
from onnx_memopt.ops.shaping import dims_of, like_input

_SAME_RATE = Fraction(1)
_RESIZE_REACH = {"nearest": 1, "linear": 1, "cubic": 2}
_EXACT_HALVES = 2**23  # float32 holds i + 0.5 up to here
# The other grids depend on the whole length.
_SHIFTING_GRIDS = ("asymmetric", "half_pixel", "pytorch_half_pixel")


def _paddings(node: ir.Node, shapes: Shapes, rank: int) -> dict[int, tuple[Dim, Dim]]:
    """What Pad adds before and after each axis that it changes."""
    pads = stated_sizes(node, shapes, "pads", 1) or ()
    axes = integers(node, shapes, "axes", 3) or range(rank)
    pairs = {axis % rank: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    return {axis: pair for axis, pair in pairs.items() if pair[0] != 0 or pair[1] != 0}


def resize_request(
    node: ir.Node, shapes: Shapes, rank: int
) -> tuple[dict[int, float], dict[int, Dim]]:
    """The scales, or else the sizes, that Resize or Upsample asks for, by axis."""
    axes = [axis % rank for axis in attribute(node, "axes") or range(rank)]
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch" or (
        attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        raise NotKnownError("sizes")
    if operand(node, 3) is not None and shapes.concrete(operand(node, 3)) != (0,):
        return {}, dict(zip(axes, stated_sizes(node, shapes, "sizes", 3) or (), strict=True))
    scales = attribute(node, "scales")
    if scales is None:
        scales = shapes.constant(operand(node, 2 if len(node.inputs) > 2 else 1))
    if scales is None:
        raise NotKnownError("scales")
    return dict(zip(axes, map(float, scales), strict=True)), {}


def _pad_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    for axis, (before, after) in _paddings(node, shapes, len(dims)).items():
        dims[axis] += before + after
    return like_input(node, shapes, dims)


def _block_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    batch, channels, *spatial = dims_of(node, shapes)
    block = attribute(node, "blocksize")
    if node.op_type == "DepthToSpace":
        return like_input(
            node, shapes, (batch, channels // block**2, *(s * block for s in spatial))
        )
    return like_input(node, shapes, (batch, channels * block**2, *(s // block for s in spatial)))


def _resize_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    def scaled(length: Dim, scale: float) -> Dim:
        ratio = Fraction(scale)
        # A shift is exact once float32 holds the length, as it does the side of any picture.
        is_signal = scale != 1 and length == product(dims[2:])
        if ratio.numerator.bit_count() == 1 and not is_signal:
            return length * ratio.numerator // ratio.denominator
        return as_float32(as_float32(length) * ratio.numerator) // ratio.denominator

    dims = dims_of(node, shapes)
    try:
        scales, sizes = resize_request(node, shapes, len(dims))
    except NotKnownError:
        return like_input(node, shapes, [unknown() for _ in dims])
    resized = [sizes.get(i) or scaled(size, scales.get(i, 1.0)) for i, size in enumerate(dims)]
    return like_input(node, shapes, resized)


def _amounts(side: Dim) -> tuple[int, int]:
    """The least and the most padding that tiles allow for. With any other a loop makes one trip."""
    if side.value is not None:
        return side.value, side.value
    found, near = remainder_range(side), abs(side.hint or 0) + 1
    return found if found and found[0] <= (side.hint or 0) <= found[1] else (-near, near)


def _pad(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    windows: dict[int, Window | str] = {}
    guards: dict[int | None, tuple[Guard, ...]] = {}
    for axis, sides in _paddings(node, shapes, len(proven_dims(node, shapes))).items():
        if attribute(node, "mode") == "wrap":
            windows[axis] = "in wrap mode"
        elif any(side.is_loose or side.hint is None for side in sides):
            windows[axis] = "by a computed amount"
        else:
            ranges = [_amounts(side) for side in sides]
            before, after = (low if low == high else max(-low, high) for low, high in ranges)
            # Filling up with a constant reads no element, however short the tile is.
            is_filled = attribute(node, "mode", "constant") == "constant"
            read = (1 if is_filled and 0 <= low < high else max(-low, high) for low, high in ranges)
            windows[axis] = Window(_SAME_RATE, before, after, min_length=2 * sum(read) + 1)
            guards[axis] = tuple(
                (minimum(maximum(side, low), high), side)
                for side, (low, high) in zip(sides, ranges, strict=True)
                if side.value is None
            )
    return [
        dataclasses.replace(each, guards=each.guards + guards.get(each.outputs[0], ()))
        if isinstance(each, Factor)
        else each
        for each in sliding(node, shapes, windows)
    ]


def _is_power_of_two(ratio: Fraction) -> bool:
    return (ratio.numerator * ratio.denominator).bit_count() == 1


def _resize_window(node: ir.Node, ratio: Fraction) -> Window | str:
    grid = attribute(node, "coordinate_transformation_mode", "half_pixel")
    mode = attribute(node, "mode", "nearest")
    if grid not in _SHIFTING_GRIDS or attribute(node, "antialias"):
        return "with antialias" if grid in _SHIFTING_GRIDS else f"with {grid}"
    # Coordinates are float32. At any other ratio their fractions drift along the axis.
    if ratio <= 0 or not (
        _is_power_of_two(ratio) or (ratio.denominator == 1 and mode == "nearest")
    ):
        return f"by {float(ratio):.3g} in {mode} mode"
    rounding = attribute(node, "nearest_mode", "round_prefer_floor")
    is_repeat = rounding == "floor" if grid == "asymmetric" else rounding.startswith("round")
    if mode == "nearest" and is_repeat and ratio >= 1:
        return Window(ratio)
    reach = _RESIZE_REACH[mode]
    return Window(ratio, reach, reach, min_length=2 * ratio.denominator)


def _resize(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    dims = proven_dims(node, shapes)
    scales, sizes = resize_request(node, shapes, len(dims))
    ratios = {axis: Fraction(scale) for axis, scale in scales.items()}
    for axis, size in sizes.items():
        ratios[axis] = Fraction(size.hint or 0, dims[axis].hint or 1)
    # Along a spatial axis even a ratio of one reads the neighbours, and spreads their NaNs.
    first_blended = len(dims) if attribute(node, "mode", "nearest") == "nearest" else 2
    moved = [axis for axis, ratio in ratios.items() if ratio != 1 or axis >= first_blended]
    windows = {axis: _resize_window(node, ratios[axis]) for axis in moved}
    factors = sliding(node, shapes, windows)
    for index, factor in enumerate(factors):
        if isinstance(factor, Gap):
            continue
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


def _block(node: ir.Node, shapes: Shapes) -> list[Factor | Gap]:
    block = Fraction(attribute(node, "blocksize"))
    window = Window(block if node.op_type == "DepthToSpace" else 1 / block)
    return sliding(node, shapes, {1: None, 2: window, 3: window})


TABLE = Table()
TABLE.add("Pad", shape=_pad_shape, factors=_pad, work=WorkKind.COPY)
TABLE.add("Resize Upsample", shape=_resize_shape, work=WorkKind.RESIZE)
TABLE.add("Resize", Trait.CHEAP, factors=_resize)
TABLE.add("DepthToSpace SpaceToDepth", shape=_block_shape, factors=_block, work=WorkKind.SHUFFLE)
