"""`tile`: computes large tensors a part at a time, in a Scan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.builder import FIRST_OPSET
from onnx_memopt.passes.candidates import Candidate, HotSpot
from onnx_memopt.passes.local_weights import COPIES_OF_EMBEDDED_FILTERS
from onnx_memopt.passes.search import SearchPass
from onnx_memopt.passes.tile.growth import Grower, Growth
from onnx_memopt.passes.tile.pricing import Price, Pricer
from onnx_memopt.passes.tile.region import Region, build_region
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.passes.tile.spans import spans
from onnx_memopt.units import MIB

__all__ = ["TilePass"]

_LEAST_SEED_SHARE = 0.04  # of the bytes alive
_LEAST_GENERATED_SHARE = 1 / 8  # of the level
_SMALL_FILTERS_BYTES = 8 * MIB


@dataclass(frozen=True)
class _Offer:
    growth: Growth
    region: Region
    price: Price


class TilePass(SearchPass):
    """Splits batches, sequences, images and audio into tiles, wherever that is exact.

    Example:
        >>> TilePass(shapes={"x": (32, 512, 64)}, max_slowdown=1.2)(model)  # doctest: +SKIP
    """

    name = "tile"
    _scope: tuple[Grower, Pricer] | None = None

    def declines(self, model: ir.Model) -> str | None:
        opset = model.opset_imports.get("", 0)
        return f"needs opset {FIRST_OPSET}; the model has {opset}" if opset < FIRST_OPSET else None

    def propose(self, spot: HotSpot) -> Iterable[Candidate]:
        if self._scope is None or self._scope[0].timeline is not spot.timeline:
            pricer = Pricer(spot.timeline, spot.shapes, spot.goal.device)
            self._scope = Grower(spot.timeline, spot.shapes), pricer
        grower, pricer = self._scope
        seed = _seed(spot)
        offers = [] if seed is None else list(_offers(spot, grower, pricer, seed))
        for offer in offers:
            for price in (offer.price, *_nested(offer, offers, spot.level_bytes)):
                yield from _candidates(spot, pricer, offer.region, price)


def _seed(spot: HotSpot) -> ir.Node | None:
    """The last node up to the spot that takes much memory."""
    timeline = spot.timeline
    for step in range(spot.step, -1, -1):
        taken = timeline.live_bytes[step] - timeline.carried_bytes[step]
        if taken >= _LEAST_SEED_SHARE * timeline.live_bytes[spot.step]:
            return timeline.order[step]
    return None


def _offers(spot: HotSpot, grower: Grower, pricer: Pricer, seed: ir.Node) -> Iterator[_Offer]:
    seed_step = spot.timeline.step_of[seed]
    for growth in grower.growths(seed):
        seen: set[frozenset[ir.Node]] = set()
        for span in spans(spot.timeline, growth, seed_step, spot.level_bytes):
            for least_bytes in (_LEAST_GENERATED_SHARE * spot.level_bytes, float("inf")):
                region = build_region(grower, growth, seed, span, least_bytes)
                if region is None or spot.step not in region.span:
                    continue
                if (nodes := frozenset(region.placements)) not in seen:
                    seen.add(nodes)
                    for price in pricer.price(region, spot.level_bytes):
                        yield _Offer(growth, region, price)
                if not region.generated:
                    break


def _nested(offer: _Offer, offers: list[_Offer], level_bytes: int) -> Iterator[Price]:
    """The price once a later round has tiled the body along another axis, if it must."""
    price = offer.price
    if price.peak_bytes <= max(level_bytes, price.join_bytes) or set(price.tile_units) != {1}:
        return
    span = offer.region.span
    inner = [
        other.price
        for other in offers
        if other.growth is not offer.growth
        and span.start <= other.region.span.start
        and other.region.span.stop <= span.stop
    ]
    if inner:
        lowest = min(inner, key=lambda other: other.peak_bytes)
        tile_bytes = int(price.tile_share * lowest.peak_bytes)
        if tile_bytes < price.tile_bytes:
            yield dataclasses.replace(
                price, tile_bytes=tile_bytes, added_seconds=2 * price.added_seconds
            )


def _candidates(spot: HotSpot, pricer: Pricer, region: Region, price: Price) -> Iterator[Candidate]:
    """With convolution filters inside the loops, and outside if that saves much."""
    lost_seconds, filter_bytes = pricer.convolutions(region)
    is_dear = filter_bytes > _SMALL_FILTERS_BYTES and not spot.goal.external_data
    options = [(lost_seconds > 0, COPIES_OF_EMBEDDED_FILTERS * filter_bytes * is_dear, 0.0)]
    if is_dear and lost_seconds:
        options.append((False, 0, lost_seconds))
    for moves_filters, more_bytes, more_seconds in options:
        yield Candidate(
            _summary(region, price),
            region.span.start,
            region.span[-1],
            price.peak_bytes + int(more_bytes),
            price.added_seconds + more_seconds,
            functools.partial(
                apply_region,
                spot.model,
                spot.timeline,
                spot.shapes,
                region,
                price.tile_units,
                moves_filters=moves_filters,
            ),
        )


def _summary(region: Region, price: Price) -> str:
    loops = "a loop" if len(region.stages) == 1 else f"{len(region.stages)} loops"
    overlap = " overlapping" if any(any(stage.halo) for stage in region.stages) else ""
    return f"{len(region.placements)} nodes into {loops} of {price.trips}{overlap} tiles"
