"""Making the nodes that compute selections."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder, Size
from onnx_memopt.graph.editing import copy_node
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.kinds import is_size
from onnx_memopt.ops.nodes import is_used
from onnx_memopt.passes.shrink_memory.routes import Indices, Pick, Route, Selection, with_step
from onnx_memopt.passes.shrink_memory.site import Recurrence
from onnx_memopt.passes.shrink_memory.trace import Aliases, Part


def stated_value(builder: Builder, site: Recurrence, node: ir.Node) -> ir.Value | None:
    """The result of a Shape or Size node, made without the tensor that it reads."""
    sizes = site.stated(node)
    if sizes is None:
        return None
    return builder.scalar(sizes[0]) if is_size(node) else builder.vector(sizes)


def move_axis(builder: Builder, value: ir.Value, rank: int, source: int, target: int) -> ir.Value:
    if source == target:
        return value
    order = [axis for axis in range(rank) if axis != source]
    order.insert(target, source)
    return builder.op("Transpose", value, perm=order)


class Replica:
    """Copies of the original's values in one new graph, whole or in parts.

    Args:
        indices: Each vector of indices, with its length.
        row_builder: Where rows of outer values are taken, if that can be done once for many steps.
    """

    def __init__(
        self,
        builder: Builder,
        site: Recurrence,
        indices: Mapping[Indices, tuple[ir.Value, Size]],
        aliases: Aliases | None = None,
        row_builder: Builder | None = None,
    ) -> None:
        self.builder, self.site = builder, site
        self.made: dict[Part, ir.Value] = {}
        self._indices, self._aliases = indices, aliases or {}
        self._row_builder = row_builder or builder
        self._looked_up: dict[Pick, ir.Value] = {}

    def whole(self, value: ir.Value) -> ir.Value:
        return self.part(value, ())

    def part(self, value: ir.Value, selection: Selection) -> ir.Value:
        if (value, selection) not in self.made:
            made = self._take(value, selection)
            if made is value:
                return value
            self.made[value, selection] = made
        return self.made[value, selection]

    def copy_whole(self, nodes: Iterable[ir.Node]) -> None:
        """Repeat those of the sorted nodes that are not here yet."""
        for node in nodes:
            if all((value, ()) in self.made for value in node.outputs):
                continue
            if (stated := stated_value(self.builder, self.site, node)) is not None:
                self.made[node.outputs[0], ()] = stated
                continue
            copy = copy_node(self.builder, node, [v and self.whole(v) for v in node.inputs])
            self.made.update(zip(((v, ()) for v in node.outputs), copy.outputs, strict=True))

    def run(self, route: Route) -> None:
        node = route.node
        if route.only_selects:
            assert node.inputs[0] is not None
            result = self.part(node.inputs[0], route.inputs[0])
            if route.dropped_axis is not None:
                result = self.builder.squeeze(result, [route.dropped_axis])
            self.made[node.outputs[0], route.outputs[0]] = result
            return
        inputs = [
            self.builder.vector(map(self._length, route.targets[index]))
            if index in route.targets
            else value and self.part(value, selection)
            for index, (value, selection) in enumerate(zip(node.inputs, route.inputs, strict=True))
        ]
        copies = copy_node(self.builder, node, inputs).outputs
        for value, selection, copy in zip(node.outputs, route.outputs, copies, strict=True):
            if selection and is_used(value):
                self.made[value, selection] = copy

    def _length(self, entry: Dim | Pick) -> Size:
        if isinstance(entry, Dim):
            return entry
        return self._indices[entry.base][1] if isinstance(entry.base, Indices) else 1

    def _take(self, value: ir.Value, selection: Selection) -> ir.Value:
        if value in self._aliases:
            outer, step = self._aliases[value]
            if step is None:
                return self.part(outer, selection)
            return self.builder.squeeze(self.part(outer, with_step(selection, step)), [step.axis])
        if not selection:
            return value
        source, pick = self.part(value, selection[:-1]), selection[-1]
        is_invariant = source is value and pick.base is Indices.ROWS
        builder = self._row_builder if is_invariant else self.builder
        return builder.op("Gather", source, self._vector(replace(pick, axis=0)), axis=pick.axis)

    def _vector(self, pick: Pick) -> ir.Value:
        if pick in self._looked_up:
            return self._looked_up[pick]
        builder = self._row_builder if pick.base is Indices.ROWS else self.builder
        if pick.tables:
            earlier = self._vector(replace(pick, tables=pick.tables[:-1]))
            vector = builder.op("Gather", self._table(pick.tables[-1]), earlier)
        elif isinstance(pick.base, Indices):
            vector = self._indices[pick.base][0]
        else:
            vector = builder.reshape(self.whole(pick.base), [1])
        self._looked_up[pick] = vector
        return vector

    def _table(self, table: ir.Value | Dim) -> ir.Value:
        if isinstance(table, ir.Value):
            return table
        outer = self.builder.parent or self.builder
        return outer.op("Range", outer.scalar(table - 1), outer.constant(-1), outer.constant(-1))
