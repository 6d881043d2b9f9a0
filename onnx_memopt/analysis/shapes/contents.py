"""The contents of small tensors, which is how shape arithmetic is followed."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, Dim, ceil_div, dim, maximum, minimum, product, unknown
from onnx_memopt.ops.facts import MAX_CONTENTS, Contents, Dims, Fact, Shapes
from onnx_memopt.ops.families import VIEWS
from onnx_memopt.ops.geometry import END_OF_AXIS, slices
from onnx_memopt.ops.nodes import NotKnownError, attribute, operand, reduced_axes

Item: TypeAlias = Dim | float
_TYPE = ir.DataType
_INTEGERS = (_TYPE.INT64, _TYPE.INT32, _TYPE.BOOL)
_FLOATS = (_TYPE.FLOAT, _TYPE.DOUBLE)


def array(items: Iterable[Item], shape: Sequence[int]) -> Contents:
    flat = np.empty(math.prod(shape), object)
    flat[:] = list(items)
    return flat.reshape(shape)


def ones(rank: int) -> Dims:
    return (ONE,) * rank


def tensor_fact(tensor: ir.TensorProtocol) -> Fact:
    shape = tensor.shape.numpy()
    if math.prod(shape) > MAX_CONTENTS or tensor.dtype not in (*_INTEGERS, *_FLOATS):
        return Fact(tensor.dtype, tuple(map(dim, shape)))
    return _small_fact(tensor.dtype, shape, tensor.numpy().tobytes())


@functools.lru_cache(1024)
def _small_fact(dtype: ir.DataType, shape: tuple[int, ...], data: bytes) -> Fact:
    """Exporters repeat the same few constants thousands of times."""
    numbers = np.frombuffer(data, dtype.numpy()).tolist()
    items = map(dim, numbers) if dtype in _INTEGERS else numbers
    return Fact(dtype, tuple(map(dim, shape)), array(items, shape))


def loosened(contents: Contents | None) -> Contents | None:
    """The same integers as mere hints."""
    if contents is None or not all(isinstance(item, Dim) for item in contents.flat):
        return None
    return array((unknown(item.hint) for item in contents.flat), contents.shape)


def with_contents(node: ir.Node, name: str, shapes: Shapes, facts: list[Fact]) -> list[Fact]:
    """Add the contents of the node's outputs to their facts, where they follow."""
    rule, first = _RULES.get(name), facts[0]
    if rule is None or first.dims is None or first.dtype not in (*_INTEGERS, *_FLOATS):
        return facts
    shape = [size.hint for size in first.dims if size.hint is not None]
    if len(shape) != len(first.dims) or math.prod(shape) > MAX_CONTENTS:
        return facts
    result = rule(node, shapes, shape)
    parts = result if isinstance(result, list) else [result]
    # Contents whose own shape can vary are those of the target size only.
    read = [shapes.fact(value) for value in node.inputs if name not in ("Shape", "Size")]
    is_fixed = all(size.value is not None for f in (*read, *facts) for size in f.dims or ())
    known = [_each(functools.partial(_held, first.dtype), np.asarray(p, object)) for p in parts]
    return [
        Fact(fact.dtype, fact.dims, part if is_fixed else loosened(part), fact.guessed)
        for fact, part in zip(facts, known, strict=True)
    ]


def _held(dtype: ir.DataType, item: Item) -> Item:
    """Integers wrap around, and a sum or product with an exporter's "to the end" may do so."""
    if not isinstance(item, Dim) or all(abs(s) < END_OF_AXIS for s in item.terms.values()):
        return item
    half = 1 << (dtype.bitwidth - 1)
    return _hinted(lambda n: n if dtype in _FLOATS else (n + half) % (2 * half) - half, item)


def _of(node: ir.Node, shapes: Shapes, index: int = 0) -> Contents:
    contents = shapes.fact(operand(node, index)).contents
    if contents is None:
        raise NotKnownError("contents")
    return contents


def _size(item: Item) -> Dim:
    if isinstance(item, Dim):
        return item
    if not item.is_integer():
        raise NotKnownError("a fraction")
    return dim(int(item))


