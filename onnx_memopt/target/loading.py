"""What loading a model costs: its weights, and the copies that the runtime makes of them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.editing import weight_of
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.control import written_nodes
from onnx_memopt.target.fusion import Operation
from onnx_memopt.target.packing import (
    can_fold_in,
    foldable_weights,
    is_mapped,
    needs_local_filters,
    needs_local_quantised,
    packs,
)
from onnx_memopt.target.program import FURTHEST_PACKING, Lowered, stays_narrow, widening
from onnx_memopt.units import KIB, MIB

_RUNTIME_BYTES = 10 * MIB
"""The runtime's code that loading touches, and its tables of operators."""
NODE_BYTES = 3 * KIB
_NESTED_NODE_BYTES = KIB
"""For each subgraph around a node, which keeps it once more as it was parsed."""
_LARGEST_HEAP_BYTES = 32 * MIB
"""Larger blocks are mapped by `malloc` one by one, and go back to the system when freed."""
STRANDED_SHARE = 0.7
"""Of the smaller blocks that loading frees, about this much stays in the heap.

Where neighbours are freed too, the holes merge, and half as much stays.
"""
_FAULT_BYTES = 64 * KIB
"""Reading one byte of a mapped file maps this much around it."""


@dataclass(frozen=True)
class Loading:
    weight_bytes: int
    """Resident while the model runs, in the forms that its kernels use."""
    other_bytes: int
    """Resident too: the runtime itself, the graph, and what loading leaves in the heap."""
    peak_bytes: int


class Loaded(NamedTuple):
    """A graph that the file will hold."""

    model: ir.Model
    lowered: Lowered
    shapes: Shapes


@dataclass
class _LoadedWeight:
    nbytes: int
    is_mapped: bool = False
    depth: int = 0
    """How many bodies it lies within."""
    read_bytes: int = 0
    """How much of it kernels read as it is stored."""
    packings: frozenset[object] = frozenset()
    is_packed_by_body: bool = False
    """Then it is dropped only once the whole body has loaded, and not as soon as it is packed."""
    is_reordered: bool = False
    is_folded: bool = False
    is_folded_from: bool = False
    is_widened: bool = False
    is_folded_in: bool = False
    """Stored in the main graph, from where loading copies it into the body that it belongs to."""

    @property
    def copied_bytes(self) -> int:
        return self.nbytes * (len(self.packings) + self.is_reordered)

    @property
    def kept_bytes(self) -> int:
        """What stays resident of the weight as it is stored."""
        if (self.is_mapped or self.is_folded) and self.depth and self.packings:
            return self.nbytes  # What a body maps or folds outlives the packing.
        if self.is_mapped:
            return min(self.read_bytes, self.nbytes)
        return self.nbytes if self.read_bytes else 0


