"""The regions around one hot spot that are worth offering to the search."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.passes.candidates import HotSpot
from onnx_memopt.passes.tile.growth import Grower, Growth
from onnx_memopt.passes.tile.pricing import Price, Pricer
from onnx_memopt.passes.tile.region import Region, build_region
from onnx_memopt.passes.tile.spans import spans

_LEAST_SEED_SHARE = 0.04  # of the bytes alive
_LEAST_GENERATED_SHARE = 1 / 8  # of the level
_STEPS_THAT_TELL_LAYERS_APART = 12
_SAME_PEAK = 1.05
_NEARLY = 1.3


@dataclass(frozen=True)
class _Choice:
    """A region by where it lies from its seed, which carries over to a layer that is alike."""

    axis: int
    steps_before: int
    steps_after: int
    generates: bool


@dataclass(frozen=True)
class Offer:
    choice: _Choice
    region: Region
    price: Price


class OfferFinder:
    """For one analysis of one scope."""

    def __init__(self, spot: HotSpot) -> None:
        self.timeline = spot.timeline
        is_body = spot.timeline.graph is not spot.model.graph
        self.pricer = Pricer(spot.timeline, spot.shapes, spot.goal, is_body=is_body)
        self._grower = Grower(spot.timeline, spot.shapes)
        self._regions: dict[tuple[Growth, range, float], Region] = {}
        self._good_choices: dict[Hashable, set[_Choice]] = {}

    def offers(self, spot: HotSpot) -> list[Offer]:
        seed = _seed(spot)
        if seed is None:
            return []
        reader = self._grower.first_reader_of_shared_mask(seed)
        return [offer for node in (seed, reader) if node for offer in self._around(spot, node)]

    def _around(self, spot: HotSpot, seed: ir.Node) -> list[Offer]:
        # Layers repeat, so what lost around one is not priced again around the next.
        key = self._surroundings(seed)
        offers = list(self._priced(spot, seed, self._good_choices.get(key)))
        if not offers and key in self._good_choices:
            offers = list(self._priced(spot, seed, None))
        outers, offers = offers, _scaling(offers, spot)
        # A fixed axis, such as heads, may be the outer one, since the loop inside it scales.
        # But a mask that all heads share would then be whole.
        if any(offer.region.generated for offer in offers):
            outers = offers
        nested = [_nested(offer, offers, spot.level_bytes) for offer in outers]
        best = _undominated([*offers, *filter(None, nested)])
        lowest = sorted(offers, key=lambda offer: offer.price.peak_bytes)[:1]
        self._good_choices.setdefault(key, {offer.choice for offer in best + lowest})
        return best

    def _surroundings(self, seed: ir.Node) -> Hashable:
        step, reach = self.timeline.step_of[seed], _STEPS_THAT_TELL_LAYERS_APART
        near = slice(max(step - reach, 0), step + reach)
        op_types = [node.op_type for node in self.timeline.order[near]]
        return *op_types, *(nbytes >> 16 for nbytes in self.timeline.live_bytes[near])

    def _priced(self, spot: HotSpot, seed: ir.Node, only: set[_Choice] | None) -> Iterator[Offer]:
        step = self.timeline.step_of[seed]
        axes = None if only is None else {choice.axis for choice in only}
        for axis, growth in self._grower.growths(seed, axes):
            seen: set[frozenset[ir.Node]] = set()
            refused: list[range] = []
            for span in spans(self.timeline, growth, step, spot.level_bytes):
                # More nodes never make for fewer loops.
                if any(span.start <= r.start and r.stop <= span.stop for r in refused):
                    continue
                for generates in (True, False):
                    choice = _Choice(axis, step - span.start, span.stop - step, generates)
                    if spot.step not in span or (only is not None and choice not in only):
                        continue
                    least = _LEAST_GENERATED_SHARE * spot.level_bytes if generates else math.inf
                    region = self._region(growth, seed, span, least)
                    if region is None:
                        refused += [span] * (not generates)
                    elif (nodes := frozenset(region.placements)) not in seen:
                        seen.add(nodes)
                        prices = self.pricer.price(region, spot.level_bytes)
                        yield from (Offer(choice, region, price) for price in prices)
                    if region is not None and not region.generated:
                        break

    def _region(self, growth: Growth, seed: ir.Node, span: range, least: float) -> Region | None:
        region = self._regions.get((growth, span, least))
        if region is None or seed not in region.placements:
            region = build_region(self._grower, growth, seed, span, least)
        if region is not None:
            self._regions[growth, span, least] = region
        return region


def _seed(spot: HotSpot) -> ir.Node | None:
    """The last node up to the spot that takes much memory."""
    timeline = spot.timeline
    for step in range(spot.step, -1, -1):
        taken = timeline.live_bytes[step] - timeline.carried_bytes[step]
        if taken >= _LEAST_SEED_SHARE * timeline.live_bytes[spot.step]:
            return timeline.order[step]
    return None


def _scaling(offers: list[Offer], spot: HotSpot) -> list[Offer]:
    """Prefer an axis that grows with the input: along a fixed one, the tiles grow instead."""
    growing = [o for o in offers if any(stage.units.value is None for stage in o.region.stages)]
    if not growing:
        return offers
    least = min(offer.price.peak_bytes for offer in offers)
    is_enough = min(o.price.peak_bytes for o in growing) <= max(spot.level_bytes, _NEARLY * least)
    return growing if is_enough else offers


def _nested(offer: Offer, offers: list[Offer], level_bytes: int) -> Offer | None:
    """The offer once a later round has tiled its body along another axis, if it must."""
    price, span = offer.price, offer.region.span
    if price.peak_bytes <= max(level_bytes, price.join_bytes) or set(price.tile_units) != {1}:
        return None
    inner = [
        other.price.peak_bytes
        for other in offers
        if other.choice.axis != offer.choice.axis
        and span.start <= other.region.span.start
        and other.region.span.stop <= span.stop
    ]
    tile_bytes = int(price.tile_share * min(inner, default=0))
    if not inner or tile_bytes >= price.tile_bytes:
        return None
    price = dataclasses.replace(
        price, tile_bytes=tile_bytes, added_seconds=1.2 * price.added_seconds
    )
    return dataclasses.replace(offer, price=price)


def _undominated(offers: list[Offer]) -> list[Offer]:
    def beats(a: Offer, b: Offer) -> bool:
        """As low, and no dearer for each step."""
        inner, outer = b.region.span, a.region.span
        return (
            a.price.peak_bytes <= _SAME_PEAK * b.price.peak_bytes
            and a.price.added_seconds / len(outer) <= b.price.added_seconds / len(inner)
            and (a.price.added_seconds <= b.price.added_seconds or len(outer) > len(inner))
        )

    kept: list[Offer] = []
    for offer in sorted(offers, key=lambda offer: offer.price.peak_bytes):
        if not any(beats(other, offer) for other in kept):
            kept.append(offer)
    return kept
