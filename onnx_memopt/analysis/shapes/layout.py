"""Shape rules of operators that make, move or select elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_memopt.ops.dims import (
    ONE,
    ZERO,
    Dim,
    broadcast,
    ceil_div,
    choice,
    dim,
    maximum,
    minimum,
    product,
    unknown,
)
from onnx_memopt.ops.facts import MAX_CONTENTS, Dims, Fact, Shapes
from onnx_memopt.ops.geometry import END_OF_AXIS, paddings, slices
from onnx_memopt.ops.nodes import NotKnownError, attribute, operand, squeezed_axes


def dims_of(node: ir.Node, shapes: Shapes, index: int = 0) -> Dims:
    dims = shapes.fact(operand(node, index)).dims
    if dims is None:
        raise NotKnownError("shape")
    return dims


def like_input(node: ir.Node, shapes: Shapes, dims: Iterable[Dim]) -> list[Fact]:
    return [Fact(shapes.dtype(node.inputs[0]), tuple(dims))]


def broadcast_dims(*shapes: Dims) -> Dims:
    rank = max(map(len, shapes))
    return tuple(
        broadcast(*(dims[axis] for dims in shapes if len(dims) >= -axis))
        for axis in range(-rank, 0)
    )


def _target(node: ir.Node, shapes: Shapes, index: int) -> Dims:
    """The lengths in a shape input, as far as they are known."""
    (rank,) = dims_of(node, shapes, index)
    if rank.value is None or rank.value > MAX_CONTENTS:
        raise NotKnownError("rank")
    return shapes.elements(node.inputs[index]) or tuple(unknown() for _ in range(rank.value))


def _reshape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    source = shapes.fact(node.inputs[0]).dims
    dims = list(_target(node, shapes, 1))
    for axis, size in enumerate(dims):
        is_copy = size == 0 or (size.is_loose and size.hint == 0)
        if is_copy and not attribute(node, "allowzero"):
            copied = unknown() if source is None else source[axis]
            dims[axis] = unknown(copied.hint) if size.is_loose else copied
    for axis, size in enumerate(dims):
        if size.hint == -1:
            total = unknown() if source is None else product(source)
            rest = total // product(dims[:axis] + dims[axis + 1 :])
            dims[axis] = rest if size == -1 else unknown(rest.hint)
    return like_input(node, shapes, dims)


def _flatten(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims, axis = dims_of(node, shapes), attribute(node, "axis", 1)
    return like_input(node, shapes, (product(dims[:axis]), product(dims[axis:])))


def _squeeze(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    if operand(node, 1) is None and not attribute(node, "axes"):
        # Which axes go then depends on the size.
        kept = tuple(size for size in dims if size.hint != 1)
        is_guess = any(size.value is None for size in dims)
        return [Fact(shapes.dtype(node.inputs[0]), kept, guessed=is_guess)]
    axes = squeezed_axes(node, shapes, len(dims))
    return like_input(node, shapes, (size for axis, size in enumerate(dims) if axis not in axes))


def _unsqueeze(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    for axis in squeezed_axes(node, shapes, len(dims)):
        dims.insert(axis, ONE)
    return like_input(node, shapes, dims)


def _transpose(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims, order = dims_of(node, shapes), attribute(node, "perm")
    return like_input(node, shapes, reversed(dims) if order is None else (dims[i] for i in order))


def _concat(node: ir.Node, shapes: Shapes) -> list[Fact]:
    parts = [dims_of(node, shapes, index) for index in range(len(node.inputs))]
    axis = attribute(node, "axis") % len(parts[0])
    # The runtime takes the other lengths from the first part that is not empty, if there is one.
    dims = list(parts[0])
    if not parts[0][axis].value:
        for part in reversed(parts):
            dims = [choice(minimum(*part), *pair) for pair in zip(part, dims, strict=True)]
    for index, sizes in enumerate(zip(*parts, strict=True)):
        if dims[index].hint is None:
            dims[index] = unknown(next((s.hint for s in sizes if s.hint is not None), None))
    dims[axis] = sum((part[axis] for part in parts), ZERO)
    return like_input(node, shapes, dims)


def _split(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axis, count = attribute(node, "axis", 0) % len(dims), len(node.outputs)
    if operand(node, 1) is not None:
        lengths = _target(node, shapes, 1)
    elif stated := attribute(node, "split"):
        lengths = tuple(map(dim, stated))
    elif attribute(node, "num_outputs"):
        each = ceil_div(dims[axis], count)
        lengths = (*[each] * (count - 1), dims[axis] - each * (count - 1))
    else:
        lengths = (dims[axis] // count,) * count
    dtype = shapes.dtype(node.inputs[0])
    return [Fact(dtype, (*dims[:axis], length, *dims[axis + 1 :])) for length in lengths]


def _clamped(shapes: Shapes, bound: Dim, length: Dim) -> Dim | None:
    """Where a forward slice's bound falls, if its sign is known."""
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
    return None


