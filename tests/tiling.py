"""Forcing tiles onto small models, with no regard for what they cost."""

import itertools
import math

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.passes.tile.growth import Grower
from onnx_memopt.passes.tile.region import build_region
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.passes.tile.segments import (
    Partitions,
    can_stream,
    stream_of,
    with_longest_wait_remade,
)
from onnx_memopt.target.timeline import build_timeline


def _regions(model, feed, seed_index, span):
    shapes = infer_shapes(model, Sizes({name: array.shape for name, array in feed.items()}))
    timeline = build_timeline(model.graph, shapes)
    grower, seed = Grower(timeline, shapes), model.graph[seed_index]
    for _, growth in grower.growths(seed):
        region = build_region(grower, growth, seed, span or range(len(model.graph)), math.inf)
        if region is not None:
            yield timeline, shapes, region


def forced_tilings(model, feed, seed_index=-1, units=2, span=None, rng=None):
    """A tiled copy of the model for each axis of one node that can be cut, with its region.

    With `rng`, loops carry rows where they can.
    """
    for choice in itertools.count():
        copy = model.clone()
        found = next(itertools.islice(_regions(copy, feed, seed_index, span), choice, None), None)
        if found is None:
            return
        timeline, shapes, region = found
        tile_units = [units] * len(region.stages)
        streams = [rng and random_stream(stage, rng) for stage in region.stages]
        apply_region(
            copy, timeline, shapes, region, tile_units, moves_filters=True, streams=streams
        )
        copy.graph.sort()
        yield copy, region


def random_stream(stage, rng):
    """Most stages with a halo, parted anywhere, and at times with a skip that is made again."""
    if not can_stream(stage) or rng.random() < 0.3:
        return None
    partitions = Partitions(stage, set(stage.placements))
    stream = stream_of(stage, partitions.cheapest(rng.random() - 0.3 for _ in partitions.options))
    return (rng.random() < 0.5 and with_longest_wait_remade(stage, stream, lambda _: 1)) or stream


def count_scans(model):
    return sum(node.op_type == "Scan" for node in model.graph.all_nodes())