def estimate_loading(graphs: Sequence[Loaded], goal: Goal, *, is_wrapped: bool = False) -> Loading:
    """With `is_wrapped`, as if each graph lay in a branch, and they shared the weights outside.

    With `goal.map_weights`, pages of the mapped file are not counted.
    """
    weights: dict[Hashable, _LoadedWeight] = {}
    stored = nested = holes = folding = parsing = 0
    for index, (model, lowered, shapes) in enumerate(graphs):
        own = _stored_weights(model.graph, shapes, goal, 0)
        movable = set(foldable_weights(model.graph))
        if is_wrapped:  # What is folded moves in too, by the depth of its node.
            local = local_weights(lowered, shapes)
            for value, weight in own.items():
                weight.depth += weight.depth > 0 or value in local
            movable.update(v for v in local if (t := weight_of(v)) is not None and can_fold_in(t))
            lowered = replace(lowered, depths={node: d + 1 for node, d in lowered.depths.items()})
        keys = {value: id(weight_of(value) or value) for value in own}
        for value, weight in own.items():
            weight.is_folded_in = value in movable and (len(graphs) > 1 or not weight.is_mapped)
            weight.is_mapped &= not weight.is_folded_in
            folding += weight.nbytes * weight.is_folded_in
            if not weight.is_mapped and (weight.depth or keys[value] not in weights):
                stored, parsing = stored + weight.nbytes, max(parsing, weight.nbytes)
                # A body stays in its node as it was parsed, weights and all. Each level is copied
                # once more on its way there, which leaves holes for what comes later.
                copied = weight.nbytes * weight.depth * (not weight.is_folded_in)
                nested += copied
                holes += copied * (weight.nbytes <= _LARGEST_HEAP_BYTES)
        folding += _load(own, lowered, shapes, goal.device)
        for value, weight in own.items():
            key = keys[value] if value in keys and not weight.depth else (index, value)
            if (twin := weights.setdefault(key, weight)) is not weight:
                twin.read_bytes = max(twin.read_bytes, weight.read_bytes)
                twin.packings |= weight.packings
                twin.is_packed_by_body |= weight.is_packed_by_body
    counted = [w for w in weights.values() if not (w.is_mapped and goal.map_weights)]
    resident = sum(w.copied_bytes for w in weights.values()) + sum(w.kept_bytes for w in counted)
    if goal.device != "cpu":
        return Loading(resident, 0, resident)

    graph_bytes = _RUNTIME_BYTES + sum(_node_bytes(each, is_wrapped) for each in graphs) + nested
    other = graph_bytes + max(_stranded_bytes(weights.values()), holes)
    untouched = sum(min(w.read_bytes, w.nbytes) for w in counted if w.is_mapped)
    peak = max(
        graph_bytes + stored + max(parsing, folding),
        other + resident - untouched + _passing_bytes(counted),
    )
    return Loading(resident, other, peak)


def _node_bytes(loaded: Loaded, is_wrapped: bool) -> int:
    """A wrap merges the constants of shape arithmetic, and so leaves next to none."""
    model, lowered, shapes = loaded
    return sum(
        NODE_BYTES + _NESTED_NODE_BYTES * (lowered.depths[node] + is_wrapped)
        for node in written_nodes(model.graph, shapes)
        if not (
            is_wrapped
            and node.graph is model.graph
            and node.op_type == "Constant"
            and shapes.dtype(node.outputs[0]) == ir.DataType.INT64
        )
    )


def local_weights(lowered: Lowered, shapes: Shapes) -> set[ir.Value]:
    """The constants that must go wherever their readers do."""
    return {
        value
        for value, operation in lowered.weight_reads
        for node in (operation.node, *operation.fused)
        if value in node.inputs
        if needs_local_filters(node, shapes) or needs_local_quantised(node)
    }


def copied_weights(model: ir.Model, lowered: Lowered, shapes: Shapes, goal: Goal) -> list[ir.Value]:
    """The stored weights that loading packs, reorders, widens, or folds into others."""
    weights = _stored_weights(model.graph, shapes, goal, 0)
    stored = list(weights)
    _load(weights, lowered, shapes, goal.device)
    return [v for v in stored if (w := weights[v]).copied_bytes or w.is_folded_from or w.is_widened]


def _load(
    weights: dict[ir.Value, _LoadedWeight], lowered: Lowered, shapes: Shapes, device: str
) -> int:
    """Note what becomes of each weight, and give the bytes that folding holds meanwhile."""
    folding = _add_folded(weights, lowered, shapes) + _add_widened(weights, lowered, shapes, device)
    for value, operation in lowered.weight_reads:
        if value in weights:
            _note_read(weights[value], value, operation, lowered, shapes, device)
    return folding


def _stranded_bytes(weights: Iterable[_LoadedWeight]) -> int:
    """What loading frees but leaves in the heap, as holes that later requests do not fit."""
    total, follows_hole = 0.0, False
    for weight in weights:
        is_hole = not weight.is_mapped and not weight.read_bytes
        if weight.nbytes > _LARGEST_HEAP_BYTES:
            continue
        total += weight.nbytes * STRANDED_SHARE * weight.is_folded_in
        if weight.is_reordered:  # The reordering goes through a copy, and frees both at the end.
            total += weight.nbytes * STRANDED_SHARE * (1 + is_hole)
        elif is_hole and weight.is_packed_by_body:
            total += weight.nbytes
        elif is_hole:
            total += weight.nbytes * STRANDED_SHARE / (2 if follows_hole else 1)
        follows_hole = is_hole
    return int(total)