def _steps(span: Dim, step: int) -> Dim:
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
        if first is not None and last is not None:
            span = last - first
            is_ordered = first == 0 or shapes.is_nonnegative(span)
            return _steps(span if is_ordered else maximum(span, 0), step.value)
    is_from_last = start == -1 or (start.value or 0) >= END_OF_AXIS
    if step == -1 and is_from_last and end.value is not None and end.value <= -END_OF_AXIS:
        return length
    if length.hint is None or any(size.hint is None for size in bounds):
        return unknown()
    count = len(range(length.hint)[start.hint : end.hint : step.hint])
    is_exact = all(size.value is not None for size in (length, *bounds)) and count > 0
    return dim(count) if is_exact else unknown(count)


def _slice(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    for axis, bounds in slices(node, shapes, len(dims)).items():
        dims[axis] = _sliced(shapes, dims[axis], bounds)
    return like_input(node, shapes, dims)


def _pad(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    for axis, (before, after) in paddings(node, shapes, len(dims)).items():
        dims[axis] += before + after
    return like_input(node, shapes, dims)


def _gather(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axis = attribute(node, "axis", 0) % len(dims)
    return like_input(node, shapes, (*dims[:axis], *dims_of(node, shapes, 1), *dims[axis + 1 :]))


def _gather_nd(node: ir.Node, shapes: Shapes) -> list[Fact]:
    *outer, depth = dims_of(node, shapes, 1)
    inner = dims_of(node, shapes)[attribute(node, "batch_dims", 0) + depth.value :]
    return like_input(node, shapes, (*outer, *inner))


def _expand(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return like_input(node, shapes, broadcast_dims(dims_of(node, shapes), _target(node, shapes, 1)))


def _tile(node: ir.Node, shapes: Shapes) -> list[Fact]:
    pairs = zip(dims_of(node, shapes), _target(node, shapes, 1), strict=True)
    return like_input(node, shapes, (size * repeats for size, repeats in pairs))


def _constant_of_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    fill = attribute(node, "value")
    return [Fact(ir.DataType.FLOAT if fill is None else fill.dtype, _target(node, shapes, 0))]


def _range(node: ir.Node, shapes: Shapes) -> list[Fact]:
    def scalar(value: ir.Value | None) -> Dim:
        contents = shapes.fact(value).contents
        item = unknown() if contents is None else contents.item()
        return item if isinstance(item, Dim) else dim(int(item)) if item.is_integer() else unknown()

    start, limit, step = map(scalar, node.inputs)
    if not step.value:
        return like_input(node, shapes, [unknown()])
    span = limit - start if step.value > 0 else start - limit
    span = span if shapes.is_nonnegative(span) else maximum(span, 0)
    return like_input(node, shapes, [_steps(span, abs(step.value))])


def _shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = shapes.fact(node.inputs[0]).dims
    if dims is None:
        return [Fact(ir.DataType.INT64, (unknown(),))]
    count = len(dims[attribute(node, "start", 0) : attribute(node, "end")])
    return [Fact(ir.DataType.INT64, (dim(count),))]


def _depth_and_space(node: ir.Node, shapes: Shapes) -> list[Fact]:
    batch, channels, *spatial = dims_of(node, shapes)
    block = attribute(node, "blocksize")
    if node.op_type == "DepthToSpace":
        return like_input(
            node, shapes, (batch, channels // block**2, *(s * block for s in spatial))
        )
    return like_input(node, shapes, (batch, channels * block**2, *(s // block for s in spatial)))


RULES: dict[str, Callable[[ir.Node, Shapes], list[Fact]]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_and_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda node, shapes: like_input(node, shapes, dims_of(node, shapes, 1)),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda node, shapes: [Fact(ir.DataType.INT64, ())],
    "Slice": _slice,
    "SpaceToDepth": _depth_and_space,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
