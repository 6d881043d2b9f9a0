"""Turning one stage of a region into a Scan."""

from __future__ import annotations

from collections.abc import Container, Mapping

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import Edges, is_requantised
from onnx_memopt.emit.local_weights import LocalWeights
from onnx_memopt.graph.builder import SizeName, declared_size_name
from onnx_memopt.graph.dependencies import captured
from onnx_memopt.graph.editing import copy_node, declare_shape, remove_unused
from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.ops.dims import Dim, maximum, minimum
from onnx_memopt.ops.factors.cuts import Cut, Placement
from onnx_memopt.ops.factors.records import Carry
from onnx_memopt.ops.kinds import is_cast
from onnx_memopt.ops.nodes import attribute, dequantising, is_dequantiser, is_used
from onnx_memopt.passes.tile import carrying, reductions, running
from onnx_memopt.passes.tile.affine import affine_after, folded_operands
from onnx_memopt.passes.tile.bodies import BodyFactor, copy_for_tile
from onnx_memopt.passes.tile.hoisting import hoist_bounds
from onnx_memopt.passes.tile.joins import join
from onnx_memopt.passes.tile.region import Stage
from onnx_memopt.passes.tile.segments import Stream
from onnx_memopt.passes.tile.spare import inferred_lengths
from onnx_memopt.passes.tile.tiles import Tiles, TileWindow
from onnx_memopt.target.fusion import is_folded_transpose

_FARTHEST_DIAGONAL = 2**62  # outside any tensor, and with room to move in 64 bits


