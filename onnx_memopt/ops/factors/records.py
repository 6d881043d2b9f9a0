"""Factors: the axes of an operator that move together, as the letters of an einsum do."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, Dim
from onnx_memopt.ops.facts import Dims, Shapes
from onnx_memopt.ops.nodes import NotKnownError, is_used, operand, required

Guard: TypeAlias = tuple[Dim, Dim]
"""Two sizes that are equal at the target size, and must be compared again at run time."""
Term: TypeAlias = Sequence[Hashable | None]
"""A label for each axis of an operand, aligned at the last. None marks an axis read whole."""

# Narrower floats would round each tile's partial result.
WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
EXACT_TYPES = (*WIDE_FLOATS, ir.DataType.INT32, ir.DataType.INT64)  # a state holds them unrounded


class Combiner(enum.Enum):
    """How the results of tiles make the result of the whole."""

    SUM = "ReduceSum"
    MAX = "ReduceMax"
    POOLED_MAX = "pooled"
    """A maximum whose kernel keeps a NaN that comes last, not one that comes first."""
    MIN = "ReduceMin"
    NORM = "ReduceL2"
    LOG_SUM_EXP = "ReduceLogSumExp"
    MEAN = "mean"
    MOMENTS = "moments"
    """Mean and variance, with which the operator then normalises each tile."""
    RANGE = "range"
    """Least and greatest value, with which the operator then quantises each tile."""
    SOFTMAX = "softmax"
    """Greatest value and sum of exponentials, with which it then normalises each tile."""
    BEST = "best"
    """The operator picks again, among its earlier picks and the next tile."""
    CARRIED = "carried"
    """As the factor's `carry` says."""


class Merge(enum.Enum):
    """How a tile enters a state."""

    RESUME = enum.auto()
    """The operator takes the state as an input, and so rounds as the whole does."""
    ADD = enum.auto()
    PICK = enum.auto()
    """Its result replaces the state where input 1, a tensor of indices, points into the tile."""


class State(NamedTuple):
    """An output that a loop holds from tile to tile."""

    output: int
    dims: Dims
    input: int | None = None
    """The input that it begins as. Without one it begins as zeros."""


@dataclass(frozen=True)
class Carry:
    """What an operator that goes along an axis keeps of the part behind it."""

    merge: Merge
    states: tuple[State, ...]
    addend: int | None = None
    """An input that must be added only once, as a bias."""
    lengths: int | None = None
    """The input that says how far each sequence of a batch goes."""
    coordinate: int | None = None
    """If each index has several: the one along this axis."""
    inner_rank: int = 0
    """The axes of the result after those of the indices."""


@dataclass(frozen=True)
class Window:
    """How an operator slides along an axis: n input elements give n * `ratio` outputs.

    The operator takes the new end for an edge, which spoils the outputs that reach beyond it.
    """

    ratio: Fraction
    before: Fraction | int = 0
    after: Fraction | int = 0
    """How far beyond each end it reaches, in input elements."""
    min_length: int = 1
    """The shortest input that it treats like a long one."""
    pads_with_zeros: bool = False
    """Whether `before` and `after` stand in its `pads`, and could be zeros of the input instead."""

    def spoiled(self, at_start: int, at_end: int) -> tuple[int, int]:
        """The wrong outputs at each end, given the wrong inputs."""
        return (
            max(0, math.ceil((at_start + self.before) * self.ratio)),
            max(0, math.ceil((at_end + self.after) * self.ratio)),
        )


@dataclass(frozen=True)
class Factor:
    """Axes that are cut together: parallel, unless it has a window, a combiner or a carry.

    An axis in no factor is needed whole.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    """The axis of each operand; None where every tile reads or shares all of it."""
    guards: tuple[Guard, ...] = ()
    window: Window | None = None
    combiner: Combiner | None = None
    length_entry: tuple[int, int] | None = None
    """The input, and the position in it, that states the output's length along this factor."""
    diagonal_shift: int = 0
    """How input 1, a diagonal, moves with each element that is dropped from the start."""
    coordinate: int | None = None
    """Which coordinate of input 1, a tensor of indices, counts the positions along this factor."""
    shift: tuple[ir.Node, ...] = ()
    """The nodes of a relative shift. Only the last one's tile is a part of its whole result."""
    is_cumulative: bool = False
    """Each element adds to the one before it."""
    carry: Carry | None = None
    group_sizes: tuple[int, ...] = ()
    """For each input and then each output: the elements of one group, which no tile may split."""
    group_attribute: str = ""
    """The attribute that counts those groups."""

    @property
    def is_sequential(self) -> bool:
        """Whether a tile needs all that came before it."""
        return self.is_cumulative or self.carry is not None

    @property
    def is_parallel(self) -> bool:
        is_linked = self.window or self.combiner or self.shift or self.is_sequential
        return not (is_linked or self.group_sizes)

    @property
    def needs_one_run(self) -> bool:
        """Whether it matters where each element lies along the axis."""
        is_placed = self.window or self.states_positions or self.shift or self.is_cumulative
        is_ordered = self.carry is not None and self.carry.merge is not Merge.ADD
        return bool(is_placed or self.group_sizes) or is_ordered or self.combiner is Combiner.BEST

    @property
    def states_positions(self) -> bool:
        """Whether an input must change with where a part begins."""
        return bool(self.diagonal_shift) or self.coordinate is not None


class Gap(NamedTuple):
    """An axis of the first output that is in no factor because this form has no rule."""

    axis: int
    form: str
    """As it follows the operator's name: `with align_corners`."""
    reason: str = "has no rule"


def proven_dims(node: ir.Node, shapes: Shapes, index: int = 0) -> Dims:
    return required(shapes.dims(operand(node, index)), "shape")


