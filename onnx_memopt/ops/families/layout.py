"""Operators that reshape, reorder, join or split."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.contents import contents_of, numbers_of
from onnx_memopt.ops.dims import ONE, ZERO, ceil_div, choice, dim, minimum, product, unknown
from onnx_memopt.ops.factors.records import (
    Factor,
    Window,
    labels,
    one_axis,
    output_rank,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Contents, Fact, Shapes
from onnx_memopt.ops.nodes import NoRuleError, NotKnownError, attribute, integers, operand
from onnx_memopt.ops.record import Table, Trait, WorkKind, in_place
from onnx_memopt.ops.shaping import dims_of, like_input, stated_dims


def squeezed_axes(node: ir.Node, shapes: Shapes, rank: int) -> list[int]:
    """The axes of the longer side of a Squeeze or Unsqueeze that the shorter lacks."""
    axes = integers(node, shapes, "axes", 1)
    if not axes:
        dims = shapes.fact(node.inputs[0]).dims
        if dims is None or any(size.value is None for size in dims) or axes is not None:
            raise NotKnownError("axes")
        return [axis for axis, size in enumerate(dims) if size == 1]
    longer_rank = rank + len(axes) if node.op_type == "Unsqueeze" else rank
    return sorted({axis % longer_rank for axis in axes})


def _reshape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    source = shapes.fact(node.inputs[0]).dims
    dims = list(stated_dims(node, shapes, 1))
    for axis, size in enumerate(dims):
        if size.has_signed_element:
            size = dims[axis] = unknown(size.hint)  # It may be -1 or 0, which state no length.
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


def _squeeze_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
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


def _transpose_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims, order = dims_of(node, shapes), attribute(node, "perm")
    return like_input(node, shapes, reversed(dims) if order is None else (dims[i] for i in order))


def _concat_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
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


def _split_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axis, count = attribute(node, "axis", 0) % len(dims), len(node.outputs)
    if operand(node, 1) is not None:
        lengths = stated_dims(node, shapes, 1)
    elif stated := attribute(node, "split"):
        lengths = tuple(map(dim, stated))
    elif attribute(node, "num_outputs"):
        each = ceil_div(dims[axis], count)
        lengths = (*[each] * (count - 1), dims[axis] - each * (count - 1))
    else:
        lengths = (dims[axis] // count,) * count
    dtype = shapes.dtype(node.inputs[0])
    return [Fact(dtype, (*dims[:axis], length, *dims[axis + 1 :])) for length in lengths]


def _split_contents(node: ir.Node, shapes: Shapes, _: list[int]) -> list[Contents]:
    source, axis = contents_of(node, shapes), attribute(node, "axis", 0)
    lengths = numbers_of((part.dims or ())[axis] for part in _split_shape(node, shapes))
    return np.split(source, np.cumsum(lengths[:-1], dtype=int), axis)


def _concat_contents(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    parts = [contents_of(node, shapes, index) for index in range(len(node.inputs))]
    return np.concatenate(parts, attribute(node, "axis"))


def _transpose(node: ir.Node, shapes: Shapes) -> list[Factor]:
    term = labels(output_rank(node, shapes))
    return parallel(node, shapes, [term], [list(attribute(node, "perm") or reversed(term))])


def _squeeze(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = len(proven_dims(node, shapes))
    axes = squeezed_axes(node, shapes, rank)
    if node.op_type == "Squeeze" and len(node.inputs) < 2 and not attribute(node, "axes"):
        raise NoRuleError("without axes")  # it would also drop the axis of a tile of one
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


TABLE = Table()
TABLE.add(
    "Flatten Reshape Squeeze Unsqueeze",
    Trait.VIEW | Trait.CHEAP | Trait.HALF_KERNEL,
    contents=lambda node, shapes, shape: contents_of(node, shapes).reshape(shape),
    pairs=in_place(0, kind="view"),
    work=WorkKind.VIEW,
)
TABLE.add("Flatten", Trait.REGROUPS, shape=_flatten, rank_inputs=())
TABLE.add("Reshape", Trait.REGROUPS, shape=_reshape, rank_inputs=(1,))
TABLE.add("Squeeze", shape=_squeeze_shape, factors=_squeeze)
TABLE.add("Unsqueeze", shape=_unsqueeze, factors=_squeeze)
TABLE.add("Reshape Squeeze Transpose Unsqueeze", Trait.PASSES_QUANTISATION)
TABLE.add("Concat Split Transpose", Trait.HALF_KERNEL, work=WorkKind.COPY)
TABLE.add("Concat", Trait.CHEAP, shape=_concat_shape, contents=_concat_contents, factors=_concat)
TABLE.add("Split", shape=_split_shape, contents=_split_contents, factors=_split)
TABLE.add(
    "Transpose",
    Trait.CHEAP,
    shape=_transpose_shape,
    contents=lambda node, shapes, _: contents_of(node, shapes).transpose(attribute(node, "perm")),
    factors=_transpose,
)
