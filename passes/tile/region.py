"""A set of cut nodes, and the loops that compute what the rest of the graph needs of it.

Most regions are one loop. Where a node needs the whole of something that the region makes, such
as a statistic, it goes into a later loop, which makes its other inputs again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import PLAIN_TYPES
from onnx_memopt.graph.dependencies import reads, reads_bytes
from onnx_memopt.ops.dims import ONE, Dim, minimum
from onnx_memopt.ops.factors import Guard
from onnx_memopt.ops.factors.cuts import Cut, Placement
from onnx_memopt.ops.factors.records import State
from onnx_memopt.ops.families import has_trait, record_of
from onnx_memopt.ops.nodes import is_dequantiser, is_used
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.tile.bodies import BodyFactor, operands, uses
from onnx_memopt.passes.tile.growth import Grower, Growth, Placements, cut_operands
from onnx_memopt.passes.tile.halos import Halos, Margin

_MOST_STAGES = 5
"""A bottleneck block has three statistics, and the map that it reads may need one more."""
_MOST_RUNS_OF_A_NODE = 3  # on average
_HAVE_ZEROS = PLAIN_TYPES - {ir.DataType.STRING, ir.DataType.BFLOAT16}  # from ConstantOfShape


@dataclass(frozen=True)
class Stage:
    """One loop. Its cuts are in its own units."""

    placements: Placements
    """The nodes that it runs on tiles, in order."""
    reducers: Placements
    """The nodes whose statistic it gathers."""
    made: dict[ir.Value, Cut]
    sliced: list[tuple[ir.Value, Cut]]
    exports: list[ir.Value]
    guards: list[Guard]
    units: Dim
    halo: tuple[int, int]
    """The units that a tile needs before and after its own."""
    least_units: int
    false_rows: dict[ir.Node, Margin]
    """The units of a tile that false edges spoil, for each node that must not read those."""
    takes_zeros: bool
    """Whether zeros can stand in for any value that it makes, without failing a node."""
    invariants: list[ir.Value]
    """Results of nodes with bodies that are the same in every tile."""
    finishing: set[ir.Node | None]
    """The recurrences whose last states it hands on. A later loop may run them again."""
    has_fixed_tiles: bool
    """Whether an attribute states their length, which then cannot follow the input's size."""

    @functools.cached_property
    def only_accumulates(self) -> bool:
        """Whether it stacks nothing and has no halo, so that its tiles need not be equal."""
        return (
            not (self.exports or self.invariants)
            and all(each.factor.carry for each in self.reducers.values())
            and all(each.factor.is_parallel for each in self.placements.values())
        )


@dataclass(frozen=True)
class Region:
    span: range
    placements: Placements
    generated: set[ir.Node]
    """Copied into the loops. The originals stay for as long as something else reads them."""
    stages: list[Stage]

    @property
    def is_repetitive(self) -> bool:
        """Whether its loops make so much again that no limit on time would allow them."""
        runs = sum(len(stage.placements) for stage in self.stages)
        return runs > _MOST_RUNS_OF_A_NODE * len(self.placements)


def extent(shapes: Shapes, value: ir.Value, cut: Cut) -> Dim:
    """The length of one run of the cut axis."""
    return (shapes.dims(value) or ())[cut.axis] // cut.runs


def states_of(placements: Placements) -> Iterator[tuple[ir.Node, State]]:
    for node, placement in placements.items():
        if placement.factor.carry is not None:
            yield from ((node, state) for state in placement.factor.carry.states)


def shape_sources(node: ir.Node, shapes: Shapes) -> list[ir.Value] | None:
    """For Shape and Size: the values that the result can be computed from instead."""
    dims = None if reads_bytes(node) else shapes.dims(node.inputs[0])
    if dims is None:
        return None
    return [s.anchor for size in dims for s in size.symbols if s.anchor is not None]


def build_region(
    grower: Grower, growth: Growth, seed: ir.Node, span: range, least_generated_bytes: float
) -> Region | None:
    """The part of a growth that lies in `span` and is connected to the seed there."""
    step_of, shapes = grower.timeline.step_of, grower.shapes
    placements = _component(growth.placements, seed, lambda node: step_of[node] in span)
    for node in [node for node in placements if node is not seed]:
        # Such a view costs nothing where it is, but inside its tiles would be stacked.
        is_first_view = has_trait(node, Trait.VIEW) and not any(_sources(placements, node))
        if is_first_view and _is_needed_whole(placements, node.outputs[0], set()):
            del placements[node]
    generated: set[ir.Node] = set()
    for value, cut in _boundary(placements) if least_generated_bytes < math.inf else ():
        if (shapes.nbytes(value) or 0) >= least_generated_bytes:
            found = grower.generator(value, cut) or {}
            if seed not in found or value.producer() not in placements:
                generated.update(found)
                placements = found | placements
    for node, placement in _dequantisers(grower, placements):
        generated.add(node)
        placements.setdefault(node, placement)
    placements = dict(sorted(placements.items(), key=lambda item: step_of[item[0]]))
    exports = _exports(placements, generated, lambda node: step_of[node] in span)
    stages = _StagePlanner(grower, placements, exports, span).stages()
    return Region(span, placements, generated, stages) if stages else None


