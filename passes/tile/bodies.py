"""Following a factor through the bodies of an If, Loop or Scan that the model came with.

Such a node's operands are its inputs and then what it captures. It has a factor where every inner
node that touches the axis is parallel along it, and the states keep it from trip to trip.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.graph.dependencies import captured, inner_nodes, reads_bytes, subgraphs
from onnx_memopt.graph.editing import copy_node, declare_shape, redirect
from onnx_memopt.graph.roles import is_added
from onnx_memopt.ops.dims import ONE, ZERO, Dim, minimum
from onnx_memopt.ops.factors import Factor, Guard
from onnx_memopt.ops.factors.cuts import Cut, Placement, factors_of, place
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.families import is_repeatable
from onnx_memopt.ops.kinds import is_control_flow, is_if, is_loop, is_shape
from onnx_memopt.ops.nodes import NoRuleError, attribute, is_used
from onnx_memopt.target.control import carried_count, trip_count
from onnx_memopt.target.prices import Floats, Prices
from onnx_memopt.target.timeline import Timeline
from onnx_memopt.target.work import unpacked

_Link = tuple[ir.Value, ir.Value, int | None]
"""Two values with the same axes, apart from the one at which the second stacks the trips."""


@dataclass(frozen=True)
class BodyFactor(Factor):
    captured: tuple[ir.Value, ...] = ()
    cuts: Mapping[ir.Value, Cut] = field(default_factory=dict, compare=False)
    placements: Mapping[ir.Node, Placement] = field(default_factory=dict, compare=False)
    """Both for the bodies, with one element of the node's own axis as the unit."""


def has_own_bodies(node: ir.Node) -> bool:
    """Whether it is an If, Loop or Scan of the model's own, and not one that a pass added."""
    return is_control_flow(node) and not is_added(node)


def operands(node: ir.Node, placement: Placement) -> Sequence[ir.Value | None]:
    """The values that the placement's input cuts belong to: inputs, then captures."""
    factor = placement.factor
    return (*node.inputs, *factor.captured) if isinstance(factor, BodyFactor) else node.inputs


def uses(value: ir.Value, placements: Mapping[ir.Node, Placement]) -> list[tuple[ir.Node, int]]:
    """The value's readers, with a placed node in the stead of those in its bodies."""
    found = [(use.node, use.idx) for use in value.uses()]
    if all(node.graph is value.graph for node, _ in found):
        return found
    for node, placement in placements.items():
        if isinstance(factor := placement.factor, BodyFactor) and value in factor.captured:
            inner = set(inner_nodes(node))
            found = [use for use in found if use[0] not in inner]
            found.append((node, len(node.inputs) + factor.captured.index(value)))
    return found


