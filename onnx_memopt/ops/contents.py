"""The contents of small tensors, which is how shape arithmetic is followed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.dims import END_OF_AXIS, Dim, as_float32, dim, unknown
from onnx_memopt.ops.facts import MAX_CONTENTS, Contents, Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, operand, required

Item: TypeAlias = Dim | float
_INTEGERS = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def array(items: Iterable[Item], shape: Sequence[int]) -> Contents:
    flat = np.empty(math.prod(shape), object)
    flat[:] = list(items)
    return flat.reshape(shape)


def tensor_fact(tensor: ir.TensorProtocol) -> Fact:
    shape = tensor.shape.numpy()
    if math.prod(shape) > MAX_CONTENTS or tensor.dtype not in (*_INTEGERS, *FLOATS):
        return Fact(tensor.dtype, tuple(map(dim, shape)))
    return _small_fact(tensor.dtype, shape, tensor.numpy().tobytes())


@functools.lru_cache(1024)
def _small_fact(dtype: ir.DataType, shape: tuple[int, ...], data: bytes) -> Fact:
    """The fact of a small constant. Cached, since exporters repeat a few thousands of times."""
    numbers = np.frombuffer(data, dtype.numpy()).tolist()
    items = map(dim, numbers) if dtype in _INTEGERS else numbers
    return Fact(dtype, tuple(map(dim, shape)), array(items, shape))


def loosened(contents: Contents | None) -> Contents | None:
    """The same integers as mere hints."""
    if contents is None or not all(isinstance(item, Dim) for item in contents.flat):
        return None
    return array((unknown(item.hint) for item in contents.flat), contents.shape)


def with_contents(
    node: ir.Node, rule: Callable[..., Any] | None, shapes: Shapes, facts: list[Fact]
) -> list[Fact]:
    """Add the contents of the node's outputs to their facts, where they follow."""
    first = facts[0]
    if rule is None or first.dims is None or first.dtype not in (*_INTEGERS, *FLOATS):
        return facts
    shape = [size.hint for size in first.dims if size.hint is not None]
    if len(shape) != len(first.dims) or math.prod(shape) > MAX_CONTENTS:
        return facts
    result = rule(node, shapes, shape)
    parts = result if isinstance(result, list) else [result]
    # Contents whose own shape can vary are those of the target size only.
    read = [shapes.fact(value) for value in node.inputs if node.op_type not in ("Shape", "Size")]
    is_fixed = all(size.value is not None for f in (*read, *facts) for size in f.dims or ())
    known = [each(functools.partial(_held, first.dtype), np.asarray(p, object)) for p in parts]
    return [
        Fact(fact.dtype, fact.dims, part if is_fixed else loosened(part), fact.guessed)
        for fact, part in zip(facts, known, strict=True)
    ]


def _held(dtype: ir.DataType, item: Item) -> Item:
    """What the type makes of a number. Float32 rounds, and integers wrap with a "to the end"."""
    if not isinstance(item, Dim):
        return item
    if any(abs(scale) >= END_OF_AXIS for scale in item.terms.values()):
        half = 1 << (dtype.bitwidth - 1)
        item = hinted(lambda n: n if dtype in FLOATS else (n + half) % (2 * half) - half, item)
    return as_float32(item) if dtype == ir.DataType.FLOAT else item


def contents_of(node: ir.Node, shapes: Shapes, index: int = 0) -> Contents:
    return required(shapes.fact(operand(node, index)).contents, "contents")


def as_size(item: Item) -> Dim:
    if isinstance(item, Dim):
        return item
    if not item.is_integer():
        raise NotKnownError("a fraction")
    return dim(int(item))


def numbers_of(sizes: Iterable[Item]) -> list[int]:
    return [required(as_size(size).value, "a constant") for size in sizes]


def hinted(function: Callable[..., int], *sizes: Dim) -> Dim:
    """A result that is exact for constants and otherwise only a hint."""
    if any(size.hint is None for size in sizes):
        return unknown()
    number = int(function(*(size.hint for size in sizes)))
    return dim(number) if all(size.value is not None for size in sizes) else unknown(number)


def each(function: Callable[..., Item], *operands: Contents) -> Contents:
    spread = np.broadcast_arrays(*operands) if len(operands) > 1 else operands
    items = [function(*items) for items in zip(*(part.flat for part in spread), strict=True)]
    return array(items, spread[0].shape)
