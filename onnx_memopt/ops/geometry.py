"""Where convolutions, pools, Pad, Slice and Resize read, axis by axis."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, Dim, dim
from onnx_memopt.ops.facts import Dims, Shapes
from onnx_memopt.ops.families import CONVOLUTIONS
from onnx_memopt.ops.nodes import NotKnownError, attribute, integers, operand, operator_name

END_OF_AXIS = 2**31 - 1
"""Exporters write "to the end" as the largest 32-bit or 64-bit integer."""


@dataclass(frozen=True)
class Kernel:
    """One spatial axis of a convolution or a pool."""

    span: int
    """From the first tap to the last, dilation included."""
    stride: int
    pad_before: int
    pad_after: int
    is_same: bool
    """The padding is chosen at run time, to keep the length."""
    output_padding: int


def filters_of(node: ir.Node) -> ir.Value | None:
    is_transposed = node.op_type == "ConvTranspose"
    index = 1 if is_transposed else CONVOLUTIONS.get(operator_name(node))
    return None if index is None else node.inputs[index]


def kernels(node: ir.Node, shapes: Shapes) -> list[Kernel]:
    taps = attribute(node, "kernel_shape")
    if taps is None:
        taps = [size.value for size in (shapes.dims(filters_of(node)) or ())[2:]]
    if not taps or None in taps:
        raise NotKnownError("kernel_shape")
    count = len(taps)
    mode = attribute(node, "auto_pad", "NOTSET") or "NOTSET"
    pads = (attribute(node, "pads") if mode == "NOTSET" else None) or [0] * 2 * count
    strides = attribute(node, "strides") or [1] * count
    dilations = attribute(node, "dilations") or [1] * count
    extra = attribute(node, "output_padding") or [0] * count
    return [
        Kernel(
            (taps[i] - 1) * dilations[i] + 1,
            strides[i],
            pads[i],
            pads[count + i],
            mode.startswith("SAME"),
            extra[i],
        )
        for i in range(count)
    ]


def _sizes(node: ir.Node, shapes: Shapes, name: str, index: int) -> Dims | None:
    value = operand(node, index)
    if value is None:
        found = attribute(node, name)
        return None if found is None else tuple(map(dim, found))
    if (elements := shapes.elements(value)) is None:
        raise NotKnownError(name)
    return elements


def paddings(node: ir.Node, shapes: Shapes, rank: int) -> dict[int, tuple[Dim, Dim]]:
    """What Pad adds before and after each axis that it changes."""
    pads = _sizes(node, shapes, "pads", 1) or ()
    axes = integers(node, shapes, "axes", 3) or range(rank)
    pairs = {axis % rank: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}
    return {axis: pair for axis, pair in pairs.items() if pair[0] != 0 or pair[1] != 0}


def slices(node: ir.Node, shapes: Shapes, rank: int) -> dict[int, tuple[Dim, Dim, Dim] | None]:
    """Start, end and step of each axis that Slice names; None where they depend on the data."""
    count = shapes.fact(operand(node, 1)).dims
    named = len(attribute(node, "starts", ())) if count is None else count[0].value
    axes = integers(node, shapes, "axes", 3)
    if axes is None and not named:
        raise NotKnownError("axes")
    axes = [axis % rank for axis in axes or range(named or 0)]
    try:
        starts, ends = _sizes(node, shapes, "starts", 1), _sizes(node, shapes, "ends", 2)
        steps = _sizes(node, shapes, "steps", 4) or (ONE,) * len(axes)
    except NotKnownError:
        return dict.fromkeys(axes)
    return dict(zip(axes, zip(starts or (), ends or (), steps, strict=True), strict=True))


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
        return {}, dict(zip(axes, _sizes(node, shapes, "sizes", 3) or (), strict=True))
    scales = attribute(node, "scales")
    if scales is None:
        scales = shapes.constant(operand(node, 2 if len(node.inputs) > 2 else 1))
    if scales is None:
        raise NotKnownError("scales")
    return dict(zip(axes, map(float, scales), strict=True)), {}