class Loop:
    """Builds the Scan and its joins in `tiles.outer`, and changes nothing else."""

    def __init__(
        self,
        tiles: Tiles,
        stage: Stage,
        weights: LocalWeights,
        edges: Edges,
        statistics: dict[ir.Node, list[ir.Value]],
        followers: Container[ir.Node],
    ) -> None:
        self.tiles, self.stage, self.weights, self.statistics = tiles, stage, weights, statistics
        self.edges, self._followers = edges, followers
        self.body, self.outer = tiles.body, tiles.outer
        self.shapes: Shapes = tiles.shapes
        self._invariants: dict[ir.Value, ir.Value] = {}
        self._operands: dict[ir.Node, ir.Value] = {}
        """For the nodes that do the work of a norm before them: their new second operands."""
        self._sums: list[running.Accumulator] = []
        self._ends: dict[ir.Value, running.Accumulator] = {}
        """The outputs that are a state after the last trip."""
        self.enter(tiles.window)

    def enter(self, window: TileWindow) -> None:
        """Run the nodes that follow on this window."""
        self.window, self._dropped = window, window.dropped
        self._tile_of: dict[tuple[ir.Value, Cut], ir.Value] = {}
        self._made: set[ir.Value] = set()
        self._dim_names: dict[object, SizeName] = {}

    def run_nodes(self, stream: Stream | None) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
        """Returns the loop's states: each before the first trip, in a trip, and after it."""
        for node, placement in self.stage.placements.items():
            self.run(node, placement)
        return []

    def build(self, stream: Stream | None = None) -> Mapping[ir.Value, ir.Value]:
        """Returns what stands for each whole value that the loop makes."""
        stage, tiles, body = self.stage, self.tiles, self.body
        states = [*self.run_nodes(stream), *self._sums]
        results = [self._piece(value) for value in stage.exports]
        results += [self._invariants[value] for value in stage.invariants]
        parts: dict[ir.Node, slice] = {}
        for node, placement in stage.reducers.items():
            kept, partial = self._partial_results(node, placement)
            start = len(states if kept else results)
            parts[node] = slice(start, start + len(kept or partial))
            states += kept
            results += partial
        if not tiles.flat_trips:
            body.without_memory_pattern()
        states = [(first, now, tiles.unless_spare(now, then)) for first, now, then in states]
        first, current, following = ([state[index] for state in states] for index in range(3))
        # What makes the states stays last in the file.
        body.nodes.sort(key=lambda node: not {*following}.isdisjoint(node.outputs))
        indices = tiles.indices()
        scanned = (hoist_bounds(tiles, indices) if stream else {}) | {tiles.index_input: indices}
        graph = body.graph([*current, *scanned], [*following, *results])
        remove_unused(filter(is_cast, graph))  # of float16 rows that were only handed on
        outputs = self.outer.ops(
            "Scan",
            [*first, *scanned.values()],
            len(graph.outputs),
            body=graph,
            num_scan_inputs=len(scanned),
        )
        set_role(self.outer.nodes[-1], NodeRole.TILES)
        stacked = outputs[len(states) :]

        wholes = {
            value: self.edges.leave(value, join(tiles, pieces, value, stage.made[value]))
            for value, pieces in zip(stage.exports, stacked, strict=False)
        }
        for value, copies in zip(stage.invariants, stacked[len(stage.exports) :], strict=False):
            wholes[value] = self.outer.op("Gather", copies, self.outer.constant(0))
        last = dict(zip(current, outputs, strict=False))
        wholes.update((value, last[state.current]) for value, state in self._ends.items())
        for node, placement in stage.reducers.items():
            if placement.factor.carry is not None:
                continue
            combiner, cut = placement.factor.combiner, placement.inputs[0]
            assert combiner is not None and cut is not None
            if combiner in running.COMBINERS:
                found = running.results(self.outer, node, combiner, outputs[parts[node]], cut.axis)
            else:
                partial = list(stacked[parts[node]])
                if tiles.all_trips != tiles.trips:
                    bounds = tiles.idle_trips, tiles.idle_trips + tiles.trips
                    partial = [self.outer.slice(each, 0, *bounds) for each in partial]
                found = reductions.combined(self.outer, self.shapes, node, combiner, partial)
            self.statistics[node] = found
            uncut = [
                v for v, cut in zip(node.outputs, placement.outputs, strict=True) if cut is None
            ]
            wholes.update(zip(uncut, found, strict=False))
        return wholes

    def _piece(self, value: ir.Value) -> ir.Value:
        cut = self.stage.made[value]
        tile = self.edges.widened(self.body, value, self._tile_of[value, cut])
        piece = self.tiles.piece_of(tile, value, cut)
        piece.type = tile.type
        if piece.shape is None:  # Scan needs the rank, which the runtime cannot always infer
            piece.shape = ir.Shape([None] * (len(self.shapes.dims(value) or ()) + (cut.runs != 1)))
        return piece

    def _partial_results(
        self, node: ir.Node, placement: Placement
    ) -> tuple[list[running.Accumulator], list[ir.Value]]:
        """What a reducer carries from tile to tile, or else what it stacks."""
        tile, *rest = inputs = self._inputs(node, placement)
        if placement.factor.carry is not None:
            parts = [
                self.tiles.fresh_part_of(each, value, cut) if each and value and cut else each
                for each, value, cut in zip(inputs, node.inputs, placement.inputs, strict=True)
            ]
            states = carrying.accumulated(self.tiles, node, placement, parts)
            self._note_ends(node, placement.factor.carry, states)
            return states, []
        value, cut, combiner = node.inputs[0], placement.inputs[0], placement.factor.combiner
        assert tile is not None and value is not None and cut is not None and combiner is not None
        part = self.tiles.fresh_part_of(tile, value, cut)
        if combiner in running.COMBINERS:
            return running.states(self.tiles, node, combiner, part, cut), []
        neighbours = (self.tiles.index, self.tiles.trips - 1 - self.tiles.index)
        return [], reductions.partial_results(
            self.body, self.shapes, node, combiner, [part, *rest], cut.axis, neighbours
        )

    def _note_ends(self, node: ir.Node, carry: Carry, states: list[running.Accumulator]) -> None:
        if node in self.stage.reducers or node in self.stage.finishing:
            for state, kept in zip(carry.states, states, strict=False):
                for value in filter(is_used, node.outputs[state.output : state.output + 1]):
                    self._ends[value] = kept

    def run(self, node: ir.Node, placement: Placement) -> None:
        inputs, factor = self._inputs(node, placement), placement.factor
        if node in self.stage.false_rows and not factor.is_sequential:
            inputs = [
                self._true_rows(node, tile, cut) if tile and cut else tile
                for tile, cut in zip(inputs, placement.inputs, strict=True)
            ]
        if node in self._operands:
            inputs[1] = self._operands[node]
        self._restate_lengths(node, placement, inputs)
        if isinstance(factor, BodyFactor):
            along = next(filter(None, placement.outputs))
            dropped = self.window.rows(self._dropped, along) * along.runs
            outputs = list(
                copy_for_tile(self.body, self.shapes, node, factor, inputs, dropped).outputs
            )
            self._invariants.update(zip(node.outputs, outputs, strict=True))
        elif factor.is_cumulative and inputs[0] is not None:
            tile, total = running.running_sum(self.tiles, self.stage, node, inputs[0])
            outputs = [tile]
            self._sums.append(total)
        elif factor.carry is not None:
            tile, states = carrying.advanced(self.tiles, self.stage, node, inputs)
            outputs = [tile]
            self._sums += states
            self._note_ends(node, factor.carry, states)
        elif factor.combiner is None:
            copy = copy_node(self.body, node, inputs)
            outputs = list(copy.outputs)
            if (groups := placement.groups_in_a_unit) is not None:
                name, dropped = factor.group_attribute, self.window.dropped * groups
                copy.attributes[name] = ir.AttrInt64(name, (attribute(node, name) - dropped).value)
        elif affine := affine_after(self.stage, node, self.shapes):
            statistics = self.statistics[node]
            self._operands |= folded_operands(self.outer, self.shapes, node, affine, statistics)
            outputs = [self.body.op("Identity", inputs[0])]
        else:
            outputs = [
                reductions.normalised(
                    self.body, node, factor.combiner, inputs[0], self.statistics[node]
                )
            ]
        for value, cut, tile in zip(node.outputs, placement.outputs, outputs, strict=False):
            if cut is not None:
                self._declare(tile, value, cut)
                self._made.add(value)

    def _inputs(self, node: ir.Node, placement: Placement) -> list[ir.Value | None]:
        return [
            None
            if value is None
            else self._whole(node, value)
            if cut is None
            else self.edges.rounded(self.body, value, self.tile(node, value, cut), node)
            for value, cut in zip((*node.inputs, *captured(node)), placement.inputs, strict=True)
        ]

    def _true_rows(self, reader: ir.Node, tile: ir.Value, cut: Cut) -> ir.Value:
        """The tile, with the nearest true row in the place of each that a false edge spoils."""
        body, window, length = self.body, self.window, self.body.length(tile, cut.axis)
        run = body.named(maximum(length // self.tiles.runs(cut), 1))
        before, after = (
            cut.step * share.numerator // share.denominator * minimum(beyond, 1)
            for share, beyond in zip(
                self.stage.false_rows[reader],
                (window.start, window.dropped - window.start),
                strict=True,
            )
        )
        places = body.range(0, length)
        within = body.op("Mod", places, body.dim(run))
        nearest = body.clamped(within, before, maximum(run - 1 - after, 0))
        places = body.op("Add", places, body.op("Sub", nearest, within))
        return body.op("Gather", tile, places, axis=cut.axis)

    def _whole(self, reader: ir.Node, value: ir.Value) -> ir.Value:
        producer = value.producer()
        if (
            producer is not None
            and producer.graph is reader.graph
            and (
                is_dequantiser(producer)
                or (
                    is_requantised(value) or dequantising(value, self.shapes)
                    if value in self.shapes.fixed
                    else is_folded_transpose(producer)
                )
            )
        ):
            # The runtime fuses these into their reader, but only within one graph.
            inputs = [source and self._whole(producer, source) for source in producer.inputs]
            return copy_node(self.body, producer, inputs).outputs[0]
        if value in self.shapes.fixed:
            return self.weights.local(reader, value)
        whole = self.edges.narrowed(self.body, value, self.edges.crossing(value))
        return self.edges.handed(self.body, value, whole, reader)

    def tile(self, reader: ir.Node | None, value: ir.Value, cut: Cut) -> ir.Value:
        if value in self._made and cut.matches(self.stage.made[value]):
            return self._tile_of[value, self.stage.made[value]]
        if (value, cut) not in self._tile_of:
            tile = self.edges.narrowed(self.body, value, self.cut_from_whole(value, cut))
            self._declare(tile, value, cut)
            if (
                self._dropped is self.tiles.window.dropped
                and self._dropped.value is None
                and cut.runs == cut.step == 1
            ):
                # Read from a tile, the lengths stay simple enough to tile this body again.
                self._dropped = self.tiles.extent(value, cut) - self.body.length(tile, cut.axis)
        tile = self.edges.handed(
            self.body, value, self._tile_of[value, cut], *filter(None, [reader])
        )
        if (
            reader in self._followers
            and tile.dtype == ir.DataType.FLOAT
            and len(tile.shape or ()) == 4
        ):
            # A pool of one element changes nothing, and brings the tile into the blocked layout.
            tile = self.body.op("AveragePool", tile, kernel_shape=[1, 1])
        return tile

    def cut_from_whole(self, value: ir.Value, cut: Cut) -> ir.Value:
        return self.tiles.tile_of(self.edges.crossing(value), value, cut, self.window)

    def _restate_lengths(
        self, node: ir.Node, placement: Placement, inputs: list[ir.Value | None]
    ) -> None:
        """Inputs that state a length or a position must state the tile's."""
        factor, cut, body = placement.factor, placement.outputs[0], self.body
        if cut is None:
            return
        if self.tiles.skipped != 0 and (inferred := inferred_lengths(node, self.shapes)):
            axes = range(len(self.shapes.dims(node.outputs[0]) or ()))
            stated = body.vector(inferred.get(axis, -1) + 1 for axis in axes)
            inputs[1] = body.op("Add", inputs[1], stated)
        if factor.length_entry is not None:
            index, position = factor.length_entry
            change: list[Dim | int] = [0] * (self.shapes.concrete(node.inputs[index]) or (1,))[0]
            change[position] = self.window.rows(self._dropped, cut) * cut.runs
            inputs[index] = body.op("Sub", inputs[index], body.vector(change))
        if factor.coordinate is not None:
            origin: list[Dim | int] = [0] * (self.shapes.concrete(node.inputs[1]) or ())[-1]
            origin[factor.coordinate] = self.window.rows(self.window.start, cut)
            inputs[1] = body.op("Sub", inputs[1], body.vector(origin))
        if factor.shift and node is factor.shift[-1]:
            after = body.dim(self.window.rows(maximum(self._dropped - self.window.start, 0), cut))
            inputs[1:3] = [body.op("Add", columns, after) for columns in inputs[1:3]]
        if factor.diagonal_shift:
            shift = body.scalar(self.window.rows(self.window.start, cut) * factor.diagonal_shift)
            if len(inputs) > 1 and inputs[1] is not None:
                limits = (body.constant(sign * _FARTHEST_DIAGONAL) for sign in (-1, 1))
                shift = body.op("Add", body.op("Clip", inputs[1], *limits), shift)
            inputs[1:] = [shift]

    def _declare(self, tile: ir.Value, value: ir.Value, cut: Cut) -> None:
        """State the proven shape. The runtime fuses and works in place only where it knows them."""
        self._tile_of[value, cut] = tile
        lengths: list[int | SizeName] = []
        for axis, size in enumerate(self.shapes.dims(value) or ()):
            whole = declared_size_name(value, axis) or size
            key = (whole, cut.step, cut.runs) if axis == cut.axis else whole
            known = (
                size - self.window.rows(self.window.dropped, cut) * cut.runs
                if axis == cut.axis
                else size
            ).value
            if known is None and key not in self._dim_names:
                self._dim_names[key] = self.body.size_name()
            lengths.append(self._dim_names[key] if known is None else known)
        if (dtype := self.shapes.dtype(value)) is not None:
            declare_shape(tile, dtype, lengths)
