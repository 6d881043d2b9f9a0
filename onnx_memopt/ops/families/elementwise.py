"""Operators whose output elements are functions of the input elements that broadcast to them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.arithmetic import ARITHMETIC, equal, truncated
from onnx_memopt.ops.contents import (
    FLOATS,
    array,
    as_size,
    contents_of,
    each,
    hinted,
    numbers_of,
    tensor_fact,
)
from onnx_memopt.ops.dims import EXACT_FLOATS, Dim, ceil_div, dim, element, nearly, unknown
from onnx_memopt.ops.factors.records import aligned, first_only
from onnx_memopt.ops.facts import Contents, Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute
from onnx_memopt.ops.record import (
    KernelCall,
    Scratch,
    Table,
    Trait,
    WorkKind,
    contrib,
    in_place,
    is_discrete,
)
from onnx_memopt.ops.shaping import broadcast_dims, dims_of
from onnx_memopt.ops.signature import signature

_FIRST_OPSET_OF_NUMPY_BROADCAST = 7

_PREDICATES = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"
_TRANSCENDENTAL = (
    "Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu Log Mish Pow Selu Sigmoid "
    "Sin Sinh Softplus Swish Tan Tanh"
) + contrib("BiasGelu FastGelu Gelu QuickGelu")
_PLAIN = (
    "Abs Add BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Div Floor "
    "HardSigmoid HardSwish Identity LeakyRelu Max Mean Min Mod Mul Neg PRelu Reciprocal Relu "
    "Round Shrink Sign Softsign Sqrt Sub Sum ThresholdedRelu Where"
)


def _shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dtype = shapes.dtype(node.inputs[1 if node.op_type == "Where" else 0])
    if node.op_type in _PREDICATES.split():
        dtype = ir.DataType.BOOL
    elif node.op_type == "Cast":
        dtype = ir.DataType(attribute(node, "to"))
    # Clip's bounds may be vectors of one element without raising the rank.
    follows_first = node.op_type == "Clip" or shapes.opset < _FIRST_OPSET_OF_NUMPY_BROADCAST
    operands = node.inputs[:1] if follows_first else node.inputs
    known = [shapes.fact(value).dims for value in operands if value is not None]
    if None in known:
        return [Fact(dtype)]
    return [Fact(dtype, broadcast_dims(*(dims for dims in known if dims is not None)))]


def _cast_like(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return [Fact(shapes.dtype(node.inputs[1]), dims_of(node, shapes))]


def _hash_type(node: ir.Node, _: Shapes) -> ir.DataType:
    return ir.DataType.UINT32 if attribute(node, "positive", 1) else ir.DataType.INT32


def _arithmetic(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    is_float = shapes.dtype(node.inputs[-1]) in FLOATS
    if (is_float and node.op_type == "Div") or attribute(node, "fmod"):
        raise NotKnownError("a fraction")
    rule = ARITHMETIC[node.op_type]
    operands = [contents_of(node, shapes, index) for index in range(len(node.inputs))]
    return each(lambda *items: rule(shapes, *map(as_size, items)), *operands)


def _whole_root(node: ir.Node, shapes: Shapes, shape: Sequence[int]) -> Contents:
    """The side of a square grid. No kernel rounds the root of a square that float32 holds."""
    squares = numbers_of(contents_of(node, shapes).flat)
    square = squares[0] if len(squares) == 1 else -1
    is_root = node.op_type == "Sqrt" or list(contents_of(node, shapes, 1).flat) == [0.5]
    if not (is_root and 0 <= square < EXACT_FLOATS and math.isqrt(square) ** 2 == square):
        raise NotKnownError("a fraction")
    return array([dim(math.isqrt(square))], shape)


def _rounded(node: ir.Node, shapes: Shapes, divide: Callable[[Dim, Dim], Dim]) -> Contents:
    """Old exporters divide lengths as floats, and round afterwards.

    In float32 only a power of two divides every length exactly. Any other quotient is a mere
    hint, so that a loop reads the graph's own result.
    """

    def quotient(a: Dim, b: Dim) -> Dim:
        if shapes.dtype(node.inputs[0]) != ir.DataType.FLOAT or (b.value or 0).bit_count() == 1:
            return divide(a, b)
        return nearly(divide(a, b), hinted(in_float32, a, b))

    def in_float32(a: int, b: int) -> int:
        top, bottom = float(np.float32(a) / np.float32(b)).as_integer_ratio()
        return divide(dim(top), dim(bottom)).value or 0

    source = node.inputs[0].producer() if node.inputs[0] is not None else None
    is_quotient = source is not None and source.op_type == "Div"
    if source is None or not is_quotient or shapes.dtype(node.inputs[0]) not in FLOATS:
        return each(as_size, contents_of(node, shapes))
    if min(numbers_of(contents_of(source, shapes, 1).flat)) <= 0:
        raise NotKnownError("the divisor's sign")
    return each(
        lambda a, b: quotient(as_size(a), as_size(b)),
        *(contents_of(source, shapes, i) for i in (0, 1)),
    )


def _fraction(value: ir.Value | None, shapes: Shapes) -> tuple[Dim, int]:
    """A float that is computed from lengths and whole constants, as if nothing were rounded."""
    contents, maker = shapes.fact(value).contents, value.producer() if value else None
    if contents is not None:
        return as_size(contents.item()), 1
    if (
        maker is None
        or maker.op_type not in ("Add", "Sub", "Div")
        or shapes.dtype(value) not in FLOATS
    ):
        raise NotKnownError("contents")
    (a, b), (c, d) = (_fraction(each, shapes) for each in maker.inputs)
    if maker.op_type != "Div":
        if min(b, d) > 1:  # two rounded fractions need not add up to the whole number
            raise NotKnownError("a sum of fractions")
        return a * d + c * (b if maker.op_type == "Add" else -b), b * d
    if (c.value or 0) <= 0:
        raise NotKnownError("the divisor's sign")
    return a * d, b * (c.value or 0)


def _whole(
    node: ir.Node, shapes: Shapes, shape: list[int], divide: Callable[[Dim, Dim], Dim]
) -> Contents:
    """Ceil or Floor. A longer sum of fractions, as for a count of frames, gets a symbol."""
    with contextlib.suppress(NotKnownError):
        return _rounded(node, shapes, divide)
    top, bottom = _fraction(node.inputs[0], shapes)
    exact = divide(top, dim(bottom))
    if exact.value is not None and abs(top.value or 0) < EXACT_FLOATS // bottom:
        return array([exact], shape)
    if exact.is_loose or not shapes.is_nonnegative(top):
        return array([nearly(exact, unknown(exact.hint))], shape)
    # Float arithmetic rounds large lengths, so the result is read, and not computed again.
    read = element(exact.hint, node.outputs[0], 0, is_nonnegative=True)
    return array([nearly(exact, read)], shape)


def _cast(node: ir.Node, shapes: Shapes, _: list[int]) -> Contents:
    target = ir.DataType(attribute(node, "to"))
    if (constant := shapes.constant(node.inputs[0])) is not None:
        with np.errstate(all="ignore"):
            converted = tensor_fact(ir.tensor(constant.astype(target.numpy()))).contents
        if converted is not None:
            return converted
    if target == ir.DataType.BOOL:
        return each(
            lambda item: 1 - equal(shapes, as_size(item), dim(0)), contents_of(node, shapes)
        )
    if target in FLOATS:
        return contents_of(node, shapes)
    whole = _rounded(node, shapes, functools.partial(truncated, shapes))
    maker = node.inputs[0].producer() if node.inputs[0] is not None else None
    # The runtime may merge two casts, and then does not round between them.
    if maker and maker.op_type == "Cast" and shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT:
        return each(lambda item: hinted(int, item), whole)
    return whole


def _parses_text(node: ir.Node, shapes: Shapes, index: int) -> bool:
    return shapes.dtype(node.inputs[index]) == ir.DataType.STRING


def _selection(call: KernelCall, side: int) -> int:
    """Where picks from each side into a tensor of its own, and then merges the two."""
    lengths = itertools.zip_longest(call.shape(0)[::-1], call.shape(side)[::-1], fillvalue=1)
    return math.prod(one if other == 1 else other for one, other in lengths) * call.itemsize


def _partial_result(call: KernelCall) -> int:
    """More than two operands are combined in pairs."""
    return math.prod(call.result_shape) * call.itemsize * (len(call.input_shapes) > 2)


TABLE = Table()
TABLE.add(
    f"{_PREDICATES} {_TRANSCENDENTAL} {_PLAIN}",
    Trait.ELEMENTWISE | Trait.CHEAP,
    shape=_shape,
    factors=partial(aligned, whole=[]),
)
TABLE.add(_TRANSCENDENTAL, work=WorkKind.TRANSCENDENTAL)
TABLE.add(" ".join(ARITHMETIC), contents=_arithmetic)
TABLE.add("Pow Sqrt", contents=_whole_root)
TABLE.add("Ceil", contents=partial(_whole, divide=ceil_div))
TABLE.add("Floor", contents=partial(_whole, divide=operator.floordiv))
TABLE.add(
    "Cast CastLike Celu Clip Identity IsInf IsNaN Max Min Mod Round Shrink Sign", Trait.HALF_KERNEL
)

TABLE.add(
    "Relu LeakyRelu Sigmoid Tanh Elu Selu Softplus Softsign HardSigmoid Clip",
    Trait.OVERWRITES,
    pairs=in_place(0),
)
TABLE.add("Celu Cast", Trait.OVERWRITES, pairs=in_place(0, only="cpu"))
TABLE.add("Abs Neg Exp Log Sqrt Reciprocal Erf Floor Ceil Round Sin Cos Not", pairs=in_place(0))
TABLE.add("PRelu", work=WorkKind.SELECTION)  # its kernel branches on every element
TABLE.add("Pow PRelu Sum Max Min" + contrib("BiasGelu"), pairs=in_place(0))
TABLE.add("Add Sub Mul Div And Or Xor", pairs=in_place(0, 1))
TABLE.add("Gelu" + contrib("FastGelu Gelu QuickGelu"), pairs=in_place(0, only="cuda"))

TABLE.add("Max Min Mean Sum", scratch=_partial_result, cuda_scratch=lambda _: 0)
TABLE.add("Div Mod", may_fail=lambda node, shapes, i: i == 1 and is_discrete(node, shapes, i))
TABLE.add("Cast CastLike", may_fail=_parses_text)
TABLE.add("Cast", Trait.DROPPED_IF_IDLE, contents=_cast)
# Their other inputs only name a type or a bound.
TABLE.add("CastLike Clip", factors=partial(first_only, whole=[]))
TABLE.add("CastLike", shape=_cast_like)
TABLE.add(
    "Identity",
    Trait.VIEW | Trait.DROPPED_IF_IDLE,
    contents=lambda node, shapes, _: contents_of(node, shapes),
    pairs=in_place(0, kind="view"),
    work=WorkKind.VIEW,
)
TABLE.add(contrib("BiasAdd BiasSplitGelu"))
TABLE.add("BitCast", **signature("...->...", lambda node, _: ir.DataType(attribute(node, "to"))))
TABLE.add(contrib("MurmurHash3"), **signature("...->...", _hash_type))
TABLE.add(
    "Where",
    scratch={
        f"side {i}": Scratch(partial(_selection, side=i), size_on_cuda=lambda _: 0) for i in (1, 2)
    },
    work=WorkKind.SELECTION,
)
TABLE.add(contrib("BiasGelu"), scratch=KernelCall.nbytes, cuda_scratch=lambda _: 0)