def keeping_inputs(grower: Grower, region: Region) -> list[Region]:
    """The same nodes, but the inputs of statistics are held for later loops, and not made again.

    The first keeps only the smallest of them, and each that follows those of the next size too.
    """
    stages, nbytes = region.stages, grower.shapes.nbytes
    inputs = (
        (_viewed(stage, node.inputs[0]), following)
        for stage, following in itertools.pairwise(stages)
        for node, placement in stage.reducers.items()
        if placement.inputs[0]
    )
    sizes = {
        value: nbytes(value) or 0
        for value, following in inputs
        if value is not None and value in following.made
        if value.producer() not in region.generated
    }
    found = []
    for most_bytes in sorted(set(sizes.values())):
        kept = {value for value, size in sizes.items() if size <= most_bytes}
        exports = kept.union(*(stage.exports for stage in stages))
        if planned := _StagePlanner(grower, region.placements, exports, region.span).stages():
            found.append(dataclasses.replace(region, stages=planned))
    return found


def _viewed(stage: Stage, value: ir.Value | None) -> ir.Value | None:
    """What the stage makes in one run of rows, and the value is or is a view of."""
    while value is not None and value in stage.made and stage.made[value].runs != 1:
        maker = value.producer()
        value = maker.inputs[0] if maker and has_trait(maker, Trait.VIEW) else None
    return value if value in stage.made else None


def _source(placements: Placements, node: ir.Node, index: int) -> ir.Node | None:
    """The node of the region that hands this input over as a tile."""
    placement = placements[node]
    if (cut := placement.inputs[index]) is None:
        return None
    value = operands(node, placement)[index]
    if value is None or (producer := value.producer()) is None or producer not in placements:
        return None
    return producer if cut.matches(placements[producer].outputs[value.index() or 0]) else None


def _sources(placements: Placements, node: ir.Node) -> list[ir.Node | None]:
    return [_source(placements, node, index) for index in range(len(placements[node].inputs))]


def _component(
    placements: Placements, seed: ir.Node, is_allowed: Callable[[ir.Node], bool]
) -> Placements:
    found, pending = {seed: placements[seed]}, [seed]
    while pending:
        node = pending.pop()
        found_uses = [use for value in node.outputs for use in uses(value, placements)]
        readers = [
            n for n, i in found_uses if n in placements and _source(placements, n, i) is node
        ]
        # A convolution left outside would need the same input again, in its own layout.
        inputs = (
            v for v, cut in zip(node.inputs, placements[node].inputs, strict=False) if v and cut
        )
        readers += [
            n
            for v in inputs
            for n in v.consumers()
            if n in placements and placements[n].factor.window
        ]
        for other in (*_sources(placements, node), *readers):
            if other is not None and other not in found and is_allowed(other):
                found[other] = placements[other]
                pending.append(other)
    return found


def _is_needed_whole(placements: Placements, value: ir.Value, staying: set[ir.Node]) -> bool:
    return value.is_graph_output() or any(
        node in staying or _source(placements, node, index) is None
        if node in placements
        else reads_bytes(node) or node.graph is not value.graph
        for node, index in uses(value, placements)
    )


def _boundary(placements: Placements) -> Iterator[tuple[ir.Value, Cut]]:
    """The cut values that come from outside, or are needed there."""
    for node, placement in list(placements.items()):
        inputs = zip(operands(node, placement), placement.inputs, strict=True)
        for index, (value, cut) in enumerate(inputs):
            if value is not None and cut is not None and _source(placements, node, index) is None:
                yield value, cut
        for value, cut in zip(node.outputs, placement.outputs, strict=True):
            if cut is not None and _is_needed_whole(placements, value, set()):
                yield value, cut


def _dequantisers(grower: Grower, placements: Placements) -> list[tuple[ir.Node, Placement]]:
    """Those at the boundary. Each must be on its reader's side, so the integers cross instead."""
    found = []
    for value, cut in _boundary(placements) if grower.has_dequantisers else ():
        node = value.producer()
        if node is not None and is_dequantiser(node):
            placement = grower.place(node, 0, cut, is_input=False)
            found += [] if placement is None else [(node, placement)]
    return found


