"""Reading, from what a loop's body computes, what a value is for a row that has finished."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.shrink_memory.routes import row_factor
from onnx_memopt.passes.shrink_memory.site import Recurrence

_MAX_DEPTH = 5
_SPREADS = ("Expand", "Tile", "Transpose")


@dataclass(frozen=True)
class Mask:
    """One number for each row, which is `finished` (0 or 1) while the row is not running."""

    value: ir.Value
    finished: int
    axis: int
    guards: tuple[Guard, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Settled:
    """What a finished row of a value is, where all of `masks` say so: that of `source`, or zero."""

    source: ir.Value | None
    masks: tuple[Mask, ...] = ()
    is_blend: bool = False
    """It takes zero times something for zero, which holds only for finite numbers."""

    def under(self, masks: tuple[Mask, ...], *, is_blend: bool = False) -> Settled:
        return Settled(self.source, self.masks + masks, self.is_blend or is_blend)


@dataclass(frozen=True)
class MaskReader:
    site: Recurrence
    body: ir.Graph
    may_mask: Callable[[ir.Value], bool]
    may_be_source: Callable[[ir.Value], bool]

    def settle(self, value: ir.Value, axis: int) -> Iterator[Settled]:
        """Each way in which masks along `axis` decide the value."""
        # Counted from the last, an axis keeps its number under broadcasting.
        from_end = axis - len(self.site.dims(value))
        return (settled for settled in self._settle(value, from_end, _MAX_DEPTH) if settled.masks)

    def _settle(self, value: ir.Value, axis: int, depth: int) -> Iterator[Settled]:
        node = value.producer()
        if depth and node is not None and node.graph is self.body:
            operands = [operand for operand in node.inputs if operand is not None]
            name = operator_name(node)
            if name == "Identity":
                yield from self._settle(operands[0], axis, depth - 1)
            elif name == "Where":
                yield from self._selected(operands, axis, depth - 1)
            elif name == "Mul":
                yield from self._product(operands, axis, depth - 1)
            elif name in ("Add", "Sub", "Sum") and len(operands) == 2:
                orders = [operands] if name == "Sub" else [operands, operands[::-1]]
                for kept, dropped in orders:
                    yield from self._sum(kept, dropped, axis, depth - 1)
        if self._number(value) == 0:
            yield Settled(None)
        if self.may_be_source(value):
            yield Settled(value)

    def _selected(self, operands: list[ir.Value], axis: int, depth: int) -> Iterator[Settled]:
        for finished, branch in ((0, operands[2]), (1, operands[1])):
            if (mask := self._mask(operands[0], finished, axis)) is not None:
                yield from (found.under((mask,)) for found in self._settle(branch, axis, depth))

    def _product(self, operands: list[ir.Value], axis: int, depth: int) -> Iterator[Settled]:
        for scale, other in itertools.permutations(operands):
            if (mask := self._mask(scale, 0, axis)) is not None:
                yield Settled(None, (mask,), is_blend=True)
            if (mask := self._mask(scale, 1, axis)) is not None:
                yield from (found.under((mask,)) for found in self._settle(other, axis, depth))
            for zero in self._zeros(scale, axis, depth):
                yield zero.under((), is_blend=True)

    def _sum(self, kept: ir.Value, dropped: ir.Value, axis: int, depth: int) -> Iterator[Settled]:
        for zero in self._zeros(dropped, axis, depth):
            for found in self._settle(kept, axis, depth):
                yield found.under(zero.masks, is_blend=zero.is_blend)

    def _zeros(self, value: ir.Value, axis: int, depth: int) -> Iterator[Settled]:
        zeros = (found for found in self._settle(value, axis, depth) if found.source is None)
        return itertools.islice(zeros, 2)

    def _number(self, value: ir.Value | None) -> float | None:
        constant = self.site.shapes.constant(value)
        return None if constant is None or constant.size != 1 else float(constant.item())

    def _mask(self, value: ir.Value, finished: float, axis_from_end: int) -> Mask | None:
        """The plainest value that makes each row of this one equal `finished` throughout."""
        axis = len(self.site.shapes.dims(value) or ()) + axis_from_end
        found: Mask | None = None
        guards: tuple[Guard, ...] = ()
        while axis >= 0 and (dims := self.site.shapes.dims(value)):
            is_per_row = all(size == 1 for index, size in enumerate(dims) if index != axis)
            if is_per_row and finished in (0, 1) and (dims[axis].hint or 0) > 1:
                found = Mask(value, int(finished), axis, guards)
            node = value.producer()
            if node is None or node.graph is not self.body:
                break
            cause = self._cause(node, finished)
            factor = cause and row_factor(self.site, node, 0, axis, is_input=False)
            if cause is None or not factor:
                break
            source, source_axis = node.inputs[cause[0]], factor.inputs[cause[0]]
            if source is None or source_axis is None:
                break
            value, finished, axis, guards = source, cause[1], source_axis, guards + factor.guards
        return found if found is not None and self.may_mask(found.value) else None

    def _cause(self, node: ir.Node, result: float) -> tuple[int, float] | None:
        """An input, and the number in it for which the node gives `result`."""
        name = operator_name(node)
        if name in _SPREADS or has_trait(node, Trait.VIEW):
            return 0, result
        if name == "Neg":
            return 0, -result
        if name == "Sub" and self._number(node.inputs[0]) == 1:
            return 1, 1 - result
        if name == "Add" and 1 in (numbers := [self._number(value) for value in node.inputs]):
            return 1 - numbers.index(1), result - 1
        if name == "Not" and result in (0, 1):
            return 0, 1 - result
        if name == "Cast" and result in (0, 1):
            is_flag = self.site.shapes.dtype(node.inputs[0]) == ir.DataType.BOOL
            return (0, result) if is_flag or result == 0 else None
        return None
