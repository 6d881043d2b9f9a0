"""What a loop costs at the further sizes, and a way around it for small inputs.

A loop of one trip still works out its tiles and copies them, which a decoder's step cannot afford
in every layer. An If on the size of one input runs the original nodes instead.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import Edges, is_requantised
from onnx_memopt.emit.local_weights import LocalWeights
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes, subgraphs
from onnx_memopt.graph.editing import copy_node
from onnx_memopt.ops.cost import node_matrices
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import is_dequantiser, operand
from onnx_memopt.ops.record import Trait
from onnx_memopt.ops.shaping import element_count
from onnx_memopt.passes.tile.region import Region
from onnx_memopt.passes.tile.spare import can_run_empty
from onnx_memopt.search.offers import Site
from onnx_memopt.search.small import Small, small_inputs
from onnx_memopt.target.prices import PRICES, node_seconds

_NODES_OF_A_LOOP, _NODES_OF_A_GUARD = 80, 20  # their arithmetic


@dataclass(frozen=True)
class Bypass:
    small: Small
    nodes: Sequence[ir.Node]
    """The region's, those that the runtime fuses with them, and those that repeat its inputs."""


class SmallInputCosts:
    """What one region's loops add at the further sizes.

    Seconds are counted as the same share of a run at the target size.
    """

    def __init__(self, site: Site, region: Region) -> None:
        self._site, self._region, self._prices = site, region, PRICES[site.goal.device]
        further = [each for each in site.further if site.timeline.graph in each.running]
        self._nodes = _with_fused(site, region) if further else []
        self._looping_seconds = {each: self._seconds_of_one_trip(each.shapes) for each in further}
        self._repeating = _repeating(site, self._nodes)
        self._has_way_round = bool(further) and self._can_bypass()

    def bypass(self, trips: int) -> Bypass | None:
        small = small_inputs(self._site, trips) if self._has_way_round else None
        return Bypass(small, self._nodes + self._repeating) if small else None

    def seconds(self, trips: int, is_flat: bool) -> float:
        if is_flat:
            return sum(
                each.worth * self._flat_seconds(each.shapes, trips)
                for each in self._looping_seconds
            )
        bypass, total = self.bypass(trips), 0.0
        for each, looping in self._looping_seconds.items():
            is_bypassed = bypass is not None and bypass.small.includes(each)
            total += each.worth * (self._prices.seconds_per_trip + (0 if is_bypassed else looping))
        return total

    def _flat_seconds(self, shapes: Shapes, trips: int) -> float:
        """Every trip runs, on an empty tile or else on one of at least one unit."""
        total = 0.0
        for stage in self._region.stages:
            value, cut = next(iter([*stage.made.items(), *stage.sliced]))
            now, planned = ((s.concrete(value) or ()) for s in (shapes, self._site.shapes))
            units = (stage.units.hint or 1) * now[cut.axis] / planned[cut.axis] if now else 1
            once = sum(node_seconds(n, shapes, self._site.goal.device) for n in stage.placements)
            if not can_run_empty(stage, self._site.shapes, self._site.goal.device):
                total += once * max(trips / max(units, 1) - 1, 0)
            total += trips * len(stage.placements) * self._prices.seconds_per_node
        return total

    def _seconds_of_one_trip(self, shapes: Shapes) -> float:
        stages = self._region.stages
        nodes = sum(_NODES_OF_A_LOOP + _NODES_OF_A_GUARD * len(stage.guards) for stage in stages)
        copied = [v for stage in stages for v in (*stage.exports, *(v for v, _ in stage.sliced))]
        copies = (self._prices.copy_seconds(shapes.nbytes(value) or 0) for value in copied)
        # A node runs once more in each later loop that needs it, and if it is no longer fused.
        runs = Counter(node for stage in stages for node in stage.placements)
        again = (
            (runs[node] - 1 if runs[node] else 1)
            * node_seconds(node, shapes, self._site.goal.device)
            for node in self._nodes
            if runs[node] != 1
        )
        return nodes * self._prices.seconds_per_node + sum(copies) + sum(again)

    def _can_bypass(self) -> bool:
        """A loop inside an If is too far from weights to have them packed."""
        shapes, (stage, *more) = self._site.shapes, self._region.stages
        operands = [v for node in self._nodes for v in (*node.inputs, *node.outputs) if v]
        return not (
            more
            or stage.reducers
            or any(v in shapes.fixed for node in self._nodes for v in node_matrices(node))
            or any(is_dequantiser(node) or [*subgraphs(node)] for node in self._nodes)
            or any(shapes.dtype(v) == ir.DataType.FLOAT16 or is_requantised(v) for v in operands)
        )


