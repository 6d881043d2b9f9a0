"""`tile`: computes large tensors a part at a time, in a Scan."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_memopt.graph.builder import FIRST_OPSET
from onnx_memopt.passes.candidates import Candidate, HotSpot
from onnx_memopt.passes.local_weights import COPIES_OF_EMBEDDED_FILTERS
from onnx_memopt.passes.search import SearchPass
from onnx_memopt.passes.tile.fused_attention import spelled_out
from onnx_memopt.passes.tile.offers import OfferFinder
from onnx_memopt.passes.tile.pricing import Price, Pricer
from onnx_memopt.passes.tile.region import Region
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.units import MIB

__all__ = ["TilePass"]

_SMALL_FILTERS_BYTES = 8 * MIB


class TilePass(SearchPass):
    """Splits batches, sequences, images and audio into tiles, wherever that is exact."""

    name = "tile"
    _finder: OfferFinder | None = None

    def declines(self, model: ir.Model) -> str | None:
        opset = model.opset_imports.get("", 0)
        return f"needs opset {FIRST_OPSET}; the model has {opset}" if opset < FIRST_OPSET else None

    def propose(self, spot: HotSpot) -> Iterable[Candidate]:
        if self._finder is None or self._finder.timeline is not spot.timeline:
            self._finder = OfferFinder(spot)
        for offer in self._finder.offers(spot):
            yield from _candidates(spot, self._finder.pricer, offer.region, offer.price)
        yield from spelled_out(spot)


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
                device=spot.goal.device,
            ),
            pricer.shared_byte_steps(region),
            region.generated,
        )


def _summary(region: Region, price: Price) -> str:
    loops = "a loop" if len(region.stages) == 1 else f"{len(region.stages)} loops"
    overlap = " overlapping" if any(any(stage.halo) for stage in region.stages) else ""
    return f"{len(region.placements)} nodes into {loops} of {price.trips}{overlap} tiles"
