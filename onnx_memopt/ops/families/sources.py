"""Operators that make tensors from sizes, constants or chance."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.contents import array, as_size, contents_of, hinted, tensor_fact
from onnx_memopt.ops.dims import ONE, Dim, dim, maximum, product, unknown
from onnx_memopt.ops.factors.records import (
    Factor,
    first_only,
    labels,
    output_rank,
    parallel,
    proven_dims,
    proven_elements,
)
from onnx_memopt.ops.facts import Contents, Fact, Shapes
from onnx_memopt.ops.families.slicing import steps
from onnx_memopt.ops.kinds import is_opaque_zero
from onnx_memopt.ops.nodes import NoRuleError, attribute, required
from onnx_memopt.ops.record import Table, Trait, WorkKind
from onnx_memopt.ops.shaping import broadcast_dims, dims_of, like_input, same_shape, stated_dims

_FIRST_OPSET_OF_BOOL_MASK = 10

_TRAINING_MODE_INPUT = 2


def _constant(node: ir.Node, _: Shapes) -> list[Fact]:
    ((name, found),) = node.attributes.items()
    if name == "value" and found.value is not None:
        return [tensor_fact(found.value)]
    dtype = {"int": np.int64, "float": np.float32}[name.removeprefix("value_").removesuffix("s")]
    return [tensor_fact(ir.tensor(np.array(required(found.value, "value"), dtype)))]


def _sequence_length(node: ir.Node, _: Shapes) -> list[Fact]:
    return [Fact(ir.DataType.INT64, (), array([dim(0) if is_opaque_zero(node) else unknown()], ()))]


def _dropout_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    is_bool = shapes.opset >= _FIRST_OPSET_OF_BOOL_MASK
    mask_type = ir.DataType.BOOL if is_bool else shapes.dtype(node.inputs[0])
    return [*same_shape(node, shapes), Fact(mask_type, dims_of(node, shapes))]


def _drawn_like(node: ir.Node, shapes: Shapes) -> list[Fact]:
    stated = ir.DataType(attribute(node, "dtype", 0))
    return [Fact(stated or shapes.dtype(node.inputs[0]), dims_of(node, shapes))]


def _expand(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return like_input(
        node, shapes, broadcast_dims(dims_of(node, shapes), stated_dims(node, shapes, 1))
    )


def _tile_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    pairs = zip(dims_of(node, shapes), stated_dims(node, shapes, 1), strict=True)
    return like_input(node, shapes, (size * repeats for size, repeats in pairs))


def _constant_of_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    fill = attribute(node, "value")
    return [Fact(ir.DataType.FLOAT if fill is None else fill.dtype, stated_dims(node, shapes, 0))]


def _range(node: ir.Node, shapes: Shapes) -> list[Fact]:
    def scalar(value: ir.Value | None) -> Dim:
        contents = shapes.fact(value).contents
        item = unknown() if contents is None else contents.item()
        return item if isinstance(item, Dim) else dim(int(item)) if item.is_integer() else unknown()

    start, limit, step = map(scalar, node.inputs)
    if not step.value:
        return like_input(node, shapes, [unknown()])
    span = limit - start if step.value > 0 else start - limit
    if shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT and start != 0:
        span = hinted(int, span)  # the kernel may round the difference
    span = span if shapes.is_nonnegative(span) else maximum(span, 0)
    return like_input(node, shapes, [steps(span, abs(step.value))])


def _shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = shapes.fact(node.inputs[0]).dims
    if dims is None:
        return [Fact(ir.DataType.INT64, (unknown(),))]
    count = len(dims[attribute(node, "start", 0) : attribute(node, "end")])
    return [Fact(ir.DataType.INT64, (dim(count),))]


def _shape_contents(node: ir.Node, shapes: Shapes, shape: list[int]) -> Contents:
    dims = dims_of(node, shapes)
    if node.op_type == "Size":
        return array([product(dims)], ())
    return array(dims[attribute(node, "start", 0) : attribute(node, "end")], shape)


def _range_contents(node: ir.Node, shapes: Shapes, shape: list[int]) -> Contents:
    start, step = (as_size(contents_of(node, shapes, index).item()) for index in (0, 2))
    return array((start + step * index for index in range(shape[0])), shape)


def _filled(node: ir.Node, _: Shapes, shape: list[int]) -> Contents:
    tensor = attribute(node, "value")
    fill = None if tensor is None else tensor_fact(tensor).contents
    return array([0.0 if fill is None else fill.item()] * math.prod(shape), shape)


def _to_shape(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """Expand and ConstantOfShape, whose last input states lengths."""
    index = len(node.inputs) - 1
    target, term = proven_elements(node, shapes, index), labels(output_rank(node, shapes))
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
    """Along an axis of one element it is an Expand, whose count of repeats is the length."""
    repeats = proven_elements(node, shapes, 1)
    term = labels(len(repeats), [axis for axis, count in enumerate(repeats) if count != 1])
    expanded = [
        Factor((None, None), (axis,), ((size, ONE),), length_entry=(1, axis))
        for axis, size in enumerate(proven_dims(node, shapes))
        if size.hint == 1 and (repeats[axis].hint or 0) > 1
    ]
    return parallel(node, shapes, [term], [term]) + expanded


def _may_be_training(dropout: ir.Node) -> bool:
    mode = next(iter(dropout.inputs[_TRAINING_MODE_INPUT:]), None)
    if mode is None:
        return False
    if mode.is_graph_input():  # An initializer that is also an input is only a default.
        return True
    tensor = ir.convenience.get_const_tensor(mode)
    return tensor is None or bool(tensor.numpy().any())


def _dropout(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if _may_be_training(node):
        raise NoRuleError("in training mode")
    return first_only(node, shapes, [])


TABLE = Table()
TABLE.add("If Loop Scan", Trait.HALF_KERNEL)
TABLE.add("Constant", shape=_constant)
TABLE.add("SequenceEmpty", shape=lambda node, shapes: [])
TABLE.add("SequenceLength", shape=_sequence_length)
TABLE.add("Shape Size", contents=_shape_contents, work=WorkKind.VIEW)
TABLE.add("Shape", Trait.HALF_KERNEL, shape=_shape)
TABLE.add("Size", shape=lambda node, shapes: [Fact(ir.DataType.INT64, ())])
TABLE.add("Range", shape=_range, contents=_range_contents)
TABLE.add("ConstantOfShape Expand Tile", Trait.CHEAP, factors=_to_shape, work=WorkKind.COPY)
TABLE.add("ConstantOfShape", shape=_constant_of_shape, contents=_filled)
TABLE.add(
    "Expand",
    Trait.HALF_KERNEL | Trait.DROPPED_IF_IDLE,
    shape=_expand,
    contents=lambda node, shapes, shape: np.broadcast_to(contents_of(node, shapes), shape),
)
TABLE.add("Tile", shape=_tile_shape, factors=_tile)

_DRAWN_LIKE = "Bernoulli RandomNormalLike RandomUniformLike"
TABLE.add(
    f"{_DRAWN_LIKE} Multinomial RandomNormal RandomUniform", Trait.RANDOM, is_pure=lambda _: False
)
TABLE.add(_DRAWN_LIKE, shape=_drawn_like)
TABLE.add(
    "Dropout",
    Trait.RANDOM | Trait.DROPPED_IF_IDLE,
    shape=_dropout_shape,
    factors=_dropout,
    is_pure=lambda node: not _may_be_training(node),
)