def output_rank(node: ir.Node, shapes: Shapes) -> int:
    return len(required(shapes.dims(node.outputs[0]), "shape"))


def labels(rank: int, whole: Sequence[int] | range = ()) -> list[int | None]:
    """Each axis under its own number, apart from those that are needed whole."""
    excluded = {axis % rank for axis in whole}
    return [None if axis in excluded else axis for axis in range(rank)]


def one_axis(node: ir.Node, axis: int, index: int = 0) -> tuple[int | None, ...]:
    return tuple(axis if position == index else None for position in range(len(node.inputs)))


def first_output(node: ir.Node, axis: int | None) -> tuple[int | None, ...]:
    return (axis, *[None] * (len(node.outputs) - 1))


def parallel(
    node: ir.Node, shapes: Shapes, inputs: Sequence[Term], outputs: Sequence[Term]
) -> list[Factor]:
    """A factor for each label that every used output has. Inputs without a term are read whole."""
    lengths = required(shapes.dims(node.outputs[0]), "shape")
    found = [
        _parallel_factor(node, shapes, inputs, outputs, label, length)
        for label, length in zip(reversed(outputs[0]), reversed(lengths), strict=False)
        if label is not None and (length.hint or 0) > 1
    ]
    return [factor for factor in reversed(found) if factor is not None]


def _axis(shapes: Shapes, value: ir.Value, term: Term, label: Hashable) -> tuple[int, Dim] | None:
    if label not in term:
        return None
    dims = shapes.dims(value)
    if dims is None or term.count(label) > 1:
        raise NotKnownError("shape")
    axis = term.index(label) + len(dims) - len(term)
    return (axis, dims[axis]) if axis >= 0 else None


def _parallel_factor(
    node: ir.Node,
    shapes: Shapes,
    inputs: Sequence[Term],
    outputs: Sequence[Term],
    label: Hashable,
    length: Dim,
) -> Factor | None:
    input_axes: list[int | None] = [None] * len(node.inputs)
    guards: list[Guard] = []
    for index, (value, term) in enumerate(zip(node.inputs, inputs, strict=False)):
        found = None if value is None else _axis(shapes, value, term, label)
        if found is None:
            continue
        axis, size = found
        if size.hint == length.hint:
            input_axes[index] = axis
            guards.append((size, length))
        elif size.hint == 1:
            guards.append((size, ONE))
        else:
            return None
    output_axes: list[int | None] = []
    for index, value in enumerate(node.outputs):
        if index and not is_used(value):
            output_axes.append(None)
        elif index < len(outputs) and (found := _axis(shapes, value, outputs[index], label)):
            output_axes.append(found[0])
        else:
            return None
    return Factor(tuple(input_axes), tuple(output_axes), tuple(g for g in guards if g[0] != g[1]))


def proven_elements(node: ir.Node, shapes: Shapes, index: int) -> Dims:
    elements = shapes.elements(node.inputs[index])
    if elements is None or any(size.is_loose for size in elements):
        raise NotKnownError("contents")
    return elements


def aligned(node: ir.Node, shapes: Shapes, whole: list[int] | range) -> list[Factor]:
    term = labels(output_rank(node, shapes), whole)
    return parallel(node, shapes, [term] * len(node.inputs), [term] * len(node.outputs))


def first_only(node: ir.Node, shapes: Shapes, whole: list[int] | range) -> list[Factor]:
    term = labels(output_rank(node, shapes), whole)
    return parallel(node, shapes, [term], [term] * len(node.outputs))


def over_axes(
    node: ir.Node, shapes: Shapes, axes: list[int] | range, combiner: Combiner, *, is_kept: bool
) -> list[Factor]:
    dims = proven_dims(node, shapes)
    return [
        Factor(
            one_axis(node, axis), first_output(node, axis if is_kept else None), combiner=combiner
        )
        for axis in axes
        if (dims[axis].hint or 0) > 1
    ]


def accumulating(
    node: ir.Node, shapes: Shapes, axes: Sequence[int | None], merge: Merge, **fields: Any
) -> list[Factor]:
    """The factor of these axes of the first inputs, along which the one output builds up."""
    result = node.outputs[0]
    cut = [(i, axis) for i, axis in enumerate(axes) if axis is not None]
    length, *others = (proven_dims(node, shapes, i)[axis] for i, axis in cut)
    if (
        (length.hint or 0) < 2
        or any(size.hint != length.hint for size in others)
        or shapes.dtype(result) not in EXACT_TYPES
    ):
        return []
    state = State(0, required(shapes.dims(result), "shape"), 0 if merge is Merge.RESUME else None)
    return [
        Factor(
            (*axes, *[None] * (len(node.inputs) - len(axes))),
            (None,),
            tuple((size, length) for size in others if size != length),
            combiner=Combiner.CARRIED,
            carry=Carry(merge, (state,), **fields),
        )
    ]


def sliding(
    node: ir.Node, shapes: Shapes, windows: Mapping[int, Window | str | None]
) -> list[Factor | Gap]:
    """Axes with a window slide, those with None are needed whole, and the rest are parallel.

    Text in the place of a window names a form that has no rule.
    """
    dims = proven_dims(node, shapes)
    term = labels(len(dims), list(windows))
    gaps = [Gap(axis, form) for axis, form in windows.items() if isinstance(form, str)]
    sliders = [
        Factor(one_axis(node, axis), first_output(node, axis), window=window)
        for axis, window in windows.items()
        if isinstance(window, Window) and (dims[axis].hint or 0) > 1
    ]
    return [*parallel(node, shapes, [term], [term]), *sliders, *gaps]