def _with_fused(site: Site, region: Region) -> list[ir.Node]:
    """Such as the scaling and the Transpose of keys, which a loop reads whole."""
    timeline, nodes = site.timeline, {n for stage in region.stages for n in stage.placements}
    kernels = (kernel for node in nodes for kernel in timeline.kernels_of.get(node, ()))
    fused = {node for kernel in kernels for node in kernel.fused} - nodes
    pending = list(nodes)
    while pending:
        makers = fused.intersection(value.producer() for value in pending.pop().inputs if value)
        pending += makers - nodes
        nodes |= makers
    return sorted(nodes, key=timeline.step_of.__getitem__)


def _repeating(site: Site, readers: Sequence[ir.Node]) -> list[ir.Node]:
    """Such as the Expand of grouped keys. Made before the If, all would be out of the cache."""
    found: list[ir.Node] = []
    shapes, inside = site.shapes, set(readers)
    for value in dict.fromkeys(v for node in readers for v in node.inputs if v):
        chain: list[ir.Node] = []
        while (
            (maker := value.producer()) in site.timeline.step_of
            and maker is not None
            and maker not in inside
            and has_trait(maker, Trait.CHEAP)
            and (source := operand(maker, 0)) is not None
            and not (value.is_graph_output() or value in shapes.fixed or is_requantised(source))
            and all(n in inside or n in chain or not reads_bytes(n) for n in value.consumers())
            and all(n.graph is maker.graph for n in value.consumers())
            and not any(
                s.anchor is value for size in shapes.dims(value) or () for s in size.symbols
            )
        ):
            chain.append(maker)
            if not has_trait(maker, Trait.VIEW):
                is_growing = element_count(shapes, value) > element_count(shapes, source) > 1
                found += chain * (is_growing and shapes.dtype(source) == shapes.dtype(value))
                break
            value = source
    return found


def with_bypass(
    outer: Builder,
    loop: Builder,
    shapes: Shapes,
    bypass: Bypass,
    region: Region,
    results: Mapping[ir.Value, ir.Value],
) -> dict[ir.Value, ir.Value]:
    """Makes `loop`, which computes `results`, one branch of an If in `outer`."""
    small, large, edges = outer.nested(), outer.nested(), Edges(outer, shapes, "cpu")
    # The order in the file decides the runtime's.
    chosen_nodes = set(bypass.nodes)
    nodes = [node for node in bypass.nodes[0].graph or () if node in chosen_nodes]
    originals = _copied(small, edges, shapes, nodes)
    # Left outside, they would run unfused for small inputs too.
    moved = _copied(large, edges, shapes, (n for n in nodes if n not in region.placements))
    inner = set(map(large.add, loop.nodes))
    inner.update(n for node in loop.nodes for body in subgraphs(node) for n in body.all_nodes())
    sources = (v for node in bypass.nodes for v in node.inputs if v and v not in shapes.fixed)
    for old in dict.fromkeys(sources):
        for use in [use for use in old.uses() if use.node in inner]:
            use.node.replace_input_with(use.idx, moved.get(old) or edges.crossing(old))

    branches = []
    for builder, made in ((small, originals), (large, results)):
        builder.without_memory_pattern()
        for value in results:
            made[value].dtype = shapes.dtype(value) or ir.DataType.UNDEFINED
        branches.append(builder.graph([], [made[value] for value in results]))
    elements = outer.dim(bypass.small.elements(shapes))
    is_small = outer.is_less(elements, bypass.small.most_elements + 1)
    chosen = outer.ops(
        "If", [is_small], len(results), then_branch=branches[0], else_branch=branches[1]
    )
    return dict(zip(results, chosen, strict=True))


def _copied(
    branch: Builder, edges: Edges, shapes: Shapes, nodes: Iterable[ir.Node]
) -> dict[ir.Value, ir.Value]:
    weights = LocalWeights(branch, shapes, moves_filters=False)
    copies: dict[ir.Value, ir.Value] = {}

    def source(node: ir.Node, value: ir.Value) -> ir.Value:
        if value in copies:
            return copies[value]
        return weights.local(node, value) if value in shapes.fixed else edges.crossing(value)

    for node in nodes:
        copy = copy_node(branch, node, [value and source(node, value) for value in node.inputs])
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return copies
