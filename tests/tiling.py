"""Forcing tiles onto small models, with no regard for what they cost."""

import itertools
import math

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.passes.tile.growth import Grower
from onnx_memopt.passes.tile.region import build_region
from onnx_memopt.passes.tile.rewrite import apply_region
from onnx_memopt.target.timeline import build_timeline


def _regions(model, feed, seed_index, span):
    shapes = infer_shapes(model, Sizes({name: array.shape for name, array in feed.items()}))
    timeline = build_timeline(model.graph, shapes)
    grower, seed = Grower(timeline, shapes), model.graph[seed_index]
    for _, growth in grower.growths(seed):
        region = build_region(grower, growth, seed, span or range(len(model.graph)), math.inf)
        if region is not None:
            yield timeline, shapes, region


def forced_tilings(model, feed, seed_index=-1, units=2, span=None):
    """A tiled copy of the model for each axis of one node that can be cut, with its region."""
    for choice in itertools.count():
        copy = model.clone()
        found = next(itertools.islice(_regions(copy, feed, seed_index, span), choice, None), None)
        if found is None:
            return
        timeline, shapes, region = found
        tile_units = [units] * len(region.stages)
        apply_region(copy, timeline, shapes, region, tile_units, moves_filters=True)
        copy.graph.sort()
        yield copy, region


def count_scans(model):
    return sum(node.op_type == "Scan" for node in model.graph.all_nodes())