def _numbers(sizes: Iterable[Item]) -> list[int]:
    numbers = [_size(size).value for size in sizes]
    if None in numbers:
        raise NotKnownError("a constant")
    return [number for number in numbers if number is not None]


def _hinted(function: Callable[..., int], *sizes: Dim) -> Dim:
    """A result that is exact for constants and otherwise only a hint."""
    if any(size.hint is None for size in sizes):
        return unknown()
    number = int(function(*(size.hint for size in sizes)))
    return dim(number) if all(size.value is not None for size in sizes) else unknown(number)


def _truncated(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    if (exact := a.divided_exactly(b)) is not None:
        return exact
    if not shapes.is_nonnegative(b):
        return _hinted(lambda x, y: math.trunc(x / y), a, b)
    return a // b if shapes.is_nonnegative(a) else maximum(a, 0) // b - maximum(-a, 0) // b


def _less(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    if shapes.is_nonnegative(a - b):
        return dim(0)
    is_less = shapes.is_nonnegative(b - a - 1) or (
        shapes.is_nonnegative(b) and (-a - 1).is_nonnegative
    )
    return ONE if is_less else _hinted(operator.lt, a, b)


def _equal(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    if a == b:
        return ONE
    is_apart = _less(shapes, a, b) == 1 or _less(shapes, b, a) == 1
    return dim(0) if is_apart else _hinted(operator.eq, a, b)


def _where(_: Shapes, condition: Dim, a: Dim, b: Dim) -> Dim:
    if condition.value is not None or a == b:
        return b if condition == 0 else a
    return _hinted(lambda c, x, y: x if c else y, condition, a, b)


def _modulo(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    return a % b if shapes.is_nonnegative(b) else _hinted(operator.mod, a, b)


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": lambda _, a: maximum(a, -a),
    "Add": lambda _, a, b: a + b,
    "And": lambda _, a, b: a * b,
    "Div": _truncated,
    "Equal": _equal,
    "Greater": lambda shapes, a, b: _less(shapes, b, a),
    "GreaterOrEqual": lambda shapes, a, b: 1 - _less(shapes, a, b),
    "Less": _less,
    "LessOrEqual": lambda shapes, a, b: 1 - _less(shapes, b, a),
    "Max": lambda _, *sizes: maximum(*sizes),
    "Min": lambda _, *sizes: minimum(*sizes),
    "Mod": _modulo,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Not": lambda _, a: 1 - a,
    "Or": lambda _, a, b: maximum(a, b),
    "Sub": lambda _, a, b: a - b,
    "Where": _where,
}


def _each(function: Callable[..., Item], *operands: Contents) -> Contents:
    spread = np.broadcast_arrays(*operands) if len(operands) > 1 else operands
    items = [function(*items) for items in zip(*(part.flat for part in spread), strict=True)]
    return array(items, spread[0].shape)


def _arithmetic(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    is_float = shapes.dtype(node.inputs[-1]) in _FLOATS
    if (is_float and node.op_type == "Div") or attribute(node, "fmod"):
        raise NotKnownError("a fraction")
    rule = _ARITHMETIC[node.op_type]
    operands = [_of(node, shapes, index) for index in range(len(node.inputs))]
    return _each(lambda *items: rule(shapes, *map(_size, items)), *operands)


def _rounded(node: ir.Node, shapes: Shapes, divide: Callable[[Dim, Dim], Dim]) -> Contents:
    """Old exporters divide lengths as floats, and round afterwards."""
    source = node.inputs[0].producer() if node.inputs[0] is not None else None
    is_quotient = source is not None and source.op_type == "Div"
    if source is None or not is_quotient or shapes.dtype(node.inputs[0]) not in _FLOATS:
        return _each(_size, _of(node, shapes))
    if min(_numbers(_of(source, shapes, 1).flat)) <= 0:
        raise NotKnownError("the divisor's sign")
    return _each(lambda a, b: divide(_size(a), _size(b)), *(_of(source, shapes, i) for i in (0, 1)))


def _cast(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    target = _TYPE(attribute(node, "to"))
    if (constant := shapes.constant(node.inputs[0])) is not None:
        with np.errstate(all="ignore"):
            converted = tensor_fact(ir.tensor(constant.astype(target.numpy()))).contents
        if converted is not None:
            return converted
    if target == _TYPE.BOOL:
        return _each(lambda item: 1 - _equal(shapes, _size(item), dim(0)), _of(node, shapes))
    if target in _FLOATS:
        return _of(node, shapes)
    return _rounded(node, shapes, functools.partial(_truncated, shapes))


def _shape(node: ir.Node, shapes: Shapes, shape: list[int]) -> Contents:
    dims = shapes.fact(node.inputs[0]).dims
    if dims is None:
        raise NotKnownError("shape")
    if node.op_type == "Size":
        return array([product(dims)], ())
    return array(dims[attribute(node, "start", 0) : attribute(node, "end")], shape)


def _gather(node: ir.Node, shapes: Shapes, _: list[int]) -> Any:
    indices = _of(node, shapes, 1)
    hints = np.array([item.hint for item in indices.flat], np.int64).reshape(indices.shape)
    taken = np.asarray(np.take(_of(node, shapes), hints, attribute(node, "axis", 0)), object)
    if all(item.value is not None for item in indices.flat):
        return taken
    return _each(lambda item: unknown(_size(item).hint), taken)


def _slice(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    source = _of(node, shapes)
    window = [slice(None)] * source.ndim
    for axis, bounds in slices(node, shapes, source.ndim).items():
        if bounds is None:
            raise NotKnownError("bounds")
        window[axis] = slice(*_numbers(bounds))
    return source[tuple(window)]


def _split(node: ir.Node, shapes: Shapes, shape: list[int]) -> list[Contents]:
    source, axis = _of(node, shapes), attribute(node, "axis", 0)
    if source.shape[axis] != len(node.outputs) or shape[axis] != 1 or len(node.inputs) > 1:
        raise NotKnownError("parts")
    return np.split(source, len(node.outputs), axis)


def _reduce(node: ir.Node, shapes: Shapes, shape: list[int]) -> Contents:
    source = _of(node, shapes)
    if math.prod(shape) != 1 or len(reduced_axes(node, shapes, source.ndim)) != source.ndim:
        raise NotKnownError("a partial reduction")
    sizes = [_size(item) for item in source.flat]
    kind = node.op_type.removeprefix("Reduce")
    if any(size.is_loose for size in sizes):
        fold: Any = {"Max": max, "Min": min, "Sum": sum, "Prod": math.prod}[kind]
        return array([_hinted(lambda *numbers: fold(numbers), *sizes)], shape)
    combine = _ARITHMETIC[{"Sum": "Add", "Prod": "Mul"}.get(kind, kind)]
    return array([functools.reduce(functools.partial(combine, shapes), sizes)], shape)


def _range(node: ir.Node, shapes: Shapes, shape: list[int]) -> Contents:
    start, step = (_size(_of(node, shapes, index).item()) for index in (0, 2))
    return array((start + step * index for index in range(shape[0])), shape)


def _filled(node: ir.Node, _: Shapes, shape: list[int]) -> Contents:
    tensor = attribute(node, "value")
    fill = None if tensor is None else tensor_fact(tensor).contents
    return array([0.0 if fill is None else fill.item()] * math.prod(shape), shape)


_RULES: dict[str, Callable[[ir.Node, Shapes, list[int]], Any]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(VIEWS, lambda node, shapes, shape: _of(node, shapes).reshape(shape)),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"), _reduce),
    "Cast": _cast,
    "Ceil": lambda node, shapes, _: _rounded(node, shapes, ceil_div),
    "Concat": lambda node, shapes, _: np.concatenate(
        [_of(node, shapes, index) for index in range(len(node.inputs))], attribute(node, "axis")
    ),
    "ConstantOfShape": _filled,
    "Expand": lambda node, shapes, shape: np.broadcast_to(_of(node, shapes), shape),
    "Floor": lambda node, shapes, _: _rounded(node, shapes, operator.floordiv),
    "Gather": _gather,
    "Range": _range,
    "Shape": _shape,
    "Size": _shape,
    "Slice": _slice,
    "Split": _split,
    "Transpose": lambda node, shapes, _: _of(node, shapes).transpose(attribute(node, "perm")),
}
