"""The regions of one scope that are worth offering to the planner."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.limits import CLEAR_FACTOR
from onnx_memopt.ops.kinds import is_dynamic_quantiser, is_integer_product, is_layer_statistic
from onnx_memopt.passes.tile.bypass import SmallInputCosts
from onnx_memopt.passes.tile.growth import Grower, Growth
from onnx_memopt.passes.tile.pricing import Price, Pricer
from onnx_memopt.passes.tile.region import Region, build_region, keeping_inputs
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.passes.tile.segments import moved_to
from onnx_memopt.passes.tile.shared import shared_families
from onnx_memopt.passes.tile.spans import Boundaries
from onnx_memopt.search.offers import Edit, Proposal, Site
from onnx_memopt.solvers.planner import Offer
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.timeline import Timeline

_BITS_THAT_TELL_LAYERS_APART = 16
_NODES_TO_STREAM = 2  # times those of the growth
_MOST_LOOPS_TO_STREAM = 3  # more pay only if they keep their inputs, and are then shallow


@dataclass(frozen=True)
class _RegionPrices:
    """The prices of a region, which hold for the same region of any layer that is alike."""

    generates: bool
    keeps: int
    """How many sizes of the inputs of statistics are kept."""
    replaces: frozenset[int]
    is_growing: bool
    """Whether its axis grows with the input. Along a fixed one, the tiles grow instead."""
    prices: list[Price]
    small_costs: SmallInputCosts


class OfferFinder:
    """Makes the offers for one graph. It follows each axis of each large tensor, largest first."""

    def __init__(self, site: Site) -> None:
        self._site, self._timeline = site, site.timeline
        self._grower = Grower(site.timeline, site.shapes)
        self._families = shared_families(self._grower, PRICES[site.goal.device], site.floor_bytes)
        self._pricer = Pricer(site, self._families)
        shared = {buffer for family in self._families for buffer in family.buffers}
        self._boundaries = Boundaries(site.timeline, site.shapes, shared)
        self._prices_by_layout: dict[Hashable, list[_RegionPrices]] = {}
        self._loop_counts: dict[Hashable, int] = {}
        self._offered: set[tuple[int, Hashable]] = set()
        self._regions: dict[tuple[Growth, range, bool], Region | None] = {}
        pairs = zip(site.timeline.live_bytes, self._pricer.shared_bytes, strict=True)
        self._lowest_bytes = [nbytes - shared for nbytes, shared in pairs]
        quantisers = filter(is_dynamic_quantiser, site.timeline.order)
        self._last_quantiser = max(map(site.timeline.step_of.__getitem__, quantisers), default=-1)
        marks: dict[Hashable, int] = {}
        self._marks = [
            marks.setdefault(
                (node.op_type, nbytes >> _BITS_THAT_TELL_LAYERS_APART, *read), len(marks)
            )
            for node, nbytes in zip(site.timeline.order, site.timeline.live_bytes, strict=True)
            for read in [[node in each.readers for each in self._families]]
        ]

    def proposal(self) -> Proposal:
        timeline, floor_bytes = self._timeline, self._site.floor_bytes
        proposal = Proposal(shared=[family.shared for family in self._families])
        for step in sorted(range(len(timeline.order)), key=lambda s: -timeline.live_bytes[s]):
            if timeline.live_bytes[step] <= floor_bytes:
                break
            seed = timeline.order[step]
            if timeline.live_bytes[step] == timeline.carried_bytes[step]:
                continue
            found = [
                (growth, span, priced)
                for _, growth in self._grower.growths(self._main_node(step, seed))
                for span, priced in self._priced_spans(growth, floor_bytes)
            ]
            for growth, span, priced in sorted(found, key=lambda each: not each[2].is_growing):
                self._offer(proposal, growth, span, priced)
            # There is no use in going far below a step that stays high.
            floor_bytes = max(
                floor_bytes, (self._lowest_bytes[step] - timeline.carried_bytes[-1]) // 3
            )
        return proposal

    def _main_node(self, step: int, node: ir.Node) -> ir.Node:
        """The node that a fused kernel is known by; the kernel runs at the step of its last."""
        for earlier in self._timeline.order[step::-1]:
            if kernels := self._timeline.kernels_of.get(earlier):
                return earlier if kernels[-1].step == step else node
        return node

    def _offer(
        self, proposal: Proposal, growth: Growth, span: range, priced: _RegionPrices
    ) -> None:
        lowest = self._lowest_bytes[span.start : span.stop]
        most_bytes = max(self._timeline.live_bytes[span.start : span.stop])
        if not priced.is_growing and not any(
            step in span for f in self._families for step in f.shared.readers
        ):
            most_bytes = int(max(lowest) / CLEAR_FACTOR)
        for price in priced.prices:
            if price.peak_bytes < most_bytes:
                offer = Offer(
                    span,
                    price.peak_bytes,
                    price.added_seconds
                    + priced.small_costs.seconds(price.tilings[0].trips, price.is_flat),
                    priced.replaces,
                )
                edit = functools.partial(self._edit, growth, span, priced, price)
                proposal.add(offer, edit)
        if priced.is_growing:
            reached = priced.prices[-1].peak_bytes
            self._lowest_bytes[span.start : span.stop] = [min(n, reached) for n in lowest]

    def _priced_spans(
        self, growth: Growth, floor_bytes: int
    ) -> Iterator[tuple[range, _RegionPrices]]:
        refused: list[range] = []
        layouts: dict[range, Hashable] = {}
        for span in self._boundaries.spans(growth, floor_bytes):
            # More nodes never make for fewer loops.
            if any(span.start <= other.start and other.stop <= span.stop for other in refused):
                continue
            layout = self._layout(growth, span)
            if (span.start, layout) in self._offered:
                continue
            self._offered.add((span.start, layout))
            if layout not in self._loop_counts:
                regions = (self._region(growth, span, generates) for generates in (True, False))
                self._loop_counts[layout] = next((len(r.stages) for r in regions if r), 0)
            if self._loop_counts[layout]:
                layouts[span] = layout
            else:
                refused.append(span)
        # Carried rows take long to price, and serve long regions between low minima.
        carried, room = self._timeline.carried_bytes, _NODES_TO_STREAM * len(growth.placements)
        for span in sorted(
            layouts, key=lambda s: (carried[s.start] + carried[s.stop]) / len(s) ** 2
        ):
            if (layout := layouts[span]) not in self._prices_by_layout:
                streams = room > 0 and self._loop_counts[layout] <= _MOST_LOOPS_TO_STREAM
                self._prices_by_layout[layout] = list(self._price(growth, span, streams))
                room -= streams * sum(
                    node in growth.placements
                    for node in self._timeline.order[span.start : span.stop]
                )
            yield from (
                (span, priced) for priced in self._prices_by_layout[layout] if priced.prices
            )

    def _layout(self, growth: Growth, span: range) -> Hashable:
        """A key that is equal for the same region of layers that are alike."""
        placements = map(growth.placements.get, self._timeline.order[span.start : span.stop])
        cuts = (each and each.factor.outputs for each in placements)
        return span.stop > self._last_quantiser, *self._marks[span.start : span.stop], *cuts

    def _price(self, growth: Growth, span: range, streams: bool) -> Iterator[_RegionPrices]:
        for generates in (True, False):
            if (region := self._region(growth, span, generates)) is None:
                continue
            replaces = frozenset(
                index for index, each in enumerate(self._families) if each.is_replaced_by(region)
            )
            is_growing = any(stage.units.value is None for stage in region.stages)
            small_costs = SmallInputCosts(self._site, region)
            for keeps, each in enumerate([region, *keeping_inputs(self._grower, region)]):
                if not each.is_repetitive:
                    prices = self._pricer.prices(each, growth, streams and not keeps)
                    yield _RegionPrices(generates, keeps, replaces, is_growing, prices, small_costs)
            if not region.generated:
                return

    def _region(self, growth: Growth, span: range, generates: bool) -> Region | None:
        generates = generates and any(each.values for each in self._families)
        if (growth, span, generates) not in self._regions:
            timeline, shapes = self._timeline, self._site.shapes
            nodes = [n for n in timeline.order[span.start : span.stop] if n in growth.placements]
            shared = {value for each in self._families for value in each.values if generates}
            # The seed's result is joined for its other readers, where a shared one could go.
            makers = {node for each in self._families for node in each.makers if generates}
            nodes = [node for node in nodes if node not in makers] or nodes
            seed = max(nodes, key=lambda node: timeline.live_bytes[timeline.step_of[node]])
            least_bytes = min((shapes.nbytes(value) or 0 for value in shared), default=math.inf)
            region = build_region(self._grower, growth, seed, span, least_bytes)
            is_exact = region is not None and not _is_quantised_again(
                region, timeline, self._last_quantiser
            )
            self._regions[growth, span, generates] = region if is_exact else None
        return self._regions[growth, span, generates]

    def _edit(
        self, growth: Growth, span: range, priced: _RegionPrices, price: Price
    ) -> Edit | None:
        site, region = self._site, self._region(growth, span, priced.generates)
        if region and priced.keeps:
            region = next(iter(keeping_inputs(self._grower, region)[priced.keeps - 1 :]), None)
        if region is None or len(region.stages) != len(price.tilings):
            return None
        loops = "a loop" if len(region.stages) == 1 else f"{len(region.stages)} loops"
        # What was priced for a layer that is alike holds that layer's nodes.
        streams = [
            t.stream and moved_to(s, t.stream)
            for s, t in zip(region.stages, price.tilings, strict=True)
        ]
        trips = max(tiling.trips for tiling in price.tilings)
        kind = "overlapping tiles" if any(any(stage.halo) for stage in region.stages) else "tiles"
        kind = "tiles that carry rows" if any(streams) else kind
        kind = f"{kind}, written out" if price.is_flat else kind
        apply = functools.partial(
            apply_region,
            site.model,
            site.timeline,
            site.shapes,
            region,
            [tiling.units for tiling in price.tilings],
            streams=streams,
            moves_filters=price.moves_filters,
            device=site.goal.device,
            least_hidden_bytes=site.floor_bytes,
            bypass=SmallInputCosts(site, region).bypass(trips),
            is_flat=price.is_flat,
        )
        nodes = "1 node" if len(region.placements) == 1 else f"{len(region.placements)} nodes"
        summary = f"{nodes} into {loops} of {trips} {kind}"
        return Edit(summary, apply, region.placements)


def _is_quantised_again(region: Region, timeline: Timeline, last_quantiser: int) -> bool:
    """Whether it holds an integer product and a layer norm, with a dynamic quantiser after them.

    In a loop the runtime may newly fuse the norm with the sum before it, and the quantiser turns
    the other rounding into whole steps.
    """
    nodes = [node for stage in region.stages for node in stage.placements]
    is_before = (
        timeline.step_of[node] < last_quantiser for node in filter(is_integer_product, nodes)
    )
    return any(is_before) and any(map(is_layer_statistic, nodes))
