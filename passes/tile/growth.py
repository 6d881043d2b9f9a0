"""Following one factor through a graph, with no knowledge of particular operators."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import is_requantised
from onnx_memopt.graph.dependencies import captured, reads_bytes
from onnx_memopt.limits import LAYER_NODES
from onnx_memopt.ops.dims import dim
from onnx_memopt.ops.factors import Factor
from onnx_memopt.ops.factors.cuts import SEED_STEP, Cut, Placement, factors_of, place
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.ops.record import Trait
from onnx_memopt.ops.shaping import element_count
from onnx_memopt.passes.tile.bodies import factors_through, has_own_bodies, operands
from onnx_memopt.target.timeline import Timeline

_LEAST_SHARE_OF_UNITS = 0.7  # a crop to less is a selection, which tiles cannot share
_SMALL_SHARE = 1 / 256
_LEAST_GENERATOR_GROWTH = 4

Placements = dict[ir.Node, Placement]


@dataclass(eq=False)
class Growth:
    """Nodes whose cuts fit together, as far as they were followed."""

    placements: Placements = field(default_factory=dict)
    stretch: range = range(0)
    """The steps around the seed, up to the nearest nodes that need something large whole."""


class Grower:
    """Grows regions in one scope, and remembers what it has worked out."""

    def __init__(self, timeline: Timeline, shapes: Shapes) -> None:
        self.timeline, self.shapes = timeline, shapes
        self._factors: dict[ir.Node, Sequence[Factor]] = {}
        self._followed: set[tuple[ir.Node, tuple[int | None, ...]]] = set()
        self._generators: dict[tuple[ir.Value, Cut], Placements | None] = {}
        self.has_dequantisers = any(map(is_dequantiser, timeline.order))
        self.skips: set[ir.Value] = set()
        """Values that wait so long that any operator may make them again."""
        self._captures: dict[ir.Value, list[tuple[ir.Node, int]]] = {}
        for node in filter(has_own_bodies, timeline.body_of):
            for index, value in enumerate(captured(node), len(node.inputs)):
                self._captures.setdefault(value, []).append((node, index))

    def place(self, node: ir.Node, index: int, cut: Cut, *, is_input: bool) -> Placement | None:
        if node not in self._factors:
            if node not in self.timeline.step_of or not self._can_move(node):
                return None
            rule = factors_through if has_own_bodies(node) else factors_of
            factors = rule(node, self.shapes)
            if self.has_dequantisers and _reads_integers(node):
                factors = [factor for factor in factors if factor.carry is None]
            self._factors[node] = factors
        return place(node, self.shapes, self._factors[node], index, cut, is_input=is_input)

    def _can_move(self, node: ir.Node) -> bool:
        """Whether its results have sizes that are known before it runs, and are not weights."""
        for value in node.outputs:
            if not value.name:
                continue
            dims = self.shapes.dims(value)
            is_text = self.shapes.dtype(value) == ir.DataType.STRING  # whose bytes are unknown
            has_elements = (
                element_count(self.shapes, value) if is_text else self.shapes.nbytes(value)
            )
            if dims is None or not has_elements or value in self.shapes.fixed:
                return False
            if any(symbol.anchor is value for size in dims for symbol in size.symbols):
                return False
        return True

    def readers(self, value: ir.Value) -> list[tuple[ir.Node, int]]:
        """The nodes of this scope that read or capture it, each with the number of the operand."""
        uses = [(node, index) for node, index in value.uses() if node in self.timeline.step_of]
        return [use for use in uses if reads_bytes(use[0])] + self._captures.get(value, [])

    def can_cut(self, node: ir.Node, index: int, axis: int, is_input: bool) -> bool:
        return self.place(node, index, Cut(axis, dim(SEED_STEP)), is_input=is_input) is not None

    def growths(self, seed: ir.Node) -> Iterator[tuple[int, Growth]]:
        """One for each axis of the seed's largest operand that no earlier growth has followed."""
        sides = [(i, v, False) for i, v in enumerate(seed.outputs)]
        sides += [
            (i, v, True) for i, v in enumerate(seed.inputs) if v and v not in self.shapes.fixed
        ]
        # Of equally large ones that of higher rank, since a Reshape may merge its axes.
        sides.sort(key=lambda side: len(self.shapes.concrete(side[1]) or ()), reverse=True)
        index, value, is_input = max(sides, key=lambda side: self.shapes.nbytes(side[1]) or 0)
        for axis, length in enumerate(self.shapes.concrete(value) or ()):
            cut = Cut(axis, dim(SEED_STEP))
            placement = self.place(seed, index, cut, is_input=is_input) if length > 1 else None
            if placement is not None and (seed, _axes(placement)) not in self._followed:
                yield axis, self._grow(seed, placement, value, length)

    def _grow(self, seed: ir.Node, first: Placement, value: ir.Value, length: int) -> Growth:
        """Nearest nodes first, and only a little way past the first break on each side."""
        growth, step_of = Growth(), self.timeline.step_of
        first_step, stop_step = 0, len(step_of)
        small_bytes = _SMALL_SHARE * (self.shapes.nbytes(value) or 0)
        reach = [math.inf, math.inf]
        ticket = itertools.count()
        queue: list[tuple[int, int, ir.Node, int, Cut, bool]] = []

        def enter(node: ir.Node, placement: Placement) -> None:
            growth.placements[node] = placement
            for neighbour, index, cut, is_input in self._neighbours(node, placement):
                if neighbour in step_of:
                    distance = abs(step_of[neighbour] - step_of[seed])
                    heapq.heappush(queue, (distance, next(ticket), neighbour, index, cut, is_input))

        enter(seed, first)
        frontier = 0
        while queue:
            distance, _, node, index, cut, is_input = heapq.heappop(queue)
            side = int(step_of[node] > step_of[seed])
            if distance > reach[side]:
                continue
            frontier = max(frontier, distance)
            placement = growth.placements.get(node)
            if placement is None:
                placement = self.place(node, index, cut, is_input=is_input)
                if placement is not None and self._keeps_units(node, placement, length):
                    enter(node, placement)
                    continue
            elif cut.matches((placement.inputs if is_input else placement.outputs)[index]):
                continue
            read = (*node.inputs, *captured(node))[index] if is_input else None
            if is_input and (self.shapes.nbytes(read) or 0) >= small_bytes:
                if side:
                    stop_step = min(stop_step, step_of[node])
                else:
                    first_step = max(first_step, min(step_of[node] + 1, step_of[seed]))
                reach[side] = min(reach[side], 2 * frontier + LAYER_NODES)
        growth.stretch = range(first_step, stop_step)
        self._followed.update(
            (node, _axes(placement))
            for node, placement in growth.placements.items()
            if step_of[node] in growth.stretch
        )
        return growth

    def _neighbours(
        self, node: ir.Node, placement: Placement
    ) -> Iterator[tuple[ir.Node, int, Cut, bool]]:
        """Who else makes or reads the node's cut operands, and as which operand."""
        for value, cut in zip(operands(node, placement), placement.inputs, strict=True):
            if value is not None and cut is not None and (producer := value.producer()) is not None:
                yield producer, value.index() or 0, cut, False
        for value, cut in zip(node.outputs, placement.outputs, strict=True):
            if cut is not None:
                yield from ((reader, index, cut, True) for reader, index in self.readers(value))

    def _keeps_units(self, node: ir.Node, placement: Placement, seed_length: int) -> bool:
        for value, cut in cut_operands(node, placement):
            shape = self.shapes.concrete(value)
            if shape is None or not cut.step.hint or not cut.runs.hint:
                return False
            units = shape[cut.axis] * SEED_STEP / (cut.step.hint * cut.runs.hint)
            if not _LEAST_SHARE_OF_UNITS <= units / seed_length <= 1 / _LEAST_SHARE_OF_UNITS:
                return False
        return True

    def generator(self, value: ir.Value, cut: Cut) -> Placements | None:
        """The cheap nodes that make a large value out of small ones, as a mask is made."""
        if (value, cut) not in self._generators:
            self._generators[value, cut] = self.find_generator(value, cut, value in self.skips)
        return self._generators[value, cut]

    def is_generated(self, value: ir.Value) -> bool:
        axes = range(len(self.shapes.concrete(value) or ()))
        return any(self.generator(value, Cut(axis, dim(SEED_STEP))) for axis in axes)

    def find_generator(self, value: ir.Value, cut: Cut, is_skip: bool) -> Placements | None:
        found: Placements = {}
        room = (self.shapes.nbytes(value) or 0) / _LEAST_GENERATOR_GROWTH
        pending: list[tuple[ir.Value, Cut | None]] = [(value, cut)]
        seen = {value}
        while pending:
            source, wanted = pending.pop()
            node, nbytes = source.producer(), self.shapes.nbytes(source) or 0
            placement = None
            if (
                node is not None
                and wanted is not None
                and (is_skip or has_trait(node, Trait.CHEAP))
            ):
                is_large = nbytes >= _SMALL_SHARE * (self.shapes.nbytes(value) or 0)
                placement = self.place(node, 0, wanted, is_input=False) if is_large else None
            if not (node and placement) or placement.factor.combiner or placement.factor.carry:
                room -= nbytes if node is not None and source not in self.shapes.fixed else 0
            else:
                found[node] = placement
                fresh = {
                    operand: operand_cut
                    for operand, operand_cut in zip(
                        operands(node, placement), placement.inputs, strict=True
                    )
                    if operand is not None and operand not in seen
                }
                seen.update(fresh)
                pending += fresh.items()
            if room < 0 or len(found) > LAYER_NODES:
                return None
        return found or None


def _reads_integers(node: ir.Node) -> bool:
    """Whether the runtime may fuse it with a dequantiser, into a kernel that sums exactly."""
    makers = (value.producer() for value in node.inputs if value)
    return any(map(is_dequantiser, filter(None, makers))) or any(map(is_requantised, node.inputs))


def cut_operands(node: ir.Node, placement: Placement) -> Iterator[tuple[ir.Value, Cut]]:
    values = (*operands(node, placement), *node.outputs)
    pairs = zip(values, placement.inputs + placement.outputs, strict=True)
    return ((value, cut) for value, cut in pairs if value is not None and cut is not None)


def _axes(placement: Placement) -> tuple[int | None, ...]:
    """An axis of several runs is told from the same axis as one."""
    cuts = placement.inputs + placement.outputs
    return tuple(None if c is None else c.axis if c.runs == 1 else ~c.axis for c in cuts)
