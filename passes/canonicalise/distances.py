"""What depends only on the distance between row and column, computed once for each distance.

A position bias is some twenty operators on the difference of two ranges, too slow for every layer
to repeat on its tiles. They run on a table with one entry for each distance instead. Each row of
the result is a stretch of that table, and is copied from it a block at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import is_requantised
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder, Size
from onnx_memopt.graph.dependencies import origin, reads_bytes
from onnx_memopt.graph.editing import (
    copy_node,
    is_no_op,
    rebuilt_shape,
    remove_unused,
    replace_value,
)
from onnx_memopt.ops.dims import ONE, Dim, ceil_div, dim, maximum, minimum
from onnx_memopt.ops.factors import Factor
from onnx_memopt.ops.factors.cuts import factors_of
from onnx_memopt.ops.families import has_trait, is_repeatable
from onnx_memopt.ops.nodes import is_dequantiser, is_used, operator_name
from onnx_memopt.ops.record import Trait
from onnx_memopt.target.prices import PRICES, node_seconds

# The sign that the second operand has in what each of these depends on.
_SIGNS = dict.fromkeys(["Sub", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], -1)
_SIGNS["Add"] = 1
_POSITIONS = (ir.DataType.INT64, ir.DataType.INT32)
_REPEATING = ("Expand", "Tile")
_LONGEST_BLOCK = 64  # a Gather of 4 MiB takes 0.44, 0.30, 0.25 and 0.26 ms in rows of 16 to 128
_LEAST_COPIES_REPLACED = 4  # spreading the table takes two copies, so this halves the time

_Axes = tuple[int, int]


class _Ramp(NamedTuple):
    """Integers that change by `step` along one axis, counted from the end, and have no other."""

    value: ir.Value
    axis: int
    step: int


@dataclass
class DistanceTable:
    """The nodes that follow from one difference of positions, in order."""

    root: ir.Node
    ramps: tuple[_Ramp, _Ramp]
    axes: dict[ir.Value, _Axes]
    """For each value: where the axes of the two ramps are. They are neighbours."""
    nodes: dict[ir.Node, list[Factor]] = field(default_factory=dict)
    """After the root, each with its factors along those axes; none if it changes nothing."""

    def results(self) -> list[ir.Value]:
        """The values that something else reads."""
        return [
            value
            for value in self.axes
            if value.is_graph_output()
            or any(
                n not in self.nodes and (reads_bytes(n) or n.graph is not value.graph)
                for n in value.consumers()
            )
        ]


def tables(nodes: Iterable[ir.Node], shapes: Shapes) -> Iterator[DistanceTable]:
    """A table for each of the nodes that takes the difference of two ranges."""
    for root in nodes:
        sign, result = _SIGNS.get(operator_name(root)), root.outputs[0]
        if sign is None or result in shapes.fixed or not shapes.nbytes(result):
            continue
        first, second = (_ramp(value, shapes) for value in root.inputs)
        if not (first and second) or first.step + sign * second.step:
            continue
        dims = list(shapes.dims(result) or ())
        wanted: list[Dim | int] = [1] * len(dims)
        for ramp in (first, second):
            wanted[ramp.axis] = (shapes.dims(ramp.value) or ())[ramp.axis]
        if abs(first.axis - second.axis) == 1 and dims == wanted:
            axes = first.axis + len(dims), second.axis + len(dims)
            yield _grown(DistanceTable(root, (first, second), {result: axes}), shapes)


def is_worth_tabulating(table: DistanceTable, shapes: Shapes, device: str) -> bool:
    seconds = sum(node_seconds(node, shapes, device) for node in (table.root, *table.nodes))
    copies = (PRICES[device].copy_seconds(shapes.nbytes(value) or 0) for value in table.results())
    return seconds > _LEAST_COPIES_REPLACED * sum(copies)


def _ramp(value: ir.Value | None, shapes: Shapes) -> _Ramp | None:
    value = origin(value, lambda node: operator_name(node) in _REPEATING)
    axes = _long_axes(value, shapes)
    step = _step(value, shapes) if len(axes) == 1 else None
    return _Ramp(value, axes[0], step) if value and step else None


def _long_axes(value: ir.Value | None, shapes: Shapes) -> list[int]:
    dims = shapes.dims(value) or ()
    return [axis - len(dims) for axis, size in enumerate(dims) if size != 1]


def _step(value: ir.Value | None, shapes: Shapes) -> int | None:
    """The difference between each element and the one before, if it is provably constant."""
    node = value.producer() if value else None
    if node is None or shapes.dtype(value) not in _POSITIONS:
        return None
    name = operator_name(node)
    if name == "Range":
        step = shapes.constant(node.inputs[2])
        return None if step is None else int(step.item())
    if has_trait(node, Trait.VIEW) or is_no_op(node, shapes) or name == "Cast":
        return _step(node.inputs[0], shapes)
    if name in ("Add", "Sub"):
        for index, (moved, offset) in enumerate([node.inputs, node.inputs[::-1]]):
            is_single = shapes.dims(offset) is not None and not _long_axes(offset, shapes)
            if is_single and (found := _step(moved, shapes)):
                return found * _SIGNS[name] if index else found
    return None


def _grown(table: DistanceTable, shapes: Shapes) -> DistanceTable:
    assert table.root.graph is not None
    for node in table.root.graph:
        index = next((i for i, value in enumerate(node.inputs) if value in table.axes), None)
        if index is None or (source := node.inputs[index]) is None or not reads_bytes(node):
            continue
        result, axes = node.outputs[0], table.axes[source]
        if index == 0 and is_no_op(node, shapes):
            table.nodes[node], table.axes[result] = [], axes
        # A reader repeats a tile faster than it gathers the repeats.
        elif operator_name(node) not in _REPEATING or shapes.nbytes(source) == shapes.nbytes(
            result
        ):
            factors = factors_of(node, shapes)
            _join(table, node, [f for a in axes for f in factors if f.inputs[index] == a], shapes)
    return table


def _join(table: DistanceTable, node: ir.Node, factors: list[Factor], shapes: Shapes) -> bool:
    """Add the node, if it treats all places along the two factors alike."""
    result, root = node.outputs[0], table.root.outputs[0]
    axes = [factor.outputs[0] for factor in factors]
    if len(axes) != 2 or axes[0] is None or axes[1] is None or abs(axes[0] - axes[1]) != 1:
        return False
    dims, lengths = shapes.dims(result) or (), shapes.dims(root) or ()
    if (
        not all(f.is_parallel and not f.states_positions for f in factors)
        or any(a != b for factor in factors for a, b in factor.guards)
        or [dims[axes[0]], dims[axes[1]]] != [lengths[axis] for axis in table.axes[root]]
        or any(symbol.anchor is result for size in dims for symbol in size.symbols)
        or not _can_copy(node, shapes)
    ):
        return False
    for value, *read in zip(node.inputs, factors[0].inputs, factors[1].inputs, strict=True):
        if value in table.axes:
            if tuple(read) != table.axes[value]:
                return False
        elif read != [None, None]:
            # It may be filled with one number.
            maker = value.producer() if value else None
            if maker is None or maker.graph is not node.graph or value is not maker.outputs[0]:
                return False
            made = [f for a in read for f in factors_of(maker, shapes) if f.outputs[0] == a]
            if not all(f.length_entry for f in made) or not _join(table, maker, made, shapes):
                return False
    table.nodes[node], table.axes[result] = factors, (axes[0], axes[1])
    return True


def _can_copy(node: ir.Node, shapes: Shapes) -> bool:
    """Whether a copy of its one result holds what the runtime would hand to the readers."""
    dtype = shapes.dtype(node.outputs[0])
    only_moves = has_trait(node, Trait.HALF_KERNEL) and not has_trait(node, Trait.ELEMENTWISE)
    return (
        is_repeatable(node)
        and not any(map(is_used, node.outputs[1:]))
        and dtype in PLAIN_TYPES
        and (dtype != ir.DataType.FLOAT16 or only_moves)
        and not (is_dequantiser(node) or is_requantised(node.outputs[0]))
    )


def tabulate(model: ir.Model, shapes: Shapes, table: DistanceTable) -> None:
    """Compute the nodes once for each distance, and spread that. Leaves the graph unsorted."""
    outer, root = Builder(model), table.root
    rows, columns = ((shapes.dims(ramp.value) or ())[ramp.axis] for ramp in table.ramps)
    # No distance is made up, since a lookup might fail on it. An empty result has none.
    count = outer.named(maximum(rows + columns - 1, 0) * minimum(rows, columns, 1))
    distances = outer.range(1 - rows, count + 1 - rows)
    dims, along = shapes.dims(root.outputs[0]) or (), table.axes[root.outputs[0]][1]
    ends = []
    for ramp, signed in zip(table.ramps, (outer.op("Neg", distances), distances), strict=True):
        places = outer.op("Add", signed, outer.op("Abs", signed))  # opset 11 has no integer Max
        places = outer.op("Div", places, outer.constant(2))
        picked = outer.op("Gather", outer.reshape(ramp.value, [-1]), places)
        ends.append(outer.unsqueeze(picked, (a for a in range(len(dims)) if a != along)))
    entries = {root.outputs[0]: copy_node(outer, root, ends).outputs[0]}
    for node, factors in table.nodes.items():
        inputs = [value and entries.get(value, value) for value in node.inputs]
        if stated := [f.length_entry for f in factors if f.length_entry]:
            lengths: list[Size] = list(shapes.elements(node.inputs[stated[0][0]]) or ())
            for factor, length in zip(factors, (ONE, count), strict=True):
                if factor.length_entry:
                    lengths[factor.length_entry[1]] = length
            inputs[stated[0][0]] = outer.vector(lengths)
        entry = copy_node(outer, node, inputs).outputs[0] if factors else inputs[0]
        assert entry is not None
        entries[node.outputs[0]] = entry

    results = table.results()
    replacements = {
        value: _spread(outer, shapes, value, table, entries[value], count) for value in results
    }
    readers = [n for value in table.axes for n in value.consumers() if not reads_bytes(n)]
    readers = [node for node in readers if node.graph is root.graph]
    replacements.update({n.outputs[0]: rebuilt_shape(outer, shapes, n) for n in readers})
    assert root.graph is not None
    root.graph.insert_after(root, outer.nodes)
    for old, new in replacements.items():
        shapes.record(new, shapes.fact(old))
        replace_value(old, new)
    remove_unused([*outer.nodes, root, *table.nodes, *readers])


def _spread(
    outer: Builder,
    shapes: Shapes,
    value: ir.Value,
    table: DistanceTable,
    entries: ir.Value,
    count: Dim,
) -> ir.Value:
    """The whole value, copied from the table in a way that can be cut along both axes."""
    dims, (row_axis, column_axis) = shapes.dims(value) or (), table.axes[value]
    axis, sign = min(row_axis, column_axis), column_axis - row_axis
    height, width = dims[axis : axis + 2]
    # The blocks and their indices take the fewest bytes together near the root of the width.
    longest = min(1 << ((width.hint or 0).bit_length() // 2), _LONGEST_BLOCK)
    # Blocks longer than a row would waste most of each. Only a constant length can be cut.
    is_wide = width.value is not None or width.is_at_least(height)
    block = dim(longest) if is_wide else outer.named(maximum(minimum(width, longest), 1))
    blocks = ceil_div(width, block)

    # Each block that a row takes. With few rows, most distances begin none.
    pitch = outer.named(maximum(minimum(height, block), 1))
    stocked = outer.named(maximum(height + pitch * (blocks - 1), 0) * minimum(count, 1))
    starts = outer.range(0, stocked)
    skipped = outer.op("Mul", outer.op("Div", starts, outer.dim(pitch)), outer.dim(block - pitch))
    first = 0 if sign > 0 else width - 1 - block * (blocks - 1)
    starts = outer.op("Add", outer.op("Add", starts, skipped), outer.dim(first))
    within = outer.op("Mul", outer.range(0, block), outer.constant(sign))
    places = outer.op("Add", outer.unsqueeze(starts, [1]), within)
    # What lies beyond the table is cropped in the end.
    places = outer.op("Mod", places, outer.dim(maximum(count, 1)))
    stock = outer.op("Gather", outer.squeeze(entries, [row_axis]), places, axis=axis)

    down = outer.op("Mul", outer.range(0, height), outer.constant(-sign))
    down = outer.op("Add", down, outer.dim(height - 1 if sign > 0 else pitch * (blocks - 1)))
    across = outer.op("Mul", outer.range(0, blocks), outer.dim(sign * pitch))
    # With an axis after them, neither is cut into short rows.
    places = outer.op("Add", outer.unsqueeze(down, [1, 2]), outer.unsqueeze(across, [1]))
    whole = outer.op("Gather", stock, places, axis=axis)
    # Keeping the rank makes zeros copy right.
    lengths = (*dims[: axis + 1], blocks * block, ONE, ONE, *dims[axis + 2 :])
    whole = outer.squeeze(outer.reshape(whole, lengths), [axis + 2, axis + 3])
    return whole if blocks * block == width else outer.slice(whole, axis + 1, 0, width)