def _exports(
    placements: Placements, generated: set[ir.Node], is_in_span: Callable[[ir.Node], bool]
) -> set[ir.Value]:
    """Nothing from before the span: the loops may wait for its other readers."""
    exports: set[ir.Value] = set()
    staying: set[ir.Node] = set()
    for node, placement in reversed(placements.items()):
        for value, cut in zip(node.outputs, placement.outputs, strict=True):
            if cut is not None and _is_needed_whole(placements, value, staying):
                if node in generated and not (value.is_graph_output() and is_in_span(node)):
                    staying.add(node)
                else:
                    exports.add(value)
    return exports


class _StagePlanner:
    """Numbers the loops so that none waits for its own results."""

    def __init__(
        self, grower: Grower, placements: Placements, exports: set[ir.Value], span: range
    ) -> None:
        self.timeline, self.shapes = grower.timeline, grower.shapes
        self.placements, self.exports, self.span = placements, exports, span
        self.stage_of: dict[ir.Node, int] = {}
        self.tile_ready: dict[ir.Value, int] = {}
        self.whole_ready: dict[ir.Value, int] = {}
        early = [node for node in placements if self.timeline.step_of[node] < span.start]
        for node in (*early, *self.timeline.order[span.start : span.stop]):
            self._number(node)
            if self.stage_of.get(node, 0) >= _MOST_STAGES:  # which no later node can mend
                break

    def _number(self, node: ir.Node) -> None:
        sources = shape_sources(node, self.shapes)
        waits = (self.whole_ready.get(v, 0) for v in (reads(node) if sources is None else sources))
        self.whole_ready.update(dict.fromkeys(node.outputs, max(waits, default=0)))
        if (placement := self.placements.get(node)) is None:
            return
        inputs = zip(operands(node, placement), _sources(self.placements, node), strict=True)
        stage = self.stage_of[node] = max(
            self.whole_ready.get(value, 0) if source is None else self.tile_ready[value]
            for value, source in inputs
            if value is not None
        )
        is_reducer = placement.factor.combiner is not None
        for value, cut in zip(node.outputs, placement.outputs, strict=True):
            self.tile_ready[value] = stage + is_reducer
            if value in self.exports or cut is None:
                self.whole_ready[value] = stage + 1 + (is_reducer and cut is not None)

    def stages(self) -> list[Stage]:
        """Empty if the region cannot be made into loops."""
        count = max(self.tile_ready.values()) + 1
        stages = []
        for number in range(count if count <= _MOST_STAGES else 0):
            exports = [
                v for v in self.tile_ready if v in self.exports and self.tile_ready[v] == number
            ]
            reducers = {
                node: placement
                for node, placement in self.placements.items()
                if placement.factor.combiner is not None and self.stage_of[node] == number
            }
            placed = (item for item in self.placements.items() if self.stage_of[item[0]] == number)
            uncut = {
                value: placement
                for node, placement in placed
                for value, cut in zip(node.outputs, placement.outputs, strict=True)
                if cut is None and node not in reducers and is_used(value)
            }
            if exports or reducers or uncut:
                stage = self._stage(number, exports, reducers, uncut)
                if stage is None:
                    return []
                stages.append(stage)
        return stages

    def _cone(self, number: int, exports: list[ir.Value], reducers: Placements) -> Placements:
        """What the loop runs. A value that an earlier loop has joined is sliced, not made again."""
        found = {node for value in exports if (node := value.producer()) is not None}
        pending = [*found, *reducers]
        while pending:
            node = pending.pop()
            inputs = operands(node, self.placements[node])
            for value, source in zip(inputs, _sources(self.placements, node), strict=True):
                is_joined = value in self.exports and self.whole_ready[value] <= number
                if source is not None and source not in found and not is_joined:
                    found.add(source)
                    pending.append(source)
        return {node: placement for node, placement in self.placements.items() if node in found}

    def _stage(
        self,
        number: int,
        exports: list[ir.Value],
        reducers: Placements,
        uncut: dict[ir.Value, Placement],
    ) -> Stage | None:
        cone = self._cone(number, [*exports, *uncut], reducers)
        shifting = (node for placement in cone.values() for node in placement.factor.shift)
        if not all(node in cone and cone[node].factor.shift for node in shifting):
            return None
        steps = {cut.step for n, p in (cone | reducers).items() for _, cut in cut_operands(n, p)}
        groups = {step for each in cone.values() if (step := each.groups_in_a_unit) is not None}
        unit = ONE * math.gcd(*(scale for step in steps | groups for scale in step.terms.values()))
        scaled = {step: step // unit for step in steps}
        rescaled = functools.cache(lambda cut: cut and Cut(cut.axis, scaled[cut.step], cut.runs))
        cone, reducers = (
            {
                node: Placement(p.factor, (*map(rescaled, p.inputs),), (*map(rescaled, p.outputs),))
                for node, p in nodes.items()
            }
            for nodes in (cone, reducers)
        )
        made: dict[ir.Value, Cut] = {}
        sliced: dict[tuple[ir.Value, Cut], None] = {}
        guards: dict[Guard, None] = {}
        for node, placement in (*cone.items(), *reducers.items()):
            guards.update(dict.fromkeys(placement.factor.guards))
            for value, cut in zip(operands(node, placement), placement.inputs, strict=True):
                if value is not None and cut is not None and cut.matches(made.get(value)):
                    guards[cut.step, made[value].step] = guards[cut.runs, made[value].runs] = None
                elif value is not None and cut is not None:
                    sliced[value, cut] = None
            if node in cone:
                pairs = zip(node.outputs, placement.outputs, strict=True)
                made.update({value: cut for value, cut in pairs if cut is not None})

        every = [*made.items(), *sliced]
        axes = dict.fromkeys(
            ((self.shapes.dims(v) or ())[c.axis], c.runs, c.step) for v, c in every
        )
        units = minimum(*(length // runs // step for length, runs, step in axes))
        guards.update({(minimum(size, 1), ONE): None for _, *sizes in axes for size in sizes})
        checks = [guard for guard in guards if guard[0] != guard[1]]
        sizes = [*(size for axis in axes for size in axis), *(size for g in checks for size in g)]
        sizes += [size for _, state in states_of(cone | reducers) for size in state.dims]
        if not all(self._is_known(size, number) for size in sizes):
            return None
        crossing = [*exports, *(value for value, _ in sliced)]
        is_cut_in_vain = any(a.hint != b.hint for a, b in checks)
        if is_cut_in_vain or any(self.shapes.dtype(v) not in PLAIN_TYPES for v in crossing):
            return None
        checked = {node: _checked(node, each, self.shapes) for node, each in cone.items()}
        halo, least, false_rows = _reach(cone, reducers, exports, checked)
        if any(cone[node].factor.coordinate is not None for node in false_rows):
            return None  # a row that stands in for a false one would bring its position along
        has_fixed_tiles = any(each.factor.group_sizes for each in self.placements.values())
        if has_fixed_tiles and (checks or any(halo) or units.value is None):
            return None
        zeros = {*map(self.shapes.dtype, made)} <= _HAVE_ZEROS
        zeros = zeros and not any(value in made for each in checked.values() for value in each)
        zeros = zeros and not any(isinstance(each.factor, BodyFactor) for each in cone.values())
        zeros = zeros and all(each.factor.coordinate is None for each in cone.values())
        return Stage(
            cone,
            reducers,
            made,
            [*sliced],
            exports,
            checks,
            units,
            halo,
            least,
            false_rows,
            zeros,
            [value for value, each in uncut.items() if isinstance(each.factor, BodyFactor)],
            {value.producer() for value in uncut},
            has_fixed_tiles,
        )

    def _is_known(self, size: Dim, number: int) -> bool:
        """Whether a size can be computed before this loop starts."""
        for symbol in size.symbols:
            if symbol.anchor is None or self.whole_ready.get(symbol.anchor, 0) > number:
                return False
            producer = symbol.anchor.producer()
            if producer is not None and self.timeline.step_of.get(producer, 0) >= self.span.stop:
                return False
        return size.hint is not None


def _checked(node: ir.Node, placement: Placement, shapes: Shapes) -> list[ir.Value]:
    """The cut operands whose values can make the node fail."""
    factor, pairs = placement.factor, zip(operands(node, placement), placement.inputs, strict=True)
    cut = {index: value for index, (value, each) in enumerate(pairs) if value and each}
    if isinstance(factor, BodyFactor):
        may_fail = any(_checked(*inner, shapes) for inner in factor.placements.items())
        return [*cut.values()] if may_fail else []
    return [value for index, value in cut.items() if record_of(node).may_fail(node, shapes, index)]


def _reach(
    cone: Placements,
    reducers: Placements,
    exports: list[ir.Value],
    checked: dict[ir.Node, list[ir.Value]],
) -> tuple[tuple[int, int], int, dict[ir.Node, Margin]]:
    """A stage's `halo`, `least_units` and `false_rows`."""
    if all(placement.factor.window is None for placement in cone.values()):
        return (0, 0), 1, {}
    halos = Halos()
    for node, placement in cone.items():
        halos.add(node, placement, placement.factor.window)
    summing = {node: each for node, each in cone.items() if each.factor.is_sequential}
    summed = (
        value
        for node, each in (reducers | summing).items()
        for value, cut in zip(node.inputs, each.inputs, strict=True)
        if cut
    )
    start, end = halos.widest([*exports, *summed])
    exposed = [node for node, values in checked.items() if values and any(halos.widest(values))]
    false_rows = {node: halos.of_inputs(node, cone[node]) for node in (*exposed, *summing)}
    return (math.ceil(start), math.ceil(end)), math.ceil(halos.least) or 1, false_rows