def _links(node: ir.Node) -> Iterator[_Link]:
    if is_if(node):
        for body in subgraphs(node):
            yield from ((a, b, None) for a, b in zip(body.outputs, node.outputs, strict=True))
        return
    body, states = attribute(node, "body"), carried_count(node)
    skipped = 2 * (is_loop(node))  # the count of trips and the condition
    results = body.outputs[skipped // 2 :]
    axes = [None] * states + list(attribute(node, "scan_input_axes", [0] * len(node.inputs)))
    for inner, outer, axis in zip(body.inputs[skipped:], node.inputs[skipped:], axes, strict=False):
        yield from [] if outer is None else [(inner, outer, axis)]
    axes = [None] * states + list(attribute(node, "scan_output_axes", [0] * len(results)))
    yield from zip(results, node.outputs, axes, strict=False)
    yield from zip(body.inputs[skipped:], results, [None] * states, strict=False)


class _Flood:
    """Propagates one cut to every value inside a node that it reaches."""

    def __init__(self, node: ir.Node, shapes: Shapes) -> None:
        self._node, self._shapes, self._inner = node, shapes, set(inner_nodes(node))
        self._holders = [node, *filter(is_control_flow, inner_nodes(node))]
        self._bodies = {body for holder in self._holders for body in subgraphs(holder)}
        self._links: dict[ir.Value, list[_Link]] = defaultdict(list)
        for link in (link for holder in self._holders for link in _links(holder)):
            self._links[link[0]].append(link)
            self._links[link[1]].append(link)

    @property
    def is_repeatable(self) -> bool:
        return all(map(is_repeatable, self._inner.difference(self._holders)))

    def factor(self, seed: ir.Value, axis: int) -> BodyFactor:
        cuts: dict[ir.Value, Cut] = {}
        placements: dict[ir.Node, Placement] = {}
        guards: list[Guard] = []
        pending = [(seed, Cut(axis, ONE))]
        while pending:
            value, cut = pending.pop()
            if value in cuts:
                _require(cut.matches(cuts[value]))
                guards += [(cut.step, cuts[value].step), (cut.runs, cuts[value].runs)]
                continue
            _require(not (value.is_initializer() and value.graph in self._bodies))
            cuts[value] = cut
            pending += self._linked(value, cut)
            for node, index, is_input in self._touching(value):
                if node not in placements:
                    placed = placements[node] = self._placed(node, index, cut, is_input)
                    guards += placed.factor.guards
                    sides = (*node.inputs, *node.outputs), placed.inputs + placed.outputs
                    pending += [(v, c) for v, c in zip(*sides, strict=True) if v and c]
                side = placements[node].inputs if is_input else placements[node].outputs
                _require(cut.matches(side[index]))
        return self._seen_from_outside(seed, cuts, placements, guards)

    def _linked(self, value: ir.Value, cut: Cut) -> Iterator[tuple[ir.Value, Cut]]:
        for part, stack, stacked in self._links[value]:
            axis = cut.axis
            if stacked is not None:
                stacked %= len(self._shapes.dims(stack) or [None])
                _require(value is part or axis != stacked)
                axis += (1 if value is part else -1) * (axis >= stacked)
            yield stack if value is part else part, Cut(axis, cut.step, cut.runs)

    def _touching(self, value: ir.Value) -> Iterator[tuple[ir.Node, int, bool]]:
        sides = [(use.node, use.idx, True) for use in value.uses()]
        for node, index, is_input in (*sides, (value.producer(), value.index() or 0, False)):
            is_plain = node in self._inner and node not in self._holders
            if node and is_plain and not (is_input and is_shape(node)):
                yield node, index, is_input

    def _placed(self, node: ir.Node, index: int, cut: Cut, is_input: bool) -> Placement:
        factors = factors_of(node, self._shapes)
        placed = place(node, self._shapes, factors, index, cut, is_input=is_input)
        if placed is None or not placed.factor.is_parallel or placed.factor.states_positions:
            raise NoRuleError
        return placed

    def _seen_from_outside(
        self,
        seed: ir.Value,
        cuts: Mapping[ir.Value, Cut],
        placements: Mapping[ir.Node, Placement],
        guards: list[Guard],
    ) -> BodyFactor:
        node, shapes, free = self._node, self._shapes, tuple(captured(self._node))
        lengths = {}
        for value, cut in cuts.items():
            _require(shapes.dims(value) is not None)
            lengths[value] = (shapes.dims(value) or ())[cut.axis]
            if value.graph not in self._bodies:
                _require(cut.step == cut.runs == 1)
                guards.append((lengths[value], lengths[seed]))
        for loop in (holder for holder in self._holders if is_loop(holder)):
            for stack in cuts.keys() & loop.outputs[carried_count(loop) :]:
                # With no trips the runtime takes a constant length from what the body declares.
                trips = (shapes.dims(stack) or ())[0]
                _require(lengths[stack].value is None or minimum(trips, 1) == 1)
        checks = tuple(dict.fromkeys(guard for guard in guards if guard[0] != guard[1]))
        sizes = [*lengths.values(), *(size for guard in checks for size in guard)]
        sizes += [size for cut in cuts.values() for size in (cut.step, cut.runs)]
        anchors = {symbol.anchor for size in sizes for symbol in size.symbols}
        _require(all(anchor and anchor.graph not in self._bodies for anchor in anchors))
        # Each tile returns what is not cut, so that must be small.
        uncut = [value for value in node.outputs if value not in cuts and is_used(value)]
        _require(all(shapes.dtype(value) in PLAIN_TYPES for value in uncut))
        uncut_bytes = sum(shapes.nbytes(value) or 0 for value in uncut)
        _require(uncut_bytes * (lengths[seed].hint or 0) <= (shapes.nbytes(seed) or 0))
        inputs, outputs = (
            tuple(
                cuts[value].axis if value is not None and value in cuts else None
                for value in values
            )
            for values in ((*node.inputs, *free), node.outputs)
        )
        return BodyFactor(inputs, outputs, checks, captured=free, cuts=cuts, placements=placements)


def _require(condition: object) -> None:
    if not condition:
        raise NoRuleError


def factors_through(node: ir.Node, shapes: Shapes) -> list[Factor]:
    """The factors of an If, Loop or Scan, along the axes of its largest output."""
    flood, found = _Flood(node, shapes), list[Factor]()
    seed = max(node.outputs, key=lambda value: shapes.nbytes(value) or 0)
    for axis, length in enumerate(shapes.concrete(seed) or () if flood.is_repeatable else ()):
        try:
            found += [flood.factor(seed, axis)] if length > 1 else []
        except NoRuleError:
            continue
    return found


def copy_for_tile(
    builder: Builder,
    shapes: Shapes,
    node: ir.Node,
    factor: BodyFactor,
    tiles: Sequence[ir.Value | None],
    dropped: Dim,
) -> ir.Node:
    """The node on a tile of its operands, which lacks `dropped` elements of the axis."""
    copy = copy_node(builder, node, tiles[: len(node.inputs)])
    for name, found in node.attributes.items():
        if found.type is ir.AttributeType.GRAPH:
            copy.attributes[name] = ir.AttrGraph(name, found.as_graph().clone(True))
    tile_of = dict(zip(captured(node), tiles[len(node.inputs) :], strict=True))
    for old, new in zip(_inner_values(node), _inner_values(copy), strict=True):
        if (cut := factor.cuts.get(old)) and new.shape is not None:
            new.shape = ir.Shape(None if i == cut.axis else n for i, n in enumerate(new.shape))
    redirect(inner_nodes(copy), tile_of)
    for original, inner in zip(inner_nodes(node), inner_nodes(copy), strict=True):
        _restate_lengths(builder, shapes, factor, original, inner, dropped)
    for old, new in zip(node.outputs, copy.outputs, strict=True):  # a Scan needs their ranks
        declare_shape(new, shapes.dtype(old), [None] * len(shapes.dims(old) or ()))
    return copy


def _inner_values(node: ir.Node) -> list[ir.Value]:
    nodes = inner_nodes(node)
    formal = [value for each in (node, *nodes) for body in subgraphs(each) for value in body.inputs]
    return formal + [value for each in nodes for value in each.outputs]


def _restate_lengths(
    outer: Builder,
    shapes: Shapes,
    factor: BodyFactor,
    original: ir.Node,
    copy: ir.Node,
    dropped: Dim,
) -> None:
    """A Shape still gives the lengths of the whole, and a node that is told one gets the tile's."""

    def missing(cut: Cut, position: int, count: int) -> ir.Value:
        change = dropped * cut.step * cut.runs
        return outer.vector(change if each == position else ZERO for each in range(count))

    patch, placed = Builder(outer.model), factor.placements.get(original)
    source = None if reads_bytes(original) else original.inputs[0]
    if placed and placed.factor.length_entry and (cut := placed.outputs[0]):
        index, position = placed.factor.length_entry
        change = missing(cut, position, (shapes.concrete(original.inputs[index]) or (1,))[0])
        copy.replace_input_with(index, patch.op("Sub", copy.inputs[index], change))
    elif source is not None and (cut := factor.cuts.get(source)):
        axes = range(len(shapes.dims(source) or ()))
        axes = axes[attribute(copy, "start", 0) : attribute(copy, "end")]
        if cut.axis in axes:
            of_tile = copy_node(patch, copy, copy.inputs).outputs[0]
            copy.op_type = "Add"
            copy.attributes.clear()
            copy.resize_inputs(2)
            copy.replace_input_with(0, of_tile)
            copy.replace_input_with(1, missing(cut, axes.index(cut.axis), len(axes)))
    if patch.nodes and copy.graph is not None:
        copy.graph.insert_before(copy, patch.nodes)


def _seconds(
    timeline: Timeline,
    shapes: Shapes,
    prices: Prices,
    node: ir.Node,
    shares: Floats,
    is_moved: bool,
) -> Floats:
    """The bodies' time for each share of the work. Moved into a loop, they pack no matrices."""
    body = timeline.body_of[node]
    kernels = [kernel for found in body.kernels_of.values() for kernel in found]
    works = [
        (unpacked(work) if is_moved else work, False) for kernel in kernels for work in kernel.work
    ]
    once = prices.seconds_of_shares(works, shares) if works else np.zeros(len(shares))
    once += sum(_seconds(body, shapes, prices, inner, shares, is_moved) for inner in body.body_of)
    return trip_count(node, shapes) * (once + prices.seconds_per_trip)


def added_seconds(
    timeline: Timeline, shapes: Shapes, prices: Prices, node: ir.Node, shares: Floats
) -> Floats:
    """What a node's bodies take on a tile, beyond its share of their time. No gain is counted."""
    whole = _seconds(timeline, shapes, prices, node, np.ones(1), False)
    return np.maximum(_seconds(timeline, shapes, prices, node, shares, True) - shares * whole, 0)