def _passing_bytes(weights: Iterable[_LoadedWeight]) -> int:
    """The most that is held of weights that are on their way into a kernel's own layout."""
    one_by_one, together = 0, 0
    for weight in weights:
        if not weight.is_packed_by_body:
            one_by_one = max(one_by_one, min(weight.nbytes, weight.copied_bytes))
        elif weight.is_mapped or (weight.nbytes > _LARGEST_HEAP_BYTES and not weight.read_bytes):
            together += weight.nbytes  # The others count as stranded, or as kept.
    return max(one_by_one, together)


def _stored_weights(
    graph: ir.Graph, shapes: Shapes, goal: Goal, depth: int
) -> dict[ir.Value, _LoadedWeight]:
    weights = {}
    for value in graph.initializers.values():
        if (tensor := value.const_value) is not None:
            mapped = is_mapped(tensor, goal.external_data)
            weights[value] = _LoadedWeight(shapes.nbytes(value) or 0, mapped, depth)
    for node in graph:
        if node.op_type == "Constant":
            weights[node.outputs[0]] = _LoadedWeight(
                shapes.nbytes(node.outputs[0]) or 0, False, depth
            )
        for body in subgraphs(node):
            weights |= _stored_weights(body, shapes, goal, depth + 1)
    return weights


def _add_folded(weights: dict[ir.Value, _LoadedWeight], lowered: Lowered, shapes: Shapes) -> int:
    """Add the results of constant folding, and give what it holds beyond the embedded weights."""
    held = 0
    for node in lowered.folded:
        if node.op_type in ("Constant", "Shape"):
            continue
        for value in node.inputs:
            if value in weights and weights[value].is_mapped and not weights[value].is_folded_from:
                weights[value].is_folded_from = True
                held += weights[value].nbytes
        for value in node.outputs:
            weights[value] = _LoadedWeight(
                shapes.nbytes(value) or 0, depth=lowered.depths[node], is_folded=True
            )
            held += weights[value].nbytes
    return held


def _add_widened(
    weights: dict[ir.Value, _LoadedWeight], lowered: Lowered, shapes: Shapes, device: str
) -> int:
    """Replace the weights that are cast for their kernels, and give the bytes of the casts."""
    computed = {value for value, op in lowered.weight_reads if op.kind != "Gather"}
    widened = [v for v in computed if v in weights and widening(shapes.dtype(v), device) > 1]
    widened = [value for value in widened if not stays_narrow(value)]
    for value in widened:
        weights[value] = _LoadedWeight(
            2 * weights[value].nbytes, depth=weights[value].depth, is_widened=True
        )
    return sum(weights[value].nbytes for value in widened)


def _note_read(
    weight: _LoadedWeight,
    value: ir.Value,
    operation: Operation,
    lowered: Lowered,
    shapes: Shapes,
    device: str,
) -> None:
    node, shape = operation.node, shapes.concrete(value) or ()
    distance = lowered.depths[node] - weight.depth
    if device != "cpu":
        weight.read_bytes = weight.nbytes
    elif any(subgraphs(node)) and value not in node.inputs:
        pass  # The kernels of its bodies tell how it is read.
    elif operation in lowered.blocked:
        weight.is_reordered = True
    elif distance <= FURTHEST_PACKING and _is_packed(node, value, shape):
        weight.packings |= {(node.op_type, node.attributes.get_int("transB", 0))}
        weight.is_packed_by_body |= distance > 0
    elif node.op_type == "Gather" and value is operation.inputs[0] and len(shape) > 1:
        rows = math.prod(shapes.concrete(node.inputs[1]) or shape[:1])
        weight.read_bytes += (shapes.nbytes(node.outputs[0]) or 0) + rows * _FAULT_BYTES
    else:
        weight.read_bytes = weight.nbytes


def _is_packed(node: ir.Node, value: ir.Value, shape: tuple[int, ...]) -> bool:
    places = (index for index, operand in enumerate(node.inputs) if operand is value)
    return not value.is_graph_input() and any(packs(node, index, len(shape)) for index in places)
