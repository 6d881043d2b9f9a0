"""A detector's head for each level of its pyramid, so that only the results are joined.

The levels' maps are flattened and joined, and then decoded cell by cell. No loop can follow rows
through that join. Once it has moved to the end, a loop runs from a level's map to its results.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import origin, reads_bytes
from onnx_memopt.graph.editing import copy_node, rebuilt_shape, remove_unused, replace_value
from onnx_memopt.limits import CLEAR_FACTOR
from onnx_memopt.ops.dims import ZERO, Dim, dim, product
from onnx_memopt.ops.factors import Window
from onnx_memopt.ops.factors.cuts import SEED_STEP, Cut, Placement, factors_of, place
from onnx_memopt.ops.kinds import is_concat, is_convolution
from onnx_memopt.ops.nodes import attribute, is_dequantiser, is_used
from onnx_memopt.ops.shaping import element_count


@dataclass(frozen=True)
class Head:
    """Joins of the same levels, and the nodes after them that treat each cell by itself."""

    lengths: tuple[Dim, ...]
    """Of the levels."""
    joins: list[ir.Node]
    placements: dict[ir.Node, Placement]


def find_heads(nodes: Iterable[ir.Node], shapes: Shapes) -> list[Head]:
    """Those that end with clearly fewer bytes than are joined. `nodes` are in running order."""
    nodes = [node for node in nodes if node.graph is not None]
    joins: dict[tuple[Dim, ...], list[ir.Node]] = {}
    for node in filter(is_concat, nodes):
        if lengths := _levels(node, shapes):
            joins.setdefault(lengths, []).append(node)
    if not joins or any(map(is_dequantiser, nodes)):  # whose fusions depend on their neighbours
        return []
    # Each follows the joins of one pyramid alone, so a node that two would share is left to one.
    heads: list[Head] = []
    for lengths, found in joins.items():
        placements = _leanest(found, _followers(nodes, found, shapes), shapes)
        if placements and all(placements.keys().isdisjoint(each.placements) for each in heads):
            heads.append(Head(lengths, found, placements))
    return heads


def _axis(join: ir.Node, shapes: Shapes) -> int:
    return int(attribute(join, "axis")) % len(shapes.dims(join.outputs[0]) or [0])


def _levels(join: ir.Node, shapes: Shapes) -> tuple[Dim, ...]:
    """The lengths of the parts, if each is the cells of a convolution, which are never none."""

    def keeps_cells(node: ir.Node) -> bool:
        counts = [element_count(shapes, each[0]) for each in (node.inputs, node.outputs) if each]
        return not is_convolution(node) and len(counts) == 2 and counts[0] == counts[1]

    axis, lengths, others = _axis(join, shapes), [], set()
    for part in join.inputs:
        conv = source.producer() if (source := origin(part, keeps_cells)) else None
        dims, cells = shapes.dims(part), product((shapes.dims(source) or ())[2:])
        if not (dims and is_convolution(conv) and shapes.dtype(part) == ir.DataType.FLOAT):
            return ()
        anchors = dims[axis].divided_exactly(cells)
        if not (anchors and anchors.value and cells != 1) or any(size.is_loose for size in dims):
            return ()
        lengths.append(dims[axis])
        others.add((*dims[:axis], *dims[axis + 1 :]))
    return tuple(lengths) if len(others) == 1 < len(set(lengths)) else ()


def _followers(
    nodes: Iterable[ir.Node], joins: list[ir.Node], shapes: Shapes
) -> dict[ir.Node, Placement]:
    cuts = {join.outputs[0]: Cut(_axis(join, shapes), dim(SEED_STEP)) for join in joins}
    found = {}
    for node in nodes:
        index = next((i for i, value in enumerate(node.inputs) if value in cuts), None)
        if index is None or (value := node.inputs[index]) is None:
            continue
        placement = place(node, shapes, factors_of(node, shapes), index, cuts[value], is_input=True)
        if placement is None or not _is_cell_by_cell(node, placement):
            continue
        pairs = zip(node.inputs, placement.inputs, strict=True)
        if all(cuts[each] == cut for each, cut in pairs if each is not None and each in cuts):
            found[node] = placement
            outputs = zip(node.outputs, placement.outputs, strict=True)
            cuts.update((each, cut) for each, cut in outputs if cut)
    return found


def _is_cell_by_cell(node: ir.Node, placement: Placement) -> bool:
    factor, window = placement.factor, placement.factor.window
    is_pointwise = is_convolution(node) and window is not None and _reaches_nothing(window)
    cuts = [*filter(None, placement.inputs + placement.outputs)]
    outputs = zip(node.outputs, placement.outputs, strict=True)
    return (
        (factor.is_parallel or is_pointwise)
        and not factor.states_positions
        and all(first == second for first, second in factor.guards)
        and all(cut.runs == 1 and cut.step == SEED_STEP for cut in cuts)
        and all(cut or not is_used(value) for value, cut in outputs)
    )


def _reaches_nothing(window: Window) -> bool:
    return window.ratio == window.min_length == 1 and not (window.before or window.after)


def _leanest(
    joins: list[ir.Node], followers: Mapping[ir.Node, Placement], shapes: Shapes
) -> dict[ir.Node, Placement]:
    """The longest run of the first followers after which the fewest bytes must be joined."""
    waiting = {join.outputs[0] for join in joins}
    least_bytes = sum(shapes.nbytes(value) or 0 for value in waiting) / CLEAR_FACTOR
    taken: dict[ir.Node, Placement] = {}
    best: dict[ir.Node, Placement] = {}
    for node, placement in followers.items():
        taken[node] = placement
        waiting = {
            value
            for value in (*waiting, *node.outputs)
            if value.is_graph_output()
            or any(each not in taken and _needs_whole(each, value) for each in value.consumers())
        }
        nbytes = sum(shapes.nbytes(value) or 0 for value in waiting)
        if nbytes <= least_bytes:
            least_bytes, best = nbytes, dict(taken)
    return best


def _needs_whole(reader: ir.Node, value: ir.Value) -> bool:
    return reads_bytes(reader) or reader.graph is not value.graph


def split_head(model: ir.Model, shapes: Shapes, head: Head) -> None:
    """Run the head's nodes on each level. Leaves the graph unsorted."""
    builder, graph = Builder(model), head.joins[0].graph
    assert graph is not None
    levels = range(len(head.lengths))
    # The runtime works back from the end of the file, so the largest level runs first.
    order = sorted(levels, key=lambda level: head.lengths[level].hint or 0)
    copies = {level: _copy_for_level(builder, shapes, head, level) for level in order}
    axes = {join.outputs[0]: _axis(join, shapes) for join in head.joins}
    wholes = {}
    for node, placement in head.placements.items():
        for value, cut in zip(node.outputs, placement.outputs, strict=True):
            if cut is not None:
                parts = (copies[level][value] for level in levels)
                wholes[value] = builder.op("Concat", *parts, axis=cut.axis)
    for value in (*axes, *list(wholes)):
        is_computable = not any(size.is_loose for size in shapes.dims(value) or [ZERO])
        for reader in value.consumers() if is_computable and shapes.dims(value) else ():
            if not _needs_whole(reader, value) and is_used(reader.outputs[0]):
                wholes[reader.outputs[0]] = rebuilt_shape(builder, shapes, reader)
    graph.insert_after(next(reversed(head.placements)), builder.nodes)
    for old, new in wholes.items():
        shapes.record(new, shapes.fact(old))
        replace_value(old, new)
    remove_unused([*builder.nodes, *filter(None, (value.producer() for value in wholes))])


def _copy_for_level(
    builder: Builder, shapes: Shapes, head: Head, level: int
) -> dict[ir.Value | None, ir.Value | None]:
    """The level's part of each value that the head joins or makes."""
    start, length = sum(head.lengths[:level], ZERO), head.lengths[level]
    parts: dict[ir.Value | None, ir.Value | None] = {
        join.outputs[0]: join.inputs[level] for join in head.joins
    }
    for node, placement in head.placements.items():
        inputs = [
            parts.get(value) or builder.slice(value, cut.axis, start, start + length)
            if value and cut
            else value
            for value, cut in zip(node.inputs, placement.inputs, strict=True)
        ]
        if placement.factor.length_entry is not None:
            index, position = placement.factor.length_entry
            change = [ZERO] * (shapes.concrete(node.inputs[index]) or (1,))[0]
            change[position] = sum(head.lengths, ZERO) - length
            inputs[index] = builder.op("Sub", inputs[index], builder.vector(change))
        parts.update(zip(node.outputs, copy_node(builder, node, inputs).outputs, strict=True))
    return parts
